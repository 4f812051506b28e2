//! Where a target can be reached.

use std::fmt;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use twinlane_media::channel::udp::Settings;
use twinlane_media::fabric;

/// Text that is not a leg.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a leg: {problem}")]
pub struct AddressError {
    text: String,
    problem: &'static str,
}

/// One way to a target: `tcp://HOST:PORT`, `udp://HOST:PORT`, `local://PATH` or
/// `fabric+PROVIDER://HOST:PORT`.
///
/// An initiator's leg takes `?via=ADDRESS`. A udp leg also takes `mtu=N`, `ttl=N`, `dscp=N` and
/// `buffer=BYTES`; its host may be a multicast group, which needs `via` at both ends. A fabric leg
/// also takes `depth=N`, `device=NAME` and `write=no`, and with no `+PROVIDER` uses the best that
/// both ends have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum LegAddress {
    /// TCP.
    Tcp(Socket),
    /// UDP over IPv4, to one target or to a multicast group.
    Udp(Socket, Settings),
    /// A Unix socket on the same host.
    Local(PathBuf),
    /// libfabric, whose two ends meet on a TCP socket.
    Fabric(Socket, Box<fabric::Config>),
}

/// The address of a TCP or UDP socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Socket {
    /// A name or an address; IPv6 without its brackets.
    pub host: String,
    /// For a target, 0 chooses a free one.
    pub port: u16,
    /// The address of the interface that an initiator leaves from, or that a target joins a group on.
    pub via: Option<IpAddr>,
}

impl LegAddress {
    /// What another host would use to reach this leg of a target.
    pub(super) fn without_via(&self) -> Self {
        match self {
            Self::Udp(socket, settings) => {
                Self::Udp(Socket { via: None, ..socket.clone() }, *settings)
            }
            other => other.clone(),
        }
    }
}

impl From<SocketAddr> for Socket {
    fn from(address: SocketAddr) -> Self {
        Self { host: address.ip().to_string(), port: address.port(), via: None }
    }
}

impl From<SocketAddr> for LegAddress {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp(address.into())
    }
}

impl FromStr for LegAddress {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        parse(text.trim()).map_err(|problem| AddressError { text: text.into(), problem })
    }
}

fn parse(text: &str) -> Result<LegAddress, &'static str> {
    let (scheme, rest) = text.split_once("://").unwrap_or_default();
    let (authority, options) = rest.split_once('?').unwrap_or((rest, ""));
    let scheme = scheme.to_ascii_lowercase();
    let mut leg = match scheme.split_once('+').unwrap_or((&scheme, "")) {
        ("local", "") if rest.is_empty() => return Err("it has no path"),
        ("local", "") => return Ok(LegAddress::Local(rest.into())),
        ("tcp", "") => LegAddress::Tcp(parse_socket(authority)?),
        ("udp", "") => LegAddress::Udp(parse_socket(authority)?, Settings::default()),
        ("fabric", provider) => {
            let provider = (!provider.is_empty()).then(|| provider.parse()).transpose();
            let provider = provider.or(Err("the provider must be efa, verbs, tcp or shm"))?;
            LegAddress::Fabric(
                parse_socket(authority)?,
                fabric::Config { provider, ..fabric::Config::FLOWS }.into(),
            )
        }
        _ => {
            return Err(
                "it must start with tcp://, udp://, local://, fabric:// or fabric+PROVIDER://",
            );
        }
    };
    options
        .split('&')
        .filter(|option| !option.is_empty())
        .try_for_each(|option| set_option(&mut leg, option))?;
    Ok(leg)
}

fn unbracket(host: &str) -> &str {
    host.trim_start_matches('[').trim_end_matches(']')
}

fn parse_socket(authority: &str) -> Result<Socket, &'static str> {
    let (host, port) = authority.trim_end_matches('/').rsplit_once(':').ok_or("it has no port")?;
    if host.is_empty() || host.contains(':') != host.starts_with('[') {
        return Err("it needs a host, with IPv6 addresses in brackets");
    }
    let port = port.parse().or(Err("the port must be a number up to 65535"))?;
    Ok(Socket { host: unbracket(host).into(), port, via: None })
}

