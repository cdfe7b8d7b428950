//! Moves a block of weights from one endpoint to another, and checks it.
//!
//! The two are threads here. Between machines, only the bytes of the address need another way.

use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use braid::Network;
use braid::endpoint::{Access, Address, Endpoint, Envelope, Filter, Key, Region};

type Outcome = Result<(), Box<dyn Error + Send + Sync>>;

const BYTES: usize = 16 << 20;
const KEY_TAG: u64 = 1;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(60));

fn weights() -> Vec<u8> {
    (0..BYTES).map(|index| (index % 251) as u8).collect()
}

/// Says where the weights should go, and waits to hear that they are there.
fn consume(endpoint: Endpoint, producer: [u8; Address::BYTES]) -> Outcome {
    let producer = endpoint.insert(&Address::from_bytes(&producer)?).context(0);
    let mut context = endpoint.context(0)?;
    let region = Region::new(BYTES)?;
    let exposed = endpoint.expose(&region, Access::Write)?;
    let key = exposed.key().to_bytes();
    context.inject(producer, Envelope::tagged(KEY_TAG), &key)?;

    let arrival = context.wait_any(PATIENCE).ok_or("nothing arrived")?;
    let arrival = arrival.into_result()?;
    let mut bytes = vec![0; arrival.length];
    region.read(0, &mut bytes)?;
    if arrival.data != Some(7) || bytes != weights() {
        return Err("the weights are damaged".into());
    }
    println!("version 7 of the weights has arrived: {BYTES} bytes");
    Ok(())
}

/// Learns a key from whoever asks, and puts the weights there with their version.
fn produce(endpoint: Endpoint) -> Outcome {
    let mut context = endpoint.context(0)?;
    let mut key = Region::new(Key::BYTES)?;
    let receive = context.receive(Filter::tagged(KEY_TAG), &[key.all()])?;
    let request = context.wait(receive, PATIENCE)?.ok_or("nobody asked")?;
    let consumer = request.into_result()?.peer.ok_or("no source")?;
    let key = Key::from_bytes(key.get_mut().ok_or("the region is in use")?)?;

    let region = Region::new(BYTES)?;
    region.write(0, &weights())?;
    let put = context.put(consumer, key.at(0), &[region.all()], Some(7))?;
    context.finish(put)?;
    Ok(())
}

fn main() -> Outcome {
    let network = Arc::new(Network::open()?);
    let producer = Endpoint::open(network.clone(), 0, 1)?;
    let consumer = Endpoint::open(network, 0, 1)?;
    let address = producer.address().to_bytes();
    let consumer = std::thread::spawn(move || consume(consumer, address));
    produce(producer)?;
    consumer.join().map_err(|_| "the consumer panicked")?
}
