//! MXL's TargetInfo, and its text.

use std::fmt::{self, Display};
use std::str::FromStr;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use serde::de::Error as _;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use twinlane_media::fabric::{Provider, Remote};

/// The longest text that is read: more than the longest ring takes.
const MAX_SIZE: usize = 16 << 20;

/// Text that is not a [`TargetInfo`].
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum InfoError {
    /// It is not MXL's JSON.
    #[error("the target info is not valid: {0}")]
    Json(#[from] serde_json::Error),
    /// It is not JSON at all.
    #[error("the target info is neither JSON nor base64: {0}")]
    Base64(#[from] base64::DecodeError),
    /// There is nothing in it.
    #[error("the target info is empty")]
    Empty,
    /// It is too long to be one.
    #[error("the target info is longer than {MAX_SIZE} bytes")]
    TooLong,
    /// Its file cannot be read.
    #[error("cannot read the target info: {0}")]
    Io(#[from] std::io::Error),
}

/// All that an initiator needs to write to a target, keys included. It holds until the target ends.
///
/// It displays as MXL's JSON, and parses from that or from the base64 of that.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TargetInfo {
    /// libfabric's number for the format of the address.
    pub address_format: u32,
    /// Only for audio.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub bounce_buffer_info: Option<BounceBuffer>,
    /// The name of the target's endpoint.
    #[serde(serialize_with = "to_base64", deserialize_with = "from_base64")]
    pub fabric_address: Vec<u8>,
    /// A random number.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pub id: u64,
    /// The provider.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pub provider: Provider,
    /// Each slot of the ring, or each entry of the bounce buffer.
    pub regions: Vec<Region>,
}

/// The entries that batches of samples are written to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BounceBuffer {
    /// How many there are.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pub entry_count: usize,
    /// The bytes of each.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pub entry_size: usize,
}

/// Memory of a target.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Region {
    /// Its start, as the provider counts.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pub addr: u64,
    /// Its length.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pub len: usize,
    /// Its key.
    #[serde(serialize_with = "to_text", deserialize_with = "from_text")]
    pub rkey: u64,
}

impl Region {
    pub(super) fn at(&self, offset: usize) -> Remote {
        Remote { address: self.addr.wrapping_add(offset as u64), key: self.rkey }
    }
}

impl TargetInfo {
    /// Reads a file that holds the JSON or its base64, in UTF-8 or, with a byte-order mark, UTF-16.
    pub fn read(path: impl AsRef<std::path::Path>) -> Result<Self, InfoError> {
        let (file, mut bytes) = (std::fs::File::open(path)?, Vec::new());
        std::io::Read::read_to_end(
            &mut std::io::Read::take(file, MAX_SIZE as u64 + 1),
            &mut bytes,
        )?;
        encoding_rs::UTF_8.decode(&bytes).0.parse()
    }

    /// The base64 of the JSON, as `mxl-fabrics-demo` logs and takes it.
    pub fn to_base64(&self) -> String {
        STANDARD.encode(self.to_string())
    }
}

impl FromStr for TargetInfo {
    type Err = InfoError;

    fn from_str(text: &str) -> Result<Self, InfoError> {
        Ok(match text.trim_start_matches('\u{feff}').trim() {
            text if text.len() > MAX_SIZE => return Err(InfoError::TooLong),
            "" => return Err(InfoError::Empty),
            json if json.starts_with('{') => serde_json::from_str(json)?,
            base64 => serde_json::from_slice(
                &STANDARD.decode(base64.split_whitespace().collect::<String>())?,
            )?,
        })
    }
}

impl Display for TargetInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&serde_json::to_string(self).or(Err(fmt::Error))?.replace('/', "\\/"))
    }
}

fn to_text<S: Serializer>(value: &impl Display, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(value)
}

fn from_text<'a, T: FromStr<Err: Display>, D: Deserializer<'a>>(
    deserializer: D,
) -> Result<T, D::Error> {
    let text = String::deserialize(deserializer)?;
    text.parse().map_err(|error| D::Error::custom(format_args!("{text:?}: {error}")))
}

fn to_base64<S: Serializer>(bytes: &[u8], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&STANDARD.encode(bytes))
}

fn from_base64<'a, D: Deserializer<'a>>(deserializer: D) -> Result<Vec<u8>, D::Error> {
    STANDARD
        .decode(String::deserialize(deserializer)?)
        .map_err(|error| D::Error::custom(format_args!("fabricAddress is not base64: {error}")))
}
