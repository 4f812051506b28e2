//! Flows from our initiator to our target, through the library.

use std::ops::Range;
use std::time::Duration;

use twinlane::mxl::{Event, Initiator, Provider, Target};
use twinlane::replicate::Tally;
use twinlane::ring::{Essence, FlowReader, FlowWriter};

use crate::common::*;
use crate::rig::*;

fn slices(reader: &FlowReader) -> u16 {
    let Essence::Grains(shape) = reader.info().essence else { panic!("audio has no slices") };
    shape.slices
}

/// Our two ends. Each runs only when it is called, so a test decides who is stalled.
struct Pair {
    writer: FlowWriter,
    initiator: Initiator,
    target: Target,
    reader: FlowReader,
    _domains: [Scratch; 2],
}

impl Pair {
    /// With the milliseconds of history at the source and at the target.
    fn new(provider: Provider, preset: &str, histories: [u64; 2]) -> Self {
        let domains = histories.map(domain);
        let writer = domains[0].preset(preset);
        let (target, reader) = target(&domains[1], writer.definition(), provider);
        let (source, info) = (domains[0].reader(writer.info().id).unwrap(), target.info().clone());
        let initiator = Initiator::new(source, info, &bindings(provider)[0]).unwrap();
        Self { writer, initiator, target, reader, _domains: domains }
    }

    /// Checks each commit that the target makes, and gives the last.
    fn drain(&mut self) -> Option<Event> {
        let mut last = None;
        while let Some(event) = self.target.read(Duration::ZERO).unwrap() {
            let (info, mut bytes) = (self.reader.info(), vec![0; self.reader.info().unit_size()]);
            // On verbs the slot can be reused at any time, which a reader is told.
            if let Event::Grain { index, .. } = event
                && let Ok(grain) = self.reader.grain(index)
                && grain.is_whole()
                && grain.copy_to(0, &mut bytes).is_ok()
            {
                assert!(bytes == content(info, index..index + 1), "grain {index} is torn");
            }
            // On verbs, word of the connection can come after its first write.
            last = Some(event).filter(|event| *event != Event::Connected).or(last);
        }
        last
    }

    /// Runs both ends until the target has made this commit, and the initiator knows.
    #[track_caller]
    fn run_to(&mut self, wanted: Event) {
        let mut last = None;
        eventually(|| {
            self.initiator.progress(Duration::ZERO).unwrap();
            last = self.drain().or(last);
            let last = match (last?, wanted) {
                (Event::Samples { end, .. }, Event::Samples { count, .. }) => {
                    Event::Samples { end, count }
                }
                (last, _) => last,
            };
            (last == wanted && !self.initiator.is_pending()).then_some(())
        });
        if let Event::Grain { index, valid_slices, .. } = wanted {
            assert_eq!(verify_grain(&self.reader, index), valid_slices);
        }
    }

    #[track_caller]
    fn run_to_grain(&mut self, index: u64) {
        self.run_to(Event::Grain { index, valid_slices: slices(&self.reader), invalid: false });
        assert_eq!(self.reader.head(), Some(index));
    }

    #[track_caller]
    fn send_grains(&mut self, indices: Range<u64>) {
        commit(&mut self.writer, indices.clone());
        self.run_to_grain(indices.end - 1);
    }
}

/// Equal rings, a longer one at the target, a shorter one, and the shortest.
const HISTORIES: [[u64; 2]; 4] = [[100, 100], [100, 180], [180, 100], [100, 40]];

fn whole_grains_arrive(provider: Provider) {
    for (preset, histories) in [VIDEO, ALPHA, "data", SMALL].into_iter().zip(HISTORIES) {
        let mut pair = Pair::new(provider, preset, histories);
        (FIRST..FIRST + 24).step_by(4).for_each(|index| pair.send_grains(index..index + 4));
        assert_eq!(pair.initiator.tally(), Tally { delivered: 24, invalid: 0, lost: 0 });
    }
}

fn slices_arrive_before_their_grain_is_whole(provider: Provider) {
    for preset in [ALPHA, "100x8p50-alpha"] {
        let mut pair = Pair::new(provider, preset, [100, 140]);
        let total = slices(&pair.reader);
        for index in FIRST..FIRST + 8 {
            for part in [0..1, 1..total / 2, total / 2..total] {
                commit_slices(&mut pair.writer, index, part.clone());
                pair.run_to(Event::Grain { index, valid_slices: part.end, invalid: false });
            }
        }
        assert_eq!(pair.initiator.tally(), Tally { delivered: 8, invalid: 0, lost: 0 });
    }
}

