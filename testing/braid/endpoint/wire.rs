//! A peer made of bare connections, which breaks the protocol.

use braid::endpoint::{
    Access, Address, Context, Endpoint, Envelope, Exposed, Filter, PeerContext, Region,
};
use braid::{Connection, Handle, Listener, Memory, Network, Transfer};

use crate::ground::{Ground, on};
use crate::pair::*;

/// Of an address, before its handle.
const PREAMBLE: usize = Address::BYTES - Handle::BYTES;

fn until_some<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    until(what, || {
        found = attempt();
        found.is_some()
    });
    found.unwrap()
}

/// Sends or receives one message, and returns it.
fn pass(connection: &Connection, bytes: &[u8]) -> braid::Result<Vec<u8>> {
    let region = holding(bytes);
    let (address, length) = (region.as_ptr() as u64, region.len());
    // SAFETY: the region is deregistered before it is dropped, or else its lanes have stopped.
    let id = unsafe { connection.register(address, length, Memory::Host) }?;
    let transfer = Transfer {
        address,
        length,
        tag: 0,
        region: Some(id),
    };
    let request = until_some("it can begin", || match connection.is_send_half() {
        true => connection.send(transfer).transpose(),
        false => connection.receive(&[transfer]).transpose(),
    })?;
    let mut moved = 0;
    until_some("it has passed", || {
        let tested = connection.test(request, |_, bytes| moved = bytes as usize);
        tested.map(|done| done.then_some(())).transpose()
    })?;
    connection.deregister(id)?;
    Ok(contents(&region)[..moved].to_vec())
}

fn hear(connection: &Connection) -> Vec<u8> {
    pass(connection, &[0; 8256]).unwrap()
}

fn from_hex(text: &str) -> Vec<u8> {
    let byte = |at| u8::from_str_radix(&text[at..at + 2], 16).unwrap();
    (0..text.len()).step_by(2).map(byte).collect()
}

struct Scene {
    network: Network,
    listener: Listener,
    address: Vec<u8>,
    endpoint: Endpoint,
    context: Context,
    peer: PeerContext,
    region: Region,
    exposed: Exposed,
}

impl Scene {
    fn new() -> Self {
        let (network, endpoint, region) = (Network::open().unwrap(), endpoint(1), blank(65536));
        let (listener, handle) = network.listen(0).unwrap();
        let address = [
            &endpoint.address().to_bytes()[..PREAMBLE],
            &handle.to_bytes(),
        ]
        .concat();
        let peer = endpoint.insert_all([&address]).remove(0).unwrap();
        Self {
            context: endpoint.context(0).unwrap(),
            exposed: endpoint.expose(&region, Access::ReadWrite).unwrap(),
            peer: peer.context(0),
            network,
            listener,
            address,
            endpoint,
            region,
        }
    }

    fn dial(&self) -> Connection {
        let address = self.endpoint.address().to_bytes();
        let handle = Handle::from_bytes(address[PREAMBLE..].try_into().unwrap()).unwrap();
        let mut connecting = self.network.connect(0, handle, None).unwrap();
        let connection = until_some("it connects", || connecting.poll().unwrap());
        let hello = [&[0; 5], &self.address[..]].concat();
        pass(&connection, &hello).unwrap();
        connection
    }

    fn answer(&mut self) -> Connection {
        let connection = until_some("it dials", || self.listener.accept().unwrap());
        let address = self.endpoint.address().to_bytes();
        let hello = [&[0; 5], &address[..]].concat();
        assert_eq!(hear(&connection), hello);
        connection
    }

    /// A frame is written as its kind, flags, code and type in hex; the length of its body; its id,
    /// label, offset, length and data; and its body in hex. KEY is the exposed region's secret.
    fn frame(&self, text: &str) -> Vec<u8> {
        let key = self.exposed.key().to_bytes();
        let field = |(index, word): (usize, &str)| match (index, word) {
            (0 | 7, _) => from_hex(word),
            (1, _) => word.parse::<u32>().unwrap().to_le_bytes().into(),
            (_, "KEY") => key[8..].into(),
            _ => word.parse::<u64>().unwrap().to_le_bytes().into(),
        };
        text.split_whitespace()
            .enumerate()
            .flat_map(field)
            .collect()
    }
}

