//! MXL's samples, and the flows and ends that the tests share.

use std::fs;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::time::Duration;

use twinlane::mxl::{Binding, Provider, Target};
use twinlane::ring::{FlowDefinition, FlowReader};

use crate::common::Scratch;

pub const SMALL: &str = "96x8p50";
pub const FIRST: u64 = 90_000_000_000;

pub fn data(name: &str) -> PathBuf {
    let directory = std::env::var_os("TWINLANE_MXL_DATA");
    Path::new(&directory.expect("TWINLANE_MXL_DATA must name MXL's sample files")).join(name)
}

pub fn sample_info(provider: Provider, flow: &str) -> String {
    fs::read_to_string(data(&format!("targetinfo-{provider}-{flow}.json"))).unwrap()
}

pub fn domain(milliseconds: u64) -> Scratch {
    Scratch::with_history(Duration::from_millis(milliseconds))
}

/// The local ends of an initiator and of its target.
pub fn bindings(provider: Provider) -> [Binding; 2] {
    let nodes = match provider {
        Provider::Verbs => [Some("192.0.2.1"), Some("192.0.2.2")],
        Provider::Tcp => [None, Some("127.0.0.1")],
        _ => [None, None],
    };
    nodes.map(|node| Binding {
        provider: Some(provider),
        node: node.map(Into::into),
        service: None,
        trusted_network: provider == Provider::Verbs,
    })
}

pub fn target(domain: &Scratch, flow: &FlowDefinition, provider: Provider) -> (Target, FlowReader) {
    let target = Target::new(domain.writer(flow).unwrap(), &bindings(provider)[1]).unwrap();
    (target, domain.reader(flow.id()).unwrap())
}

/// A `sockaddr_in`.
pub fn fabric_address(ip: Ipv4Addr, port: u16) -> Vec<u8> {
    [&2u16.to_ne_bytes()[..], &port.to_be_bytes(), &ip.octets(), &[0; 8]].concat()
}
