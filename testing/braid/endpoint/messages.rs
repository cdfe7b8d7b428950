//! Matching, early messages and cancelling.

use braid::endpoint::{
    Access, Counter, EARLY_BYTES, Envelope, Filter, Kind, MAX_INJECT, MAX_PENDING, Outcome,
};
use rstest::rstest;

use crate::ground::{Ground, on};
use crate::pair::*;

#[rstest]
fn receives_match_by_tag_mask_and_source_in_order(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
    #[values(true, false)] are_early: bool,
) {
    on(ground, || {
        let pair = Pair::new(2);
        let ((first, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let mut senders = [first, pair.near.context(1).unwrap()];
        let messages = [
            (0, Envelope::tagged(0x1a), LARGE),
            (0, Envelope::tagged(0x1b), 1),
            (0, Envelope::tagged(0), 2),
            (0, Envelope::PLAIN, 3),
            (0, Envelope::tagged(0x2a), 4),
            (1, Envelope::tagged(0x2a), 5),
        ];
        let filters = [
            (Filter::tagged(0x2a).sent_by(pair.to_near.context(1)), 5),
            (Filter::PLAIN.ignoring(u64::MAX), 3),
            (Filter::tagged(0x2a), 4),
            (Filter::tagged(0x1f).ignoring(0xf), LARGE),
            (Filter::tagged(0x10).ignoring(0xf), 1),
            (Filter::tagged(9).ignoring(u64::MAX), 2),
        ];
        let mut send_all = |far: &mut _| {
            for (sender, envelope, size) in messages {
                let (near, message) = (&mut senders[sender], holding(&pattern(size, size)));
                let send = near.send(to, envelope, &[message.all()]).unwrap();
                near.detach(send).unwrap();
            }
            if are_early {
                senders.iter_mut().for_each(|near| catch_up(near, far, to));
            }
        };
        if are_early {
            send_all(&mut far);
        }
        let receives = filters.map(|(filter, size)| {
            let region = blank(LARGE);
            (far.receive(filter, &[region.all()]).unwrap(), region, size)
        });
        if !are_early {
            send_all(&mut far);
        }
        for (receive, region, size) in receives {
            assert_eq!(done(&mut far, receive).length, size);
            assert!(contents(&region)[..size] == pattern(size, size));
        }
    });
}

#[rstest]
fn an_unknown_sender_can_be_answered_and_a_context_can_send_to_itself(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let (client, server) = (endpoint(2), endpoint(1));
        let (mut asking, mut serving) = (client.context(1).unwrap(), server.context(0).unwrap());
        let to_server = client.insert(&server.address()).context(0);
        asking.inject(to_server, Envelope::PLAIN, b"who").unwrap();
        let asker = take(&mut serving, Filter::PLAIN).0.peer.unwrap();
        assert_eq!(asker, server.insert(&client.address()).context(1));
        serving.inject(asker, Envelope::PLAIN, b"me").unwrap();
        assert_eq!(take(&mut asking, Filter::PLAIN.sent_by(to_server)).1, b"me");

        let own = server.insert(&server.address()).context(0);
        let message = holding(&pattern(1, LARGE));
        let send = serving
            .send(own, Envelope::PLAIN, &[message.all()])
            .unwrap();
        assert!(take(&mut serving, Filter::PLAIN.sent_by(own)).1 == contents(&message));
        done(&mut serving, send);
    });
}

#[rstest]
fn a_message_longer_than_its_receive_fills_it_and_fails_it(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = Pair::new(1);
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        for (size, room) in [(100, 99), (LARGE, LARGE - 1), (LARGE, 10), (LARGE, 0)] {
            let (message, target) = (holding(&pattern(room, size)), blank(size));
            let send = near.send(to, Envelope::PLAIN, &[message.all()]).unwrap();
            let receive = far.receive(Filter::PLAIN, &[target.slice(..room)]).unwrap();
            let got = ended(&mut far, receive);
            assert_eq!(got.length, size);
            says(
                got.into_result().unwrap_err(),
                &format!("receive of {room}"),
            );
            assert!(contents(&target) == [pattern(room, room), vec![0; size - room]].concat());
            done(&mut near, send);
        }
        assert_eq!(counted(&mut far, Counter::Receive, 0), (0, 4));
    });
}

#[rstest]
fn early_messages_stop_at_the_bound_and_hold_up_no_put(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        const MESSAGES: usize = 100;
        let pair = Pair::new(1);
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        for number in 0..MESSAGES {
            let bytes = pattern(number, MAX_INJECT);
            near.inject(to, Envelope::PLAIN, &bytes).unwrap();
        }
        let held = (EARLY_BYTES / (MAX_INJECT + 64)) as u64;
        assert_eq!(counted(&mut near, Counter::Transmit, held), (held, 0));
        assert!(
            near.wait_counts(Counter::Transmit, held + 1, A_WHILE)
                .is_none()
        );

        assert!(!near.flush(AT_ONCE));

        let target = blank(8);
        let exposed = pair.far.expose(&target, Access::Write).unwrap();
        let put = near.put(to, exposed.key().at(0), &[holding(b"overtake").all()], None);
        done(&mut near, put.unwrap());
        assert_eq!(contents(&target), b"overtake");

        let waiting = near.send(to, Envelope::PLAIN, &[target.all()]).unwrap();
        near.cancel(waiting).unwrap();
        assert!(matches!(
            ended(&mut near, waiting).outcome,
            Outcome::Cancelled
        ));
        for number in 0..MESSAGES {
            assert!(take(&mut far, Filter::PLAIN).1 == pattern(number, MAX_INJECT));
        }
        near.inject(to, Envelope::PLAIN, b"last").unwrap();
        assert!(near.flush(PATIENCE));
        assert_eq!(take(&mut far, Filter::PLAIN).1, b"last");
    });
}

