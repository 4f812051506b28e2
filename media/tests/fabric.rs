//! The conformance suite on libfabric, and what is particular to it.

use std::time::Duration;

use twinlane_media::conformance::{self, Profile};
use twinlane_media::fabric::{Config, Fabric, Provider};
use twinlane_media::{Instant, Media, TxItem};
use twinlane_memory::{Gather, Shared};

fn pair(addresses: [&str; 2], [near, far]: [Config; 2]) -> (Fabric, Fabric) {
    let listening = Fabric::listen(format!("{}:0", addresses[1]).parse().unwrap(), far).unwrap();
    let via = addresses[0].parse().ok();
    (Fabric::connect(listening.address().unwrap(), via, near).unwrap(), listening)
}

fn conforms(provider: Provider, addresses: [&str; 2]) {
    let usual = Config { provider: Some(provider), ..Config::FLOWS };
    let tight = Config { depth: 4, max_write: 100_001, ..usual.clone() };
    let messages = Config { provider: Some(provider), ..Config::MESSAGES };
    conformance::check(Profile::STREAM, || pair(addresses, [usual.clone(), usual.clone()]));
    conformance::check(Profile::STREAM, || {
        let (dialled, listening) = pair(addresses, [tight.clone(), usual.clone()]);
        (listening, dialled)
    });
    conformance::check(Profile::STREAM, || pair(addresses, [messages.clone(), messages.clone()]));
}

#[test]
#[ignore = "needs libfabric"]
fn tcp_conforms() {
    conforms(Provider::Tcp, ["127.0.0.1"; 2]);
}

#[test]
#[ignore = "needs libfabric"]
fn shm_conforms() {
    conforms(Provider::Shm, ["127.0.0.1"; 2]);
}

/// Sends a frame of `len` bytes, and runs both ends until it has arrived.
fn carry(from: &mut Fabric, to: &mut Fabric, len: usize) {
    let bytes: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
    let mut buffer = from.tx_memory().buffer(len).unwrap();
    buffer.copy_from_slice(&bytes);
    let mut items = [TxItem::new(buffer, len, Gather::new())].into_iter();
    let (deadline, mut arrived) = (Instant::now() + Duration::from_secs(30), None);
    while arrived.is_none() {
        let now = Instant::now();
        assert!(now < deadline, "{:?}, {:?}", from.fault(), to.fault());
        from.submit(now, &mut items);
        from.poll(now, &mut |_: Shared| panic!("nothing was sent this way"));
        to.poll(now, &mut |frame: Shared| arrived = Some(frame));
    }
    assert!(arrived.unwrap()[..] == bytes);
}

/// Such as the response to a call, or the refusal of a flow.
#[test]
#[ignore = "needs libfabric"]
fn shm_carries_a_long_answer_within_one_process() {
    for config in [Config::MESSAGES, Config::FLOWS] {
        let config = Config { provider: Some(Provider::Shm), ..config };
        for (dialler_asks, question) in [(true, 8), (false, 8), (true, 5000), (false, 5000)] {
            let (dialled, listening) = pair(["127.0.0.1"; 2], [config.clone(), config.clone()]);
            let (mut asking, mut answering) =
                if dialler_asks { (dialled, listening) } else { (listening, dialled) };
            carry(&mut asking, &mut answering, question);
            carry(&mut answering, &mut asking, config.frame);
            carry(&mut asking, &mut answering, config.frame);
        }
    }
}

#[test]
#[ignore = "needs libfabric and Soft-RoCE, as in the guest of .ci/run-in-guest"]
fn verbs_conforms() {
    conforms(Provider::Verbs, ["192.0.2.1", "192.0.2.2"]);
}