fn invalid_and_skipped_grains_arrive_invalid(provider: Provider) {
    for preset in [ALPHA, "data"] {
        let mut pair = Pair::new(provider, preset, [140, 180]);
        // Every slot gets a valid grain that must not show again.
        (FIRST - 9..FIRST).for_each(|index| pair.send_grains(index..index + 1));
        pair.writer.open_grain(FIRST).unwrap().commit_invalid();
        commit_slices(&mut pair.writer, FIRST + 1, 0..3);
        pair.run_to(Event::Grain { index: FIRST + 1, valid_slices: 3, invalid: false });
        for (gap_start, index) in [(FIRST, FIRST + 4), (FIRST + 992, FIRST + 1000)] {
            pair.send_grains(index..index + 1);
            assert!((gap_start..index).all(|index| pair.reader.grain(index).unwrap().is_invalid()));
        }
        let Tally { delivered, invalid, lost } = pair.initiator.tally();
        assert_eq!((delivered, invalid + lost), (11, 999));
        // A writer can also go back.
        pair.send_grains(FIRST + 500..FIRST + 501);
    }
}

fn audio_arrives_across_the_wrap(provider: Provider) {
    for histories in HISTORIES {
        let (mut pair, mut end) = (Pair::new(provider, "audio6", histories), FIRST);
        let info = *pair.writer.info();
        for count in [480, 1, 1900, 479].into_iter().cycle().take(28) {
            end += count;
            commit(&mut pair.writer, end - count..end);
            pair.run_to(Event::Samples { end, count: 0 });
            let batch = end - count..end;
            assert!(read_samples(&pair.reader, batch.clone()) == content(&info, batch));
        }
        assert!(end - FIRST > info.length.max(pair.reader.info().length).into());
        assert_eq!(pair.initiator.tally(), Tally { delivered: end - FIRST, invalid: 0, lost: 0 });
    }
}

/// The ends stall at each step of a transfer, for laps that end on each slot.
fn a_lapped_initiator_tears_nothing(provider: Provider, preset: &str) {
    let (mut pair, mut next) = (Pair::new(provider, preset, [100, 100]), FIRST + 1);
    pair.send_grains(FIRST..next);
    for (steps, lap) in (0..3).flat_map(|steps| (5..11).map(move |lap| (steps, lap))) {
        commit(&mut pair.writer, next..next + 2);
        pair.initiator.progress(Duration::ZERO).unwrap();
        for _ in 0..steps {
            pair.drain();
            pair.initiator.progress(Duration::ZERO).unwrap();
        }
        pair.send_grains(next + 2..next + 2 + lap);
        next += 2 + lap;
    }
    let Tally { delivered, invalid, lost } = pair.initiator.tally();
    assert!(lost > 0);
    assert_eq!((delivered + lost, invalid), (next - FIRST, 0));
}

/// If it went on from the oldest grain, a link that is too slow would never deliver another.
fn a_lapped_initiator_gets_clear_of_the_writer(provider: Provider) {
    let mut pair = Pair::new(provider, VIDEO, [200, 200]);
    pair.send_grains(FIRST - 1..FIRST);
    pair.send_grains(FIRST..FIRST + 30);
    let arrived = |index: &u64| pair.reader.grain(FIRST + index).unwrap().is_whole();
    assert!((20..30).filter(arrived).eq(24..30));
    assert_eq!(pair.initiator.tally(), Tally { delivered: 7, invalid: 0, lost: 24 });
}

macro_rules! on_tcp_and_shm {
    ($($name:ident: $scenario:expr,)*) => {$(
        #[test]
        #[ignore = "needs libfabric"]
        fn $name() {
            [Provider::Tcp, Provider::Shm].into_iter().for_each($scenario);
        }
    )*};
}

on_tcp_and_shm! {
    whole_grains: whole_grains_arrive,
    alpha_slices: slices_arrive_before_their_grain_is_whole,
    invalid_and_skipped_grains: invalid_and_skipped_grains_arrive_invalid,
    audio: audio_arrives_across_the_wrap,
    catching_up: a_lapped_initiator_gets_clear_of_the_writer,
    // The largest is more than a socket takes at once.
    lapped_initiator: |provider| for preset in ["data", VIDEO, "1080p50"] {
        a_lapped_initiator_tears_nothing(provider, preset);
    },
}

#[test]
#[ignore = "needs libfabric and Soft-RoCE"]
fn verbs_carries_every_kind_of_flow() {
    whole_grains_arrive(Provider::Verbs);
    slices_arrive_before_their_grain_is_whole(Provider::Verbs);
    invalid_and_skipped_grains_arrive_invalid(Provider::Verbs);
    audio_arrives_across_the_wrap(Provider::Verbs);
    a_lapped_initiator_tears_nothing(Provider::Verbs, VIDEO);
}
