//! Interfaces, as the command line names them.

use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4, ToSocketAddrs};
use std::str::FromStr;

use anyhow::{Context, Result, bail, ensure};
use twinlane::lizard::cyphal::{can, udp::Header};
use twinlane::media::fabric::{self, Fabric};
use twinlane::media::socketcan::{Format, SocketCan};
use twinlane::media::udp::{self, Mode, Udp};
use twinlane::message::Protocol;
use twinlane::replicate::{BoxedMedia, LegAddress, Socket};

#[derive(Clone)]
pub struct Interface {
    pub text: String,
    pub protocol: Protocol,
    kind: Kind,
}

#[derive(Clone)]
enum Kind {
    Udp(udp::Config),
    Can(String, Format),
    /// Whether it listens, rather than connects.
    Fabric(bool, Socket, fabric::Config),
}

impl Interface {
    pub fn open(&self) -> Result<BoxedMedia> {
        self.media().with_context(|| format!("cannot open {}", self.text))
    }

    fn media(&self) -> Result<BoxedMedia> {
        Ok(match &self.kind {
            Kind::Udp(config) => Box::new(Udp::open(*config)?),
            Kind::Can(name, format) => Box::new(SocketCan::open(name, *format)?),
            Kind::Fabric(listens, Socket { host, port, via }, config) => {
                let address = (host.as_str(), *port)
                    .to_socket_addrs()?
                    .min_by_key(SocketAddr::is_ipv6)
                    .context("it has no address")?;
                Box::new(if *listens {
                    Fabric::listen(address, config.clone())
                } else {
                    Fabric::connect(address, *via, config.clone())
                }?)
            }
        })
    }
}

impl FromStr for Interface {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        let (protocol, kind) = match scheme.to_ascii_lowercase().as_str() {
            "can" => (Protocol::Can, Kind::Can(rest.into(), Format::Classic)),
            "canfd" => (Protocol::Can, Kind::Can(rest.into(), Format::Fd)),
            "udp" => parse_udp(rest).map_err(|error| format!("{error:#}"))?,
            scheme if scheme.starts_with("fabric") => (Protocol::Udp, parse_fabric(text.trim())?),
            _ => {
                return Err(
                    "it must start with udp://, can://, canfd:// or fabric+PROVIDER://".into()
                );
            }
        };
        Ok(Self { text: text.trim().into(), protocol, kind })
    }
}

/// A fabric leg, which may end in the option `listen`.
fn parse_fabric(text: &str) -> Result<Kind, String> {
    let leg = text.strip_suffix("?listen").or(text.strip_suffix("&listen"));
    match leg.unwrap_or(text).parse::<LegAddress>().map_err(|error| error.to_string())? {
        LegAddress::Fabric(socket, config) => {
            let fabric::Config { provider, device, depth, .. } = *config;
            Ok(Kind::Fabric(
                leg.is_some(),
                socket,
                fabric::Config { provider, device, depth, ..fabric::Config::MESSAGES },
            ))
        }
        _ => Err("it is not a fabric leg".into()),
    }
}

fn parse_udp(text: &str) -> Result<(Protocol, Kind)> {
    let (address, options) = text.split_once('?').unwrap_or((text, ""));
    let mut config = match address.parse::<Ipv4Addr>() {
        Ok(address) => udp::Config::multicast(address),
        Err(_) => udp::Config::unicast(
            address.parse().context("it needs this host's IPv4 address, perhaps with a port")?,
            None,
        ),
    };
    let mut protocol = Protocol::Udp;
    for option in options.split('&').filter(|option| !option.is_empty()) {
        let context = || format!("{option} is not valid");
        match (option.split_once('=').unwrap_or_default(), &mut config.mode) {
            (("to", address), Mode::Unicast { peer, .. }) => {
                *peer = Some(address.parse::<SocketAddrV4>().with_context(context)?)
            }
            (("carry", "can"), Mode::Unicast { .. }) => {
                (protocol, config.frame) = (Protocol::Can, can::ID_SIZE + 8)
            }
            (("carry", "canfd"), Mode::Unicast { .. }) => {
                (protocol, config.frame) = (Protocol::Can, can::ID_SIZE + 64)
            }
            (("mtu", bytes), _) => {
                config.frame = bytes.parse().with_context(context)?;
                ensure!(
                    config.frame > Header::SIZE + 4,
                    "{option} leaves no room after the header and the CRC"
                );
            }
            (("ttl", hops), _) => config.ttl = hops.parse().with_context(context)?,
            (("dscp", list), _) => {
                let values = list
                    .split(':')
                    .map(str::parse)
                    .collect::<Result<Vec<u8>, _>>()
                    .with_context(context)?;
                ensure!(
                    matches!(values.len(), 1 | 8),
                    "dscp takes one value, or eight with colons between them"
                );
                config.dscp = std::array::from_fn(|priority| values[priority % values.len()]);
            }
            _ => bail!(
                "{option} is not an option: there are mtu, ttl and dscp, and with a port, to and carry=can|canfd"
            ),
        }
    }
    Ok((protocol, Kind::Udp(config)))
}