#[test]
fn completion_data_that_is_not_taken_stops_at_the_bound() {
    on(Ground::Tcp, || {
        let (pair, target) = (Pair::new(1), blank(1));
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let exposed = pair.far.expose(&target, Access::Write).unwrap();
        let held = (EARLY_BYTES / 64) as u64;
        for number in 0..held + 10 {
            let place = exposed.key().at(0);
            near.inject_put(to, place, &[1], Some(number)).unwrap();
            counted(&mut near, Counter::Transmit, number.saturating_sub(1000));
        }
        assert_eq!(counted(&mut near, Counter::Transmit, held), (held, 0));
        assert!(
            near.wait_counts(Counter::Transmit, held + 1, A_WHILE)
                .is_none()
        );
        for number in 0..held + 10 {
            let got = far.wait_any(PATIENCE).unwrap();
            assert_eq!((got.kind, got.data), (Kind::PutArrived, Some(number)));
        }
    });
}

#[rstest]
fn cancelling_gives_one_cancelled_completion_or_none(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = Pair::new(1);
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let (mut unused, message) = (blank(LARGE), holding(&pattern(1, LARGE)));
        let cancel = |context: &mut braid::endpoint::Context, operation| {
            assert!(context.wait(operation, AT_ONCE).unwrap().is_none());
            context.cancel(operation).unwrap();
            context.cancel(operation).unwrap();
            let got = context.wait_any(PATIENCE).unwrap();
            assert_eq!(got.operation, Some(operation));
            assert!(matches!(got.outcome, Outcome::Cancelled), "{got:?}");
            assert!(context.wait_any(A_WHILE).is_none());
            says(
                context.cancel(operation).unwrap_err(),
                "has been waited for",
            );
        };

        let receive = far.receive(Filter::PLAIN, &[unused.all()]).unwrap();
        assert!(unused.get_mut().is_none());
        cancel(&mut far, receive);
        let offered = near.send(to, Envelope::PLAIN, &[message.all()]).unwrap();
        catch_up(&mut near, &mut far, to);
        cancel(&mut near, offered);

        near.inject(to, Envelope::PLAIN, b"kept").unwrap();
        let receive = far.receive(Filter::PLAIN, &[message.all()]).unwrap();
        assert_eq!(counted(&mut far, Counter::Receive, 3), (2, 1));
        far.cancel(receive).unwrap();
        assert_eq!(done(&mut far, receive).length, 4);
        assert!(far.wait_any(AT_ONCE).is_none());
        assert!(unused.get_mut().unwrap().iter().all(|&byte| byte == 0));
        assert_eq!(counted(&mut near, Counter::Transmit, 0), (2, 1));
    });
}

#[rstest]
fn a_cancel_that_races_with_its_receive_loses_and_repeats_nothing(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = Pair::new(1);
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let (message, target) = (blank(LARGE), blank(LARGE));
        catch_up(&mut near, &mut far, to);
        for round in 0..60 {
            let send = near
                .send(to, Envelope::tagged(round), &[message.all()])
                .unwrap();
            let mut post = || far.receive(Filter::tagged(round), &[target.all()]).unwrap();
            let sooner = round.is_multiple_of(2).then(&mut post);
            near.cancel(send).unwrap();
            std::thread::sleep(std::time::Duration::from_micros(round * 50));
            let receive = sooner.unwrap_or_else(post);
            let was_sent = ended(&mut near, send).into_result().is_ok();
            catch_up(&mut near, &mut far, to);
            far.cancel(receive).unwrap();
            assert_eq!(ended(&mut far, receive).into_result().is_ok(), was_sent);
        }
    });
}

#[test]
fn a_full_context_refuses_until_a_completion_is_taken() {
    on(Ground::Tcp, || {
        let mut context = endpoint(1).context(0).unwrap();
        let mut post = || context.receive(Filter::PLAIN, &[]);
        let receives: Vec<_> = (0..MAX_PENDING).map(|_| post().unwrap()).collect();
        says(post().unwrap_err(), "already has 4096 operations");
        context.cancel(receives[7]).unwrap();
        ended(&mut context, receives[7]);
        let again = context.receive(Filter::PLAIN, &[]).unwrap();
        assert!(context.wait(again, AT_ONCE).unwrap().is_none());
        says(
            context.wait(receives[7], AT_ONCE).unwrap_err(),
            "has been waited for",
        );
    });
}
