//! `flow_def.json`: an NMOS flow, as far as MXL reads it.

use std::io::Read;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use uuid::Uuid;

use super::error::At;
use super::{Essence, FlowError, FlowKind, GrainShape, MAX_CHANNELS, Rate, SampleShape};

/// The most bytes in a definition.
pub const MAX_DEFINITION_SIZE: usize = 64 << 10;

pub(super) const GROUP_HINT: &str = "urn:x-nmos:tag:grouphint/v1.0";

/// A flow definition is not valid.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum DefinitionError {
    /// It is longer than [`MAX_DEFINITION_SIZE`].
    #[error("the flow definition is longer than the limit of {MAX_DEFINITION_SIZE} bytes")]
    TooLong,
    /// It is not Unicode text.
    #[error("the flow definition is not UTF-8 text")]
    Encoding,
    /// It is not JSON.
    #[error("the flow definition is not valid JSON: {0}")]
    Json(serde_json::Error),
    /// A field is missing or wrong.
    #[error("the flow definition's `{field}` must be {rule}, but is {found}")]
    Field {
        /// Its name.
        field: &'static str,
        /// What it must be.
        rule: &'static str,
        /// What it is: JSON, or `missing`.
        found: String,
    },
    /// There is no preset of this name.
    #[error("{0:?} is not a preset such as 1080p50, 1080i29.97, 2160p50-alpha, audio16 or data")]
    Preset(String),
}

/// A valid flow definition. Fields that MXL does not read are kept as they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FlowDefinition {
    text: String,
    id: Uuid,
    label: String,
    kind: FlowKind,
    rate: Rate,
    essence: Essence,
}

impl FlowDefinition {
    /// Parses JSON text. A byte-order mark is honoured and dropped, as MXL would not read it.
    pub fn parse(bytes: impl AsRef<[u8]>) -> Result<Self, DefinitionError> {
        let (text, _, malformed) = encoding_rs::UTF_8.decode(bytes.as_ref());
        if text.len().max(bytes.as_ref().len()) > MAX_DEFINITION_SIZE {
            return Err(DefinitionError::TooLong);
        }
        if malformed {
            return Err(DefinitionError::Encoding);
        }
        let fields = Fields(serde_json::from_str(&text).map_err(DefinitionError::Json)?);
        let id = fields.get("id", "a UUID", Some)?;
        let label = fields.get("label", "text that is not empty", |label: String| {
            (!label.is_empty()).then_some(label)
        })?;
        let rule = "an object whose `urn:x-nmos:tag:grouphint/v1.0` lists items of the form group:role[:device|:node]";
        fields.get("tags", rule, |tags: Value| {
            let hints = Vec::<String>::deserialize(tags.get(GROUP_HINT)?).ok()?;
            (!hints.is_empty() && hints.iter().all(|hint| is_group_hint(hint))).then_some(())
        })?;
        let kind =
            fields.get("format", "urn:x-nmos:format:video, audio or data", |format: String| {
                FlowKind::deserialize(Value::from(format.strip_prefix("urn:x-nmos:format:")?)).ok()
            })?;
        let (rate, essence) = match kind {
            FlowKind::Video => fields.video()?,
            FlowKind::Audio => fields.audio()?,
            FlowKind::Data => fields.data()?,
        };
        Ok(Self { text: text.into_owned(), id, label, kind, rate, essence })
    }

    /// Reads and parses a file.
    pub fn read(path: impl AsRef<Path>) -> Result<Self, FlowError> {
        let (path, mut bytes) = (path.as_ref(), Vec::new());
        let file = std::fs::File::open(path).at(path)?;
        file.take(MAX_DEFINITION_SIZE as u64 + 1).read_to_end(&mut bytes).at(path)?;
        Ok(Self::parse(bytes)?)
    }

    /// The JSON text.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// The flow's ID.
    pub fn id(&self) -> Uuid {
        self.id
    }

    /// The flow's label, which may hold any characters.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// What the flow carries.
    pub fn kind(&self) -> FlowKind {
        self.kind
    }

    /// Grains or samples per second: for interlaced video, twice the `grain_rate`.
    pub fn rate(&self) -> Rate {
        self.rate
    }

    /// What the flow is made of.
    pub fn essence(&self) -> Essence {
        self.essence
    }
}