fn set_option(leg: &mut LegAddress, option: &str) -> Result<(), &'static str> {
    use LegAddress::{Fabric, Tcp, Udp};
    fn number<T: FromStr + PartialOrd>(
        text: &str,
        range: std::ops::RangeInclusive<T>,
        problem: &'static str,
    ) -> Result<T, &'static str> {
        text.parse().ok().filter(|number| range.contains(number)).ok_or(problem)
    }
    let (name, value) = option.split_once('=').unwrap_or_default();
    match (name, leg) {
        ("via", Tcp(socket) | Udp(socket, _) | Fabric(socket, _)) => {
            socket.via =
                Some(unbracket(value).parse().or(Err("`via` must be an IP address of this host"))?)
        }
        ("mtu", Udp(_, settings)) => {
            settings.mtu = Some(number(value, 1280..=9000, "`mtu` must be 1280 to 9000")?)
        }
        ("ttl", Udp(_, settings)) => {
            settings.ttl = Some(number(value, 1..=255, "`ttl` must be 1 to 255")?)
        }
        ("dscp", Udp(_, settings)) => {
            settings.dscp = number(value, 0..=63, "`dscp` must be 0 to 63")?
        }
        ("buffer", Udp(_, settings)) => {
            settings.buffer =
                Some(number(value, 65_536..=1 << 30, "`buffer` must be 65536 to 1073741824 bytes")?)
        }
        (_, Udp(..)) => {
            return Err("the options are via=ADDRESS, mtu=N, ttl=N, dscp=N and buffer=BYTES");
        }
        ("depth", Fabric(_, config)) => {
            config.depth = value.parse().or(Err("`depth` must be a number"))?
        }
        ("device", Fabric(_, config)) => config.device = Some(value.into()),
        ("write", Fabric(_, config)) if matches!(value, "yes" | "no") => {
            config.remote_write = value == "yes"
        }
        (_, Fabric(..)) => {
            return Err("the options are via=ADDRESS, depth=N, device=NAME and write=no");
        }
        _ => return Err("the only option is ?via=ADDRESS"),
    }
    Ok(())
}

impl fmt::Display for LegAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn option(name: &str, value: Option<impl fmt::Display>) -> Option<String> {
            value.map(|value| format!("{name}={value}"))
        }
        let (scheme, Socket { host, port, via }, options) = match self {
            Self::Local(path) => return write!(f, "local://{}", path.display()),
            Self::Tcp(socket) => ("tcp".into(), socket, vec![]),
            Self::Udp(socket, Settings { mtu, ttl, dscp, buffer }) => {
                let dscp = option("dscp", Some(dscp).filter(|dscp| **dscp > 0));
                (
                    "udp".into(),
                    socket,
                    vec![option("mtu", *mtu), option("ttl", *ttl), dscp, option("buffer", *buffer)],
                )
            }
            Self::Fabric(socket, config) => {
                let options = vec![
                    option(
                        "depth",
                        Some(config.depth).filter(|depth| *depth != fabric::Config::FLOWS.depth),
                    ),
                    option("device", config.device.as_ref()),
                    option("write", (!config.remote_write).then_some("no")),
                ];
                (
                    config
                        .provider
                        .map_or("fabric".into(), |provider| format!("fabric+{provider}")),
                    socket,
                    options,
                )
            }
        };
        let (open, close) = if host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{scheme}://{open}{host}{close}:{port}")?;
        let separators = ['?'].into_iter().chain(std::iter::repeat('&'));
        separators
            .zip(option("via", *via).into_iter().chain(options.into_iter().flatten()))
            .try_for_each(|(separator, option)| write!(f, "{separator}{option}"))
    }
}

impl TryFrom<String> for LegAddress {
    type Error = AddressError;

    fn try_from(text: String) -> Result<Self, AddressError> {
        text.parse()
    }
}

impl From<LegAddress> for String {
    fn from(address: LegAddress) -> Self {
        address.to_string()
    }
}

/// All that an initiator needs to reach a target. It holds no secret, and stays good when the
/// target restarts on the same legs.
///
/// With serde it is `{"legs": ["tcp://..."]}`, and unknown fields are ignored. It also parses from
/// legs separated by commas, which is how it displays.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TargetInfo {
    /// The ways to the target.
    pub legs: Vec<LegAddress>,
}

impl FromIterator<LegAddress> for TargetInfo {
    fn from_iter<I: IntoIterator<Item = LegAddress>>(legs: I) -> Self {
        Self { legs: legs.into_iter().collect() }
    }
}

impl FromStr for TargetInfo {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        text.split(',').map(str::parse).collect()
    }
}

impl fmt::Display for TargetInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.legs.iter().map(LegAddress::to_string).collect::<Vec<_>>().join(","))
    }
}
