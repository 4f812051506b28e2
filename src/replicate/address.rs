//! Where a target can be reached.

use std::net::{IpAddr, SocketAddr, ToSocketAddrs};
use std::path::PathBuf;
use std::str::FromStr;
use std::{fmt, io};

use serde::{Deserialize, Serialize};
use twinlane_media::stream::{Listener, Stream};
use twinlane_media::{local, tcp};

use super::{Error, Options};

/// Text that is not a leg.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not a leg: {problem}")]
pub struct AddressError {
    text: String,
    problem: &'static str,
}

/// One way to a target: `tcp://HOST:PORT`, perhaps with `?via=ADDRESS`, or `local://PATH`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub enum LegAddress {
    /// TCP.
    Tcp {
        /// A name or an address; IPv6 without its brackets.
        host: String,
        /// For a target, 0 chooses a free one.
        port: u16,
        /// For an initiator, the address of the interface to leave from.
        via: Option<IpAddr>,
    },
    /// A Unix socket on the same host.
    Local(PathBuf),
}

impl LegAddress {
    /// A media that connects to this address, and reconnects whenever it has to.
    pub fn connect(&self, options: &Options) -> Result<Stream, Error> {
        match self {
            Self::Tcp { port: 0, .. } => Err(io::Error::other("port 0 is only for listening")),
            Self::Tcp { host, port, via } => {
                tcp::connect(self.resolve(host, *port, *via, options)?, *via)
            }
            Self::Local(path) => local::connect(path),
        }
        .map_err(|error| Error::Connect { leg: self.clone(), error })
    }

    /// A listener, and this address with the port that it got.
    pub(super) fn listen(&self, options: &Options) -> Result<(Listener, Self), Error> {
        let listener = match self {
            Self::Tcp { via: Some(_), .. } => {
                Err(io::Error::other("`via` is for the sending end; give the address as the host"))
            }
            Self::Tcp { host, port, .. } => tcp::listen(self.resolve(host, *port, None, options)?),
            Self::Local(path) => local::listen(path),
        };
        let listener = listener.map_err(|error| Error::Listen { leg: self.clone(), error })?;
        let bound = listener.address().map_or_else(|| self.clone(), Self::from);
        Ok((listener, bound))
    }

    fn resolve(
        &self,
        host: &str,
        port: u16,
        via: Option<IpAddr>,
        options: &Options,
    ) -> Result<SocketAddr, Error> {
        let failed = |error| Error::Resolve { leg: self.clone(), error };
        let usable =
            |address: &SocketAddr| via.is_none_or(|via| via.is_ipv4() == address.is_ipv4());
        // IPv4 first, so that both ends take a name such as `localhost` the same way.
        let address = (host, port)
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

impl From<SocketAddr> for LegAddress {
    fn from(address: SocketAddr) -> Self {
        Self::Tcp { host: address.ip().to_string(), port: address.port(), via: None }
    }
}

impl FromStr for LegAddress {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let wrong = |problem| AddressError { text: text.into(), problem };
        let (scheme, rest) = text.trim().split_once("://").unwrap_or_default();
        match scheme.to_ascii_lowercase().as_str() {
            "local" if rest.is_empty() => return Err(wrong("it has no path")),
            "local" => return Ok(Self::Local(rest.into())),
            "tcp" => {}
            _ => return Err(wrong("it must start with tcp:// or local://")),
        }
        let (authority, query) = rest
            .split_once('?')
            .map_or((rest, None), |(authority, query)| (authority, Some(query)));
        let unbracket = |host: &str| host.trim_start_matches('[').trim_end_matches(']').to_owned();
        let via = query.map(|query| {
            let address = query
                .strip_prefix("via=")
                .ok_or_else(|| wrong("the only option is ?via=ADDRESS"))?;
            unbracket(address)
                .parse()
                .map_err(|_| wrong("`via` must be an IP address of this host"))
        });
        let (host, port) = authority
            .trim_end_matches('/')
            .rsplit_once(':')
            .ok_or_else(|| wrong("it has no port"))?;
        if host.is_empty() || host.contains(':') != host.starts_with('[') {
            return Err(wrong("it needs a host, with IPv6 addresses in brackets"));
        }
        let port = port.parse().map_err(|_| wrong("the port must be a number up to 65535"))?;
        Ok(Self::Tcp { host: unbracket(host), port, via: via.transpose()? })
    }
}

impl fmt::Display for LegAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port, via } => {
                let (open, close) = if host.contains(':') { ("[", "]") } else { ("", "") };
                write!(f, "tcp://{open}{host}{close}:{port}")?;
                via.map_or(Ok(()), |via| write!(f, "?via={via}"))
            }
            Self::Local(path) => write!(f, "local://{}", path.display()),
        }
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
