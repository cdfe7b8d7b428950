//! Peers that close or die, and memory that is let go.

use std::io::{Read, Write};
use std::process::Stdio;
use std::sync::Arc;

use braid::endpoint::{Access, Address, Atomic, Counter, Envelope, Filter, Key, Region};
use braid::{ErrorKind, Memory};
use rstest::rstest;

use crate::ground::{Ground, again_as, on, role};
use crate::pair::*;

#[test]
fn closing_is_refused_while_a_context_is_held() {
    on(Ground::Tcp, || {
        let endpoint = endpoint(1);
        let (mut context, mut region) = (endpoint.context(0).unwrap(), blank(1));
        let _forgotten = context.receive(Filter::PLAIN, &[region.all()]).unwrap();
        let endpoint = endpoint.close().unwrap_err();
        drop(context);
        assert!(region.get_mut().is_some(), "the receive was cancelled");
        assert!(endpoint.context(0).unwrap().wait_any(AT_ONCE).is_none());
        endpoint.close().unwrap();
    });
}

#[test]
fn a_forked_child_drops_what_it_inherited_without_touching_the_parents_operations() {
    on(Ground::Tcp, || {
        let endpoint = endpoint(1);
        let mut context = endpoint.context(0).unwrap();
        let (mut posted, mut open) = (blank(1), blank(1));
        let _pending = context.receive(Filter::PLAIN, &[posted.all()]).unwrap();
        let exposed = endpoint.expose(&open, Access::Read).unwrap();
        // SAFETY: the child runs only the code under test, and an alarm ends it if that hangs.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                drop((context, exposed));
                // Either would have been let go under a lock that the progress thread takes.
                let released = [&mut posted, &mut open].map(|region| region.get_mut().is_some());
                libc::_exit(i32::from(released[0]) | i32::from(released[1]) << 1);
            }
            let mut status = -1;
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
            status
        };
        assert_eq!(status, 0);
    });
}

#[test]
fn a_forked_child_is_refused_rather_than_take_its_parents_locks() {
    on(Ground::Tcp, || {
        let (endpoint, region) = (endpoint(2), blank(1));
        let mut context = endpoint.context(0).unwrap();
        let pending = context.receive(Filter::PLAIN, &[region.all()]).unwrap();
        let own = endpoint.insert(&endpoint.address()).context(0);
        let is_refused = |error: Option<braid::Error>| {
            error.is_some_and(|error| error.to_string().contains("forked"))
        };
        // SAFETY: the child runs only the code under test, and an alarm ends it if that hangs.
        let status = unsafe {
            let child = libc::fork();
            if child == 0 {
                libc::alarm(20);
                let errors = [
                    endpoint.context(1).err(),
                    endpoint.expose(&region, Access::Read).err(),
                    endpoint
                        .insert_all([endpoint.address().to_bytes()])
                        .remove(0)
                        .err(),
                    context.receive(Filter::PLAIN, &[]).err(),
                    context.wait(pending, AT_ONCE).err(),
                    context.wait_reusable(pending, AT_ONCE).err(),
                    context.kill_lane(own, 0).err(),
                    context.cancel(pending).err(),
                    context.detach(pending).err(),
                ];
                let allowed = errors.into_iter().position(|error| !is_refused(error));
                libc::_exit(allowed.map_or(0, |call| call as i32 + 1));
            }
            let mut status = -1;
            assert_eq!(libc::waitpid(child, &mut status, 0), child);
            status
        };
        assert_eq!(status, 0);
    });
}

