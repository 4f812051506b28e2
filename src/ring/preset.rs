//! Definitions of common formats, by name.

use serde_json::{Value, json};
use uuid::Uuid;

use super::definition::GROUP_HINT;
use super::{DefinitionError, FlowDefinition};

impl FlowDefinition {
    /// The definition of a common format, with a new random ID.
    ///
    /// | Name | Format |
    /// |---|---|
    /// | `720p50`, `1080p59.94`, `2160p25`, `1080i25`, ... | v210: 720, 1080, 2160 or 4320 lines, then frames per second |
    /// | `96x8p50`, ... | v210 of any width and height |
    /// | any of those with `-alpha` | v210a |
    /// | `audio2`, `audio16`, ... | that many channels of 32-bit floats at 48 kHz |
    /// | `data`, `data29.97`, ... | SMPTE 291 ancillary data, 50 grains per second unless given |
    pub fn preset(name: &str) -> Result<Self, DefinitionError> {
        Self::preset_with_id(name, Uuid::new_v4())
    }

    /// As [`preset`](Self::preset), with the given ID.
    pub fn preset_with_id(name: &str, id: Uuid) -> Result<Self, DefinitionError> {
        let (kind, mut fields) =
            format(&name.to_lowercase()).ok_or_else(|| DefinitionError::Preset(name.into()))?;
        fields["id"] = json!(id);
        fields["label"] = json!(name);
        fields["description"] = json!(name);
        fields["format"] = json!(format!("urn:x-nmos:format:{kind}"));
        fields["tags"] = json!({ GROUP_HINT: [format!("twinlane {id}:{kind}")] });
        Self::parse(format!("{fields:#}\n"))
    }
}

fn format(name: &str) -> Option<(&'static str, Value)> {
    if let Some(channels) = name.strip_prefix("audio") {
        let fields = json!({
            "media_type": "audio/float32",
            "sample_rate": { "numerator": 48_000, "denominator": 1 },
            "bit_depth": 32,
            "channel_count": channels.parse::<u32>().ok()?,
        });
        return Some(("audio", fields));
    }
    if let Some(grains) = name.strip_prefix("data") {
        let grains = if grains.is_empty() { "50" } else { grains };
        return Some((
            "data",
            json!({ "media_type": "video/smpte291", "grain_rate": rate(grains)? }),
        ));
    }
    let (name, media_type) =
        name.strip_suffix("-alpha").map_or((name, "video/v210"), |name| (name, "video/v210a"));
    let (size, frames) = name.split_once(['p', 'i'])?;
    let (width, height) = match size {
        "720" => ("1280", size),
        "1080" => ("1920", size),
        "2160" => ("3840", size),
        "4320" => ("7680", size),
        _ => size.split_once('x')?,
    };
    let fields = json!({
        "media_type": media_type,
        "grain_rate": rate(frames)?,
        "frame_width": width.parse::<u32>().ok()?,
        "frame_height": height.parse::<u32>().ok()?,
        "interlace_mode": if name.contains('i') { "interlaced_tff" } else { "progressive" },
        "colorspace": "BT709",
    });
    Some(("video", fields))
}

fn rate(text: &str) -> Option<Value> {
    let (numerator, denominator) = match text {
        "23.98" | "23.976" => (24_000, 1001),
        "29.97" => (30_000, 1001),
        "59.94" => (60_000, 1001),
        _ => (text.parse::<u32>().ok()?, 1),
    };
    Some(json!({ "numerator": numerator, "denominator": denominator }))
}
