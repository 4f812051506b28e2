//! The interfaces that legs can use.

use std::net::IpAddr;

use serde::Serialize;
use twinlane_media::stream;

use super::Error;

/// A kind of leg.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display, strum::EnumString)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase", ascii_case_insensitive)]
#[non_exhaustive]
pub enum Provider {
    /// `tcp://`
    Tcp,
    /// `local://`
    Local,
}

/// What legs on an interface can do.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Capabilities {
    /// Waiting costs no CPU, and there is a descriptor to poll.
    pub blocking: bool,
    /// Grains land straight in the target's ring.
    pub placement: bool,
    /// It reaches other hosts.
    pub remote: bool,
}

/// One address of one interface, as one provider uses it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Interface {
    /// The kind of leg.
    pub provider: Provider,
    /// The system's name for the interface.
    pub name: String,
    /// Its address, for providers that have one.
    pub address: Option<IpAddr>,
    /// Whether it has a link.
    pub up: bool,
    /// Its MTU.
    pub mtu: Option<u32>,
    /// Its speed in Mbit/s, if the driver tells.
    pub speed: Option<u32>,
    /// The largest piece that is sent at once. Larger grains are split.
    pub max_message_size: usize,
    /// What its legs can do.
    pub capabilities: Capabilities,
}

/// Which interfaces to list. The default is all.
#[derive(Clone, Debug, Default)]
pub struct InterfaceFilter {
    /// Only of this provider.
    pub provider: Option<Provider>,
    /// Only of this name.
    pub name: Option<String>,
    /// Only with this address.
    pub address: Option<IpAddr>,
    /// Only with at least the capabilities that are true here.
    pub capabilities: Capabilities,
}

impl InterfaceFilter {
    fn accepts(&self, interface: &Interface) -> bool {
        let (wanted, has) = (self.capabilities, interface.capabilities);
        self.provider.is_none_or(|provider| provider == interface.provider)
            && self.name.as_ref().is_none_or(|name| *name == interface.name)
            && self.address.is_none_or(|address| Some(address) == interface.address)
            && (has.blocking >= wanted.blocking
                && has.placement >= wanted.placement
                && has.remote >= wanted.remote)
    }
}

/// Lists the interfaces that `filter` accepts.
pub fn interfaces(filter: &InterfaceFilter) -> Result<Vec<Interface>, Error> {
    let local = Interface {
        provider: Provider::Local,
        name: "local".into(),
        address: None,
        up: true,
        mtu: None,
        speed: None,
        max_message_size: stream::LIMITS.placement.unwrap_or(stream::LIMITS.frame),
        capabilities: Capabilities { blocking: true, placement: true, remote: false },
    };
    let system = if_addrs::get_if_addrs().map_err(Error::System)?.into_iter().map(|system| {
        let number = |name| {
            std::fs::read_to_string(format!("/sys/class/net/{}/{name}", system.name))
                .ok()?
                .trim()
                .parse()
                .ok()
        };
        Interface {
            provider: Provider::Tcp,
            address: Some(system.ip()),
            up: system.is_oper_up() || system.is_loopback(),
            mtu: number("mtu"),
            speed: number("speed"),
            capabilities: Capabilities { remote: !system.is_loopback(), ..local.capabilities },
            name: system.name,
            ..local
        }
    });
    Ok(system.chain([local.clone()]).filter(|interface| filter.accepts(interface)).collect())
}