#[rstest]
fn what_was_sent_before_closing_is_delivered_and_then_receives_fail(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = Pair::new(1);
        let ((mut near, mut far), source) = (pair.contexts(0), pair.to_near.context(0));
        let never = far.receive(Filter::tagged(1).sent_by(source), &[]).unwrap();
        let from_anyone = far.receive(Filter::tagged(1), &[]).unwrap();
        let (target, to) = (blank(LARGE), pair.to_far.context(0));
        let exposed = pair.far.expose(&target, Access::Write).unwrap();
        for number in 0..100 {
            near.inject(to, Envelope::PLAIN, &pattern(number, 2000))
                .unwrap();
        }
        let put = near.put(
            to,
            exposed.key().at(0),
            &[holding(&pattern(1, LARGE)).all()],
            None,
        );
        near.detach(put.unwrap()).unwrap();
        let _unmatched = near
            .send(to, Envelope::tagged(2), &[blank(LARGE).all()])
            .unwrap();
        drop((near, pair.near));

        says(failed(&mut far, never), "context 0 of peer 0 is lost");
        assert!(contents(&target) == pattern(1, LARGE));
        for number in 0..100 {
            assert_eq!(
                take(&mut far, Filter::PLAIN.sent_by(source)).1,
                pattern(number, 2000)
            );
        }
        let late = far.receive(Filter::tagged(2).sent_by(source), &[]).unwrap();
        assert_eq!(failed(&mut far, late).kind(), ErrorKind::Remote);
        says(
            far.inject(source, Envelope::PLAIN, &[]).unwrap_err(),
            "is lost",
        );
        assert!(far.wait(from_anyone, AT_ONCE).unwrap().is_none());
    });
}

#[rstest]
fn a_peer_that_had_closed_before_its_first_use_is_an_error(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = Pair::new(1);
        let (mut near, to) = (pair.near.context(0).unwrap(), pair.to_far.context(0));
        pair.far.close().unwrap();
        let receive = near.receive(Filter::PLAIN.sent_by(to), &[]).unwrap();
        says(failed(&mut near, receive), "cannot connect");
    });
}

#[test]
fn peers_that_go_one_by_one_leave_the_rest_served() {
    on(Ground::Tcp, || {
        let server = endpoint(1);
        let mut serving = server.context(0).unwrap();
        let mut join = |client: braid::endpoint::Endpoint| {
            let to = client.insert(&server.address()).context(0);
            let mut context = client.context(0).unwrap();
            catch_up(&mut context, &mut serving, to);
            (context, to, server.insert(&client.address()).context(0))
        };
        let mut clients: Vec<_> = (0..4).map(|_| join(endpoint(1))).collect();
        for place in [1, 0, 1, 0] {
            let (context, _, from) = clients.remove(place);
            let never = serving.receive(Filter::PLAIN.sent_by(from), &[]).unwrap();
            drop(context);
            says(failed(&mut serving, never), "is lost");
            for (context, to, _) in &mut clients {
                catch_up(context, &mut serving, *to);
            }
        }
    });
}

/// Tells its parent a key, and serves until it is killed.
fn be_the_victim() {
    let (endpoint, mut parent) = (endpoint(1), [0; Address::BYTES]);
    std::io::stdin().read_exact(&mut parent).unwrap();
    let parent = endpoint.insert(&Address::from_bytes(&parent).unwrap());
    let exposed = endpoint.expose(&blank(LARGE), Access::ReadWrite).unwrap();
    let (mut context, key) = (endpoint.context(0).unwrap(), exposed.key().to_bytes());
    context
        .inject(parent.context(0), Envelope::PLAIN, &key)
        .unwrap();
    std::io::stdin().read_to_end(&mut Vec::new()).unwrap();
}