#[test]
fn a_frame_that_breaks_the_protocol_ends_only_its_link() {
    on(Ground::Tcp, || {
        let flood = format!("02000000 8192 0 0 0 0 0 {}", "00".repeat(8192));
        let cases = [
            ("02000000 0 0", 1, "impossible length"),
            ("04000000 9 1 KEY 0 9 0 ff", 1, "impossible length"),
            ("63000000 0 0 0 0 0 0", 1, "unknown kind"),
            ("0a000000 0 0 0 0 0 0", 1, "nothing awaits"),
            ("08000000 8 5 0 0 0 0 0100000000000000", 1, "nothing awaits"),
            ("0c000000 0 0 0 0 1 0", 1, "refund of more"),
            ("05000000 0 1 KEY 0 0 0", 1, "list of lengths"),
            (
                "07000000 8 1 KEY 0 0 0 ffffffffffffffff",
                1,
                "list of lengths",
            ),
            ("03000000 3 1 0 0 0 0 010000", 1, "list of lengths"),
            (&flood, 32, "more early messages"),
        ];
        for (frame, times, words) in cases {
            let mut scene = Scene::new();
            let (out, _back) = (scene.dial(), scene.answer());
            let filter = Filter::tagged(1).sent_by(scene.peer);
            let receive = scene.context.receive(filter, &[]).unwrap();
            // The last may find the connection closed.
            (0..times).for_each(|_| drop(pass(&out, &scene.frame(frame))));
            says(failed(&mut scene.context, receive), words);
            assert!(contents(&scene.region).iter().all(|&byte| byte == 0));

            let own = scene.endpoint.insert(&scene.endpoint.address()).context(0);
            let get = scene
                .context
                .get(own, scene.exposed.key().at(0), &[])
                .unwrap();
            done(&mut scene.context, get);
        }
    });
}

#[test]
fn an_answer_that_does_not_fit_its_request_moves_nothing() {
    on(Ground::Tcp, || {
        const GET: &str = "06000000 0 0 KEY 3 2 0";
        const PUT: &str = "05000000 8 0 KEY 3 65536 0 0000010000000000";
        const OFFER: &str = "03000000 8 0 0 0 0 0 0000010000000000";
        let cases = [
            (GET, "0a000000 3 0 0 0 0 0 ffffff", "wrong length"),
            (GET, "0a000000 1 0 0 0 0 0 ff", "wrong length"),
            (GET, "0a000000 2 4096 0 0 0 0 ffff", "nothing awaits"),
            (GET, "08000000 8 0 0 0 0 0 0200000000000000", "not fit"),
            (PUT, "08000000 8 0 0 0 0 0 ffff000000000000", "not fit"),
            (OFFER, "08000000 8 0 0 0 0 0 0100010000000000", "not fit"),
        ];
        for (request, answer, words) in cases {
            let mut scene = Scene::new();
            let (out, back) = (scene.dial(), scene.answer());
            let welcome = scene.frame("01000000 0 0 0 0 0 0");
            assert_eq!(hear(&back), welcome);
            pass(&out, &welcome).unwrap();
            let (context, region) = (&mut scene.context, &scene.region);
            let (peer, place) = (scene.peer, scene.exposed.key().at(3));
            let operation = match request {
                GET => context.get(peer, place, &[region.slice(..2)]),
                PUT => context.put(peer, place, &[region.all()], None),
                _ => context.send(peer, Envelope::PLAIN, &[region.all()]),
            };
            assert_eq!(hear(&back), scene.frame(request));
            // It may find the connection closed.
            drop(pass(&out, &scene.frame(answer)));
            says(failed(&mut scene.context, operation.unwrap()), words);
            assert!(contents(&scene.region).iter().all(|&byte| byte == 0));
        }
    });
}