fn is_group_hint(hint: &str) -> bool {
    let parts: Vec<_> = hint.split(':').collect();
    matches!(parts[..], [group, role] | [group, role, "device" | "node"] if !group.is_empty() && !role.is_empty())
}

/// A whole number. MXL reads every number as a float, so `1920.0` is one too.
#[derive(Deserialize)]
#[serde(try_from = "f64")]
struct Whole(u32);

impl TryFrom<f64> for Whole {
    type Error = &'static str;

    fn try_from(number: f64) -> Result<Self, Self::Error> {
        if f64::from(number as u32) == number {
            Ok(Self(number as u32))
        } else {
            Err("not a whole number")
        }
    }
}

struct Fields(serde_json::Map<String, Value>);

impl Fields {
    fn get<'a, T: Deserialize<'a>, U>(
        &'a self,
        field: &'static str,
        rule: &'static str,
        check: impl FnOnce(T) -> Option<U>,
    ) -> Result<U, DefinitionError> {
        let value = self.0.get(field);
        T::deserialize(value.unwrap_or(&Value::Null)).ok().and_then(check).ok_or_else(|| {
            let found = value
                .map_or("missing".into(), |value| value.to_string().chars().take(100).collect());
            DefinitionError::Field { field, rule, found }
        })
    }

    fn rate(&self, field: &'static str) -> Result<Rate, DefinitionError> {
        #[derive(Deserialize)]
        struct Fraction {
            numerator: Whole,
            denominator: Option<Whole>,
        }
        self.get(
            field,
            "an object with a positive whole `numerator` and perhaps `denominator`",
            |rate: Fraction| {
                Rate::new(rate.numerator.0, rate.denominator.map_or(1, |denominator| denominator.0))
            },
        )
    }

    fn video(&self) -> Result<(Rate, Essence), DefinitionError> {
        let alpha =
            self.get("media_type", "video/v210 or video/v210a", |name: &str| match name {
                "video/v210" => Some(false),
                "video/v210a" => Some(true),
                _ => None,
            })?;
        let rule = "progressive, interlaced_tff or interlaced_bff";
        let fields = self.get("interlace_mode", rule, |mode: Option<&str>| match mode {
            None | Some("progressive") => Some(1),
            Some("interlaced_tff" | "interlaced_bff") => Some(2),
            _ => None,
        })?;
        let width = self.get("frame_width", "2 to 7680", |Whole(width)| {
            (2..=7680).contains(&width).then_some(width)
        })?;
        let lines =
            self.get("frame_height", "1 to 4320, and even if interlaced", |Whole(height)| {
                ((1..=4320).contains(&height) && height % fields == 0).then_some(height / fields)
            })?;
        let frames = self.rate("grain_rate")?;
        let rate = self.get(
            "grain_rate",
            "25/1 or 30000/1001 for interlaced video (frames, not fields, as in 1080i25)",
            |_: Value| {
                let allowed = fields == 1
                    || [Rate::new(25, 1), Rate::new(30_000, 1001)].contains(&Some(frames));
                allowed.then(|| Rate::new(frames.numerator() * fields, frames.denominator()))?
            },
        )?;
        let slice_sizes = [width.div_ceil(48) * 128, if alpha { width.div_ceil(3) * 4 } else { 0 }];
        Ok((rate, Essence::Grains(GrainShape { slice_sizes, slices: lines as u16 })))
    }

    fn audio(&self) -> Result<(Rate, Essence), DefinitionError> {
        let word = self.get("bit_depth", "32 or 64", |Whole(bits)| {
            matches!(bits, 32 | 64).then_some(bits / 8)
        })?;
        let channels = self.get("channel_count", "1 to 4096", |count: Option<Whole>| {
            Some(count.map_or(1, |count| count.0))
                .filter(|count| (1..=MAX_CHANNELS).contains(count))
        })?;
        Ok((self.rate("sample_rate")?, Essence::Samples(SampleShape { channels, word })))
    }

    fn data(&self) -> Result<(Rate, Essence), DefinitionError> {
        self.get("media_type", "video/smpte291", |name: &str| {
            (name == "video/smpte291").then_some(())
        })?;
        Ok((
            self.rate("grain_rate")?,
            Essence::Grains(GrainShape { slice_sizes: [1, 0], slices: 4096 }),
        ))
    }
}