#[rstest]
fn a_killed_peer_fails_all_that_needed_it(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    use nix::sys::signal::{Signal, kill};
    use nix::sys::wait::{WaitPidFlag, waitpid};
    on(ground, || {
        if role().as_deref() == Some("victim") {
            return be_the_victim();
        }
        let endpoint = endpoint(1);
        let mut context = endpoint.context(0).unwrap();
        let mut victim = again_as("victim").stdin(Stdio::piped()).spawn().unwrap();
        let address = endpoint.address().to_bytes();
        victim.stdin.as_ref().unwrap().write_all(&address).unwrap();
        let (got, key) = take(&mut context, Filter::PLAIN);
        let (to, place) = (got.peer.unwrap(), Key::from_bytes(&key).unwrap().at(0));
        let mut region = holding(&pattern(1, LARGE));
        let put = context.put(to, place, &[region.all()], None).unwrap();
        done(&mut context, put);
        let get = context.get(to, place, &[region.all()]).unwrap();
        done(&mut context, get);
        assert!(contents(&region) == pattern(1, LARGE));

        let process = nix::unistd::Pid::from_raw(victim.id() as i32);
        kill(process, Signal::SIGSTOP).unwrap();
        waitpid(process, Some(WaitPidFlag::WUNTRACED)).unwrap();
        let small_put = context.put(to, place, &[region.slice(..8)], None).unwrap();
        assert!(context.wait_reusable(small_put, PATIENCE).unwrap());
        assert!(
            context.wait(small_put, A_WHILE).unwrap().is_none(),
            "it has not arrived"
        );
        let large_put = context.put(to, place, &[region.all()], None).unwrap();
        assert!(!context.wait_reusable(large_put, A_WHILE).unwrap());
        let add = context.atomic(to, place, Atomic::Sum, &[1u64]).unwrap();
        let others = [
            context.get(to, place, &[region.all()]),
            context.send(to, Envelope::PLAIN, &[region.all()]),
            context.receive(Filter::PLAIN.sent_by(to), &[region.all()]),
        ];
        victim.kill().unwrap();
        victim.wait().unwrap();

        says(failed(&mut context, add), "once or not at all");
        for operation in others
            .map(Result::unwrap)
            .into_iter()
            .chain([small_put, large_put])
        {
            assert_eq!(failed(&mut context, operation).kind(), ErrorKind::Remote);
        }
        assert_eq!(counted(&mut context, Counter::Transmit, 0), (2, 5));
        assert!(region.get_mut().is_some());
    });
}

#[rstest]
fn memory_outlives_its_operations_and_no_longer(
    #[values(Ground::Tcp, Ground::SoftFabric)] ground: Ground,
) {
    on(ground, || {
        let pair = Pair::new(1);
        let ((mut near, mut far), to) = (pair.contexts(0), pair.to_far.context(0));
        let mut bytes = pattern(1, LARGE);
        let (address, owner) = (bytes.as_mut_ptr() as u64, Arc::new(bytes));
        let is_alive = Arc::downgrade(&owner);
        // SAFETY: the owner keeps the bytes, and nothing else looks at them.
        let region = unsafe { Region::from_raw(address, LARGE, Memory::Host, owner) }.unwrap();
        let send = near.send(to, Envelope::PLAIN, &[region.all()]).unwrap();
        drop(region);
        catch_up(&mut near, &mut far, to);
        assert_eq!(is_alive.strong_count(), 1);
        assert!(take(&mut far, Filter::PLAIN).1 == pattern(1, LARGE));
        done(&mut near, send);
        until("the memory is freed", || is_alive.strong_count() == 0);

        let mut region = blank(8);
        std::mem::forget(pair.far.expose(&region, Access::Write).unwrap());
        assert!(region.get_mut().is_none(), "a peer may still write it");
        drop((far, pair.far));
        assert!(region.get_mut().is_some());
    });
}

/// Counts context switches, which a loaded machine makes no more frequent.
#[test]
fn an_idle_endpoint_on_tcp_sleeps_until_it_is_needed() {
    /// `None` while a thread is new, and still has the name of the one that started it.
    fn progress_wakeups() -> Option<u64> {
        let tasks = std::fs::read_dir("/proc/self/task").unwrap();
        let statuses = tasks.flat_map(|task| std::fs::read_to_string(task?.path().join("status")));
        let statuses: Vec<_> = statuses
            .filter(|text| text.contains("braid progress"))
            .collect();

        let lines = statuses.iter().flat_map(|status| status.lines());
        let counts = lines.filter_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
        let counts = counts.map(|count| count.trim().parse::<u64>().unwrap());
        (statuses.len() == 2).then(|| counts.sum())
    }
    on(Ground::Tcp, || {
        let pair = Pair::new(4);
        let (mut near, mut far) = pair.contexts(0);
        catch_up(&mut near, &mut far, pair.to_far.context(0));
        until("they wake only for the monitor's visits", || {
            let before = progress_wakeups();
            far.wait_any(Some(std::time::Duration::from_millis(500)));
            let counts = progress_wakeups().zip(before);
            counts.is_some_and(|(after, before)| (before + 1..before + 60).contains(&after))
        });
    });
}
