//! What the tests share: domains, and content that tells where it belongs.
#![allow(dead_code)]

pub mod command;
pub mod hosts;
pub mod wire;

use std::ops::{Deref, Range};
use std::time::{Duration, Instant};

use tempfile::TempDir;
use twinlane::ring::{Domain, Essence, FlowDefinition, FlowInfo, FlowReader, FlowWriter};

/// Large enough to travel as views, and small enough for quick tests.
pub const VIDEO: &str = "192x120p50";
pub const ALPHA: &str = "200x90p50-alpha";
pub const ALL_KINDS: [&str; 4] = [VIDEO, ALPHA, "audio6", "data"];

/// A domain that is deleted with this.
pub struct Scratch {
    domain: Domain,
    _directory: TempDir,
}

impl Scratch {
    pub fn new() -> Self {
        Self::with_history(Domain::DEFAULT_HISTORY)
    }

    /// For tests in real time, which must not depend on how busy the machine is.
    pub fn roomy() -> Self {
        Self::with_history(Duration::from_secs(3))
    }

    pub fn with_history(history: Duration) -> Self {
        let directory = TempDir::with_prefix_in("twinlane-test-", "/dev/shm").unwrap();
        let options =
            format!(r#"{{"urn:x-mxl:option:history_duration/v1.0": {}}}"#, history.as_nanos());
        std::fs::write(directory.path().join("options.json"), options).unwrap();
        Self { domain: Domain::open(directory.path()).unwrap(), _directory: directory }
    }

    pub fn preset(&self, name: &str) -> FlowWriter {
        self.writer(&FlowDefinition::preset(name).unwrap()).unwrap()
    }

    pub fn file(&self, flow: twinlane::ring::Uuid, name: &str) -> std::path::PathBuf {
        self.path().join(format!("{flow}.mxl-flow/{name}"))
    }

    pub fn text(&self) -> &str {
        self.path().to_str().unwrap()
    }
}

impl Deref for Scratch {
    type Target = Domain;

    fn deref(&self) -> &Domain {
        &self.domain
    }
}

fn word(index: u64, place: usize) -> [u8; 4] {
    (((index ^ (place as u64) << 40).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as u32 | 1)
        .to_le_bytes()
}

/// A whole grain, or planar samples. No word of it is zero.
pub fn content(info: &FlowInfo, indices: Range<u64>) -> Vec<u8> {
    let count = (indices.end - indices.start) as usize;
    let mut words = vec![[0; 4]; info.unit_size() / 4 * count];
    for (place, row) in words.chunks_mut(count).enumerate() {
        for (offset, bytes) in row.iter_mut().enumerate() {
            *bytes = word(indices.start + offset as u64, place);
        }
    }
    words.into_flattened()
}

/// Commits a whole grain, or a batch of samples.
pub fn commit(writer: &mut FlowWriter, indices: Range<u64>) {
    match writer.info().essence {
        Essence::Samples(_) => {
            writer.write_samples(indices.end, &content(writer.info(), indices)).unwrap()
        }
        Essence::Grains(shape) => {
            indices.for_each(|index| commit_slices(writer, index, 0..shape.slices))
        }
    }
}

pub fn commit_slices(writer: &mut FlowWriter, index: u64, slices: Range<u16>) {
    let Essence::Grains(shape) = writer.info().essence else { panic!("audio has no slices") };
    let bytes = content(writer.info(), index..index + 1);
    let mut grain = writer.open_grain(index).unwrap();
    shape
        .planes(slices.clone())
        .into_iter()
        .for_each(|plane| grain.write(plane.start, &bytes[plane]).unwrap());
    grain.commit_slices(slices.end);
}

/// Panics unless the valid slices of a grain are its content, and says how many there are.
pub fn verify_grain(reader: &FlowReader, index: u64) -> u16 {
    let Essence::Grains(shape) = reader.info().essence else { panic!("audio has no slices") };
    let grain = reader.wait_grain(index, 0, Duration::ZERO).unwrap();
    if grain.valid_slices() == 0 {
        return 0;
    }
    let (expected, mut actual) = (content(reader.info(), index..index + 1), vec![0; shape.size()]);
    grain.copy_to(0, &mut actual).unwrap();
    for plane in shape.planes(0..grain.valid_slices()) {
        assert!(actual[plane.clone()] == expected[plane], "grain {index} is torn");
    }
    grain.valid_slices()
}

pub fn read_samples(reader: &FlowReader, indices: Range<u64>) -> Vec<u8> {
    let samples = reader.samples(indices.end, indices.count()).unwrap();
    let mut planar = vec![0; samples.size()];
    samples.copy_to(&mut planar).unwrap();
    planar
}

/// Calls `attempt` until it gives something. The limit is only there to end a test that fails.
#[track_caller]
pub fn eventually<T>(mut attempt: impl FnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(value) = attempt() {
            return value;
        }
        assert!(started.elapsed() < Duration::from_secs(30), "it never happened");
        std::thread::sleep(Duration::from_micros(500));
    }
}
