//! Files that MXL itself made, in the directory that `TWINLANE_MXL_DATA` names.

mod common;

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use common::Scratch;
use tempfile::TempDir;
use twinlane::ring::*;

const FIRST_GRAIN: u64 = 90_000_000_000;
const SAMPLES: std::ops::Range<u64> = 86_400_000_005_000..86_400_000_014_600;
/// The number of each flow of grains, and its part in the payload.
const GRAIN_FLOWS: [(u128, u64); 3] = [(1, 0), (2, 1), (4, 3)];

fn data(name: &str) -> PathBuf {
    Path::new(
        &std::env::var_os("TWINLANE_MXL_DATA")
            .expect("TWINLANE_MXL_DATA must name MXL's sample files"),
    )
    .join(name)
}

fn unpack() -> (TempDir, Domain) {
    let directory = tempfile::tempdir().unwrap();
    assert!(
        Command::new("tar")
            .arg("-xpzf")
            .arg(data("domain.tar.gz"))
            .arg("-C")
            .arg(directory.path())
            .status()
            .unwrap()
            .success()
    );
    let domain = Domain::open(directory.path().join("domain")).unwrap();
    (directory, domain)
}

fn id(number: u128) -> Uuid {
    Uuid::from_u128(0x4000_8000_0000_0000_0000 | number)
}

fn payload(info: &FlowInfo, index: u64, flow: u64) -> Vec<u8> {
    (0..info.unit_size() as u64)
        .map(|offset| ((offset + 7 * (index % 1000) + 31 * flow) % 251) as u8)
        .collect()
}

fn samples(indices: std::ops::Range<u64>) -> Vec<u8> {
    let sample = |channel: u64, index: u64| {
        ((index % 16_384 + 16_384 * channel) as f32 / 32_768.0).to_ne_bytes()
    };
    (0..2)
        .flat_map(|channel| indices.clone().flat_map(move |index| sample(channel, index)))
        .collect()
}

/// Each file's mode and bytes, without the clock and inode fields of a header.
fn files(directory: &Path) -> BTreeMap<PathBuf, (u32, Vec<u8>)> {
    let mut found = BTreeMap::new();
    for entry in fs::read_dir(directory).unwrap().map(Result::unwrap) {
        let (name, metadata) = (PathBuf::from(entry.file_name()), entry.metadata().unwrap());
        let mut bytes =
            if metadata.is_dir() { Vec::new() } else { fs::read(entry.path()).unwrap() };
        if name == Path::new("data") {
            [208..224, 2048..2056].into_iter().for_each(|field| bytes[field].fill(0));
        }
        if metadata.is_dir() {
            found.extend(
                files(&entry.path()).into_iter().map(|(inner, file)| (name.join(inner), file)),
            );
        }
        found.insert(name, (metadata.permissions().mode(), bytes));
    }
    found
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn mxls_flows_read_as_mxl_reads_them() {
    let (_directory, domain) = unpack();
    assert_eq!(domain.flows().unwrap(), [1, 2, 3, 4].map(id));
    for (number, flow) in GRAIN_FLOWS {
        let reader = domain.reader(id(number)).unwrap();
        let grain = |offset| reader.grain(FIRST_GRAIN + offset);
        assert_eq!(
            [1, 6, 7].map(|offset| grain(offset).unwrap_err()),
            [AccessError::TooLate, AccessError::TooEarly, AccessError::TooEarly]
        );
        assert!(grain(4).unwrap().is_invalid());
        for grain in
            [grain(2), grain(3), grain(5), reader.wait_grain(FIRST_GRAIN + 6, 4, Duration::ZERO)]
                .map(Result::unwrap)
        {
            let mut bytes = vec![0; reader.info().unit_size()];
            grain.copy_to(0, &mut bytes).unwrap();
            assert_eq!(bytes, payload(reader.info(), grain.index(), flow));
        }
    }
    let audio = domain.reader(id(3)).unwrap();
    assert_eq!(
        common::read_samples(&audio, SAMPLES.end - 5120..SAMPLES.end),
        samples(SAMPLES.end - 5120..SAMPLES.end)
    );
    assert_eq!(audio.samples(SAMPLES.end, 5121).unwrap_err(), AccessError::TooLate);
    assert_eq!(audio.samples(SAMPLES.end + 1, 1).unwrap_err(), AccessError::TooEarly);
    assert_eq!(domain.collect_garbage().unwrap().len(), 4);
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn the_same_writes_give_the_same_files() {
    rustix::process::umask(0o022.into());
    let ((_directory, theirs), ours) =
        (unpack(), Scratch::with_history(Duration::from_millis(100)));
    let mut writers = [1, 2, 3, 4]
        .map(|number| ours.writer(theirs.reader(id(number)).unwrap().definition()).unwrap());
    for (number, flow) in GRAIN_FLOWS {
        let writer = &mut writers[number as usize - 1];
        let info = *writer.info();
        for index in FIRST_GRAIN..FIRST_GRAIN + 7 {
            let mut grain = writer.open_grain(index).unwrap();
            grain.write(0, &payload(&info, index, flow)).unwrap();
            match index - FIRST_GRAIN {
                4 => grain.commit_invalid(),
                6 => grain.commit_slices(info.commit_hint as u16 / 2),
                _ => grain.commit(),
            }
        }
    }
    SAMPLES.step_by(480).for_each(|start| {
        writers[2].write_samples(start + 480, &samples(start..start + 480)).unwrap()
    });

    let (mut theirs, mut ours) = (files(theirs.path()), files(ours.path()));
    [&mut theirs, &mut ours]
        .into_iter()
        .for_each(|files| drop(files.remove(Path::new("options.json"))));
    assert_eq!(ours.keys().collect::<Vec<_>>(), theirs.keys().collect::<Vec<_>>());
    for (name, (mode, bytes)) in theirs {
        let difference = bytes.iter().zip(&ours[&name].1).position(|(theirs, ours)| theirs != ours);
        assert_eq!(
            (ours[&name].0, ours[&name].1.len(), difference),
            (mode, bytes.len(), None),
            "{}",
            name.display()
        );
    }
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn indices_and_times_round_as_in_mxl() {
    #[derive(serde::Deserialize)]
    struct Cases {
        numerator: u32,
        denominator: u32,
        index_to_ns: Vec<[String; 2]>,
        ns_to_index: Vec<[String; 2]>,
    }
    let rates: Vec<Cases> =
        serde_json::from_slice(&fs::read(data("index-timestamp.json")).unwrap()).unwrap();
    assert!(!rates.is_empty());
    for cases in rates {
        let rate = Rate::new(cases.numerator, cases.denominator).unwrap();
        for [index, time] in cases.index_to_ns {
            assert_eq!(
                rate.time_of(index.parse().unwrap()).to_string(),
                time,
                "index {index} at {rate}"
            );
        }
        for [time, index] in cases.ns_to_index {
            assert_eq!(
                rate.index_at(time.parse().unwrap()).to_string(),
                index,
                "time {time} at {rate}"
            );
        }
    }
}
