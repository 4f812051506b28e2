//! The conformance suite on libfabric, and what is particular to it.

use twinlane_media::conformance::{self, Profile};
use twinlane_media::fabric::{Config, Fabric, Provider};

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

#[test]
#[ignore = "needs libfabric and Soft-RoCE, as in the guest of .ci/run-in-guest"]
fn verbs_conforms() {
    conforms(Provider::Verbs, ["192.0.2.1", "192.0.2.2"]);
}
