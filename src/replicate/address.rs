//! Where a target can be reached.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use twinlane_media::fabric::{self, Fabric, FabricError};
use twinlane_media::stream::Listener;
use twinlane_media::{local, tcp};

use super::{BoxedMedia, Error, Options};

/// Text that is not a leg.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a leg: {problem}")]
pub struct AddressError {
    text: String,
    problem: &'static str,
}

/// One way to a target: `tcp://HOST:PORT`, `local://PATH` or `fabric+PROVIDER://HOST:PORT`.
///
/// An initiator's leg takes `?via=ADDRESS`. A fabric leg also takes `depth=N`, `device=NAME` and
/// `write=no`, and with no `+PROVIDER` uses the best that both ends have.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum LegAddress {
    /// TCP.
    Tcp(Socket),
    /// A Unix socket on the same host.
    Local(PathBuf),
    /// libfabric, whose two ends meet on a TCP socket.
    Fabric(Socket, Box<fabric::Config>),
}

/// The address of a TCP socket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Socket {
    /// A name or an address; IPv6 without its brackets.
    pub host: String,
    /// For a target, 0 chooses a free one.
    pub port: u16,
    /// For an initiator, the address of the interface to leave from.
    pub via: Option<IpAddr>,
}

impl LegAddress {
    /// A media that connects to this address, and reconnects whenever it has to.
    pub fn connect(&self, options: &Options) -> Result<BoxedMedia, Error> {
        let failed = |error| Error::Connect { leg: self.clone(), error };
        Ok(match self {
            Self::Tcp(Socket { port: 0, .. }) | Self::Fabric(Socket { port: 0, .. }, _) => {
                return Err(failed(io::Error::other("port 0 is only for listening")));
            }
            Self::Tcp(socket) => {
                Box::new(tcp::connect(self.resolve(socket, options)?, socket.via).map_err(failed)?)
            }
            Self::Local(path) => Box::new(local::connect(path).map_err(failed)?),
            Self::Fabric(socket, config) => {
                let media =
                    Fabric::connect(self.resolve(socket, options)?, socket.via, (**config).clone());
                Box::new(media.map_err(|error| self.unusable(error))?)
            }
        })
    }

    /// A listener, and this address with the port that it got.
    pub(super) fn listen(&self, options: &Options) -> Result<(Listener, Self), Error> {
        let (mut bound, failed) =
            (self.clone(), |error| Error::Listen { leg: self.clone(), error });
        let socket = match &mut bound {
            Self::Local(path) => return Ok((local::listen(path).map_err(failed)?, bound)),
            Self::Tcp(socket) => socket,
            Self::Fabric(socket, config) => {
                config.check().map(|()| socket).map_err(|error| self.unusable(error))?
            }
        };
        if socket.via.is_some() {
            return Err(failed(io::Error::other(
                "`via` is for the sending end; give the address as the host",
            )));
        }
        let listener = tcp::listen(self.resolve(socket, options)?).map_err(failed)?;
        listener.address().into_iter().for_each(|address| *socket = address.into());
        Ok((listener, bound))
    }

    /// The next connection that waits at this leg's listener, with a name for its status.
    pub(super) fn accept(
        &self,
        listener: &Listener,
    ) -> Result<Option<(String, BoxedMedia)>, Error> {
        let Some((stream, peer)) = listener.accept().map_err(Error::System)? else {
            return Ok(None);
        };
        let media: BoxedMedia = match self {
            Self::Fabric(_, config) => Box::new(
                Fabric::accept(stream, (**config).clone()).map_err(|error| self.unusable(error))?,
            ),
            Self::Tcp(_) | Self::Local(_) => Box::new(stream),
        };
        Ok(Some((
            peer.map_or_else(|| self.to_string(), |peer| format!("{self} from {peer}")),
            media,
        )))
    }

    fn unusable(&self, error: FabricError) -> Error {
        Error::Fabric { leg: self.clone(), error }
    }

