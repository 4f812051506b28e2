//! The interfaces that legs can use.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::Serialize;
use twinlane_media::{fabric, stream};

use super::Error;

/// A kind of leg. As text it is the scheme of such legs, though `fabric+` may be left out before
/// efa, verbs and shm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "String")]
#[non_exhaustive]
pub enum Provider {
    /// `tcp://`
    Tcp,
    /// `udp://`
    Udp,
    /// `local://`
    Local,
    /// `fabric+PROVIDER://`
    Fabric(fabric::Provider),
}

impl fmt::Display for Provider {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp => f.write_str("tcp"),
            Self::Udp => f.write_str("udp"),
            Self::Local => f.write_str("local"),
            Self::Fabric(provider) => write!(f, "fabric+{provider}"),
        }
    }
}

impl From<Provider> for String {
    fn from(provider: Provider) -> Self {
        provider.to_string()
    }
}

impl FromStr for Provider {
    type Err = fabric::UnknownProvider;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "tcp" => Ok(Self::Tcp),
            "udp" => Ok(Self::Udp),
            "local" => Ok(Self::Local),
            other => other.strip_prefix("fabric+").unwrap_or(other).parse().map(Self::Fabric),
        }
    }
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
    /// The sender's side writes them there itself. A fabric leg that cannot uses send and receive.
    pub remote_write: bool,
}

/// One address of one interface, as one provider uses it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Interface {
    /// The kind of leg.
    pub provider: Provider,
    /// The system's name for the interface, or libfabric's for the device.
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
                && has.remote >= wanted.remote
                && has.remote_write >= wanted.remote_write)
    }
}

/// Lists the interfaces that `filter` accepts. Those of libfabric come last, the preferred first. It
/// is an error for that library to be missing only if the filter names one of its providers.
pub fn interfaces(filter: &InterfaceFilter) -> Result<Vec<Interface>, Error> {
    let local = Interface {
        provider: Provider::Local,
        name: "local".into(),
        address: None,
        up: true,
        mtu: None,
        speed: None,
        max_message_size: stream::LIMITS.placement.unwrap_or(stream::LIMITS.frame),
        capabilities: Capabilities {
            blocking: true,
            placement: true,
            remote: false,
            remote_write: false,
        },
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
    let system: Vec<_> = system.collect();
    let devices = match filter.provider {
        Some(Provider::Fabric(provider)) => {
            fabric::devices(&[provider], &Default::default()).map_err(Error::Interfaces)?
        }
        Some(_) => Vec::new(),
        None => fabric::devices(&fabric::Provider::ALL, &Default::default()).unwrap_or_default(),
    };
    let devices: Vec<_> = devices.into_iter().map(|device| describe(device, &system)).collect();
    let udp = system.iter().filter(|tcp| tcp.address.is_some_and(|address| address.is_ipv4())).map(
        |tcp| Interface {
            provider: Provider::Udp,
            max_message_size: tcp.mtu.unwrap_or(1500).clamp(1280, 9000) as usize - 28,
            capabilities: Capabilities { placement: false, ..tcp.capabilities },
            ..tcp.clone()
        },
    );
    let all = system.iter().cloned().chain(udp).chain([local]).chain(devices);
    Ok(all.filter(|interface| filter.accepts(interface)).collect())
}

/// What libfabric does not tell is that of the system's interface with the same address.
fn describe(device: fabric::Device, system: &[Interface]) -> Interface {
    let (below, remote_write) =
        (system.iter().find(|each| each.address == device.address), device.remote_write);
    let remote = device.provider != fabric::Provider::Shm
        && device.address.is_none_or(|address| !address.is_loopback());
    Interface {
        provider: Provider::Fabric(device.provider),
        name: device.name,
        address: device.address,
        up: device.up.or(below.map(|below| below.up)).unwrap_or(true),
        mtu: device.mtu.map(|mtu| mtu as u32).or(below.and_then(|below| below.mtu)),
        speed: below
            .and_then(|below| below.speed)
            .or(device.speed.map(|speed| (speed / 1_000_000) as u32)),
        max_message_size: device.max_message_size,
        capabilities: Capabilities {
            blocking: true,
            placement: remote_write,
            remote,
            remote_write,
        },
    }
}