    fn resolve(
        &self,
        Socket { host, port, via }: &Socket,
        options: &Options,
    ) -> Result<SocketAddr, Error> {
        let failed = |error| Error::Resolve { leg: self.clone(), error };
        let usable =
            |address: &SocketAddr| via.is_none_or(|via| via.is_ipv4() == address.is_ipv4());
        // IPv4 first, so that both ends take a name such as `localhost` the same way.
        let address = (host.as_str(), *port)
            .to_socket_addrs()
            .map_err(failed)?
            .filter(usable)
            .min_by_key(SocketAddr::is_ipv6);
        let address = address.ok_or_else(|| {
            failed(io::Error::other("it has no address of the same family as `via`"))
        })?;
        if options.trusted_network || address.ip().to_canonical().is_loopback() {
            Ok(address)
        } else {
            Err(Error::Untrusted(self.clone()))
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
    let scheme = scheme.to_ascii_lowercase();
    let mut config = match scheme.split_once('+').unwrap_or((&scheme, "")) {
        ("local", "") if rest.is_empty() => return Err("it has no path"),
        ("local", "") => return Ok(LegAddress::Local(rest.into())),
        ("tcp", "") => None,
        ("fabric", "") => Some(fabric::Config::FLOWS),
        ("fabric", provider) => {
            let provider =
                provider.parse().or(Err("the provider must be efa, verbs, tcp or shm"))?;
            Some(fabric::Config { provider: Some(provider), ..fabric::Config::FLOWS })
        }
        _ => return Err("it must start with tcp://, local://, fabric:// or fabric+PROVIDER://"),
    };
    let (authority, options) = rest.split_once('?').unwrap_or((rest, ""));
    let unbracket = |host: &str| host.trim_start_matches('[').trim_end_matches(']').to_owned();
    let (host, port) = authority.trim_end_matches('/').rsplit_once(':').ok_or("it has no port")?;
    if host.is_empty() || host.contains(':') != host.starts_with('[') {
        return Err("it needs a host, with IPv6 addresses in brackets");
    }
    let port = port.parse().or(Err("the port must be a number up to 65535"))?;
    let mut socket = Socket { host: unbracket(host), port, via: None };
    for option in options.split('&').filter(|option| !option.is_empty()) {
        match (option.split_once('=').unwrap_or_default(), &mut config) {
            (("via", address), _) => {
                socket.via = Some(
                    unbracket(address)
                        .parse()
                        .or(Err("`via` must be an IP address of this host"))?,
                )
            }
            (("depth", depth), Some(config)) => {
                config.depth = depth.parse().or(Err("`depth` must be a number"))?
            }
            (("device", name), Some(config)) => config.device = Some(name.into()),
            (("write", write @ ("yes" | "no")), Some(config)) => {
                config.remote_write = write == "yes"
            }
            (_, Some(_)) => {
                return Err("the options are via=ADDRESS, depth=N, device=NAME and write=no");
            }
            (_, None) => return Err("the only option is ?via=ADDRESS"),
        }
    }
    Ok(match config {
        Some(config) => LegAddress::Fabric(socket, config.into()),
        None => LegAddress::Tcp(socket),
    })
}

impl fmt::Display for LegAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let usual = fabric::Config::FLOWS;
        let (scheme, Socket { host, port, via }, config) = match self {
            Self::Local(path) => return write!(f, "local://{}", path.display()),
            Self::Tcp(socket) => ("tcp".into(), socket, &usual),
            Self::Fabric(socket, config) => (
                config.provider.map_or("fabric".into(), |provider| format!("fabric+{provider}")),
                socket,
                &**config,
            ),
        };
        let (open, close) = if host.contains(':') { ("[", "]") } else { ("", "") };
        write!(f, "{scheme}://{open}{host}{close}:{port}")?;
        let options = [
            via.map(|via| format!("via={via}")),
            (config.depth != usual.depth).then(|| format!("depth={}", config.depth)),
            config.device.as_ref().map(|name| format!("device={name}")),
            (!config.remote_write).then(|| "write=no".into()),
        ];
        let separators = ['?'].into_iter().chain(std::iter::repeat('&'));
        separators
            .zip(options.iter().flatten())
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
    /// The ways to the target, each of which carries everything.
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
