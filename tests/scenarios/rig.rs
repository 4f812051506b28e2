//! An initiator and its targets on simulated cables, in virtual time, with real rings.
//!
//! Whatever a test does, the rig checks that each grain and sample arrives once and in order, and
//! that all that a target's ring shows as valid is what the source wrote.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use twinlane::media::Limits;
use twinlane::media::channel::{Channel, Role};
use twinlane::media::fault::{Control, Faulty};
use twinlane::media::sim::{Cable, Config};
use twinlane::replicate::{
    Arrival, BoxedMedia, Clock, FlowState, Initiator, LegStatus, Mode, Options, Tally, Target,
};
use twinlane::ring::{Essence, FlowInfo, FlowReader, FlowWriter, Uuid};

use crate::common::*;
use crate::hub::Hub;

const STEP: Duration = Duration::from_micros(250);
/// The TAI time at which every simulation starts.
const EPOCH: u64 = 1_800_000_000_000_000_000;

pub fn ms(milliseconds: u64) -> Duration {
    Duration::from_millis(milliseconds)
}

pub struct Rig {
    pub here: Scratch,
    pub sources: Vec<Source>,
    /// None while it is dead.
    pub initiator: Option<Initiator>,
    pub stations: Vec<Station>,
    /// The groups that all stations are members of, if they have no legs.
    pub hubs: Vec<Hub>,
    mode: Mode,
    clock: Clock,
    elapsed: Duration,
}

/// A writer that keeps time.
pub struct Source {
    pub writer: FlowWriter,
    pub first: u64,
    pub next: u64,
    /// Slices or samples in a commit.
    pub batch: u64,
    pub paused: bool,
    slice: u16,
}

pub struct Station {
    pub domain: Scratch,
    /// None while it is dead.
    pub target: Option<Target>,
    /// Whether it gets no processor time.
    pub stopped: bool,
    pub legs: Vec<Leg>,
    pub seen: BTreeMap<Uuid, Seen>,
}

pub struct Leg {
    pub cable: Cable,
    /// Faults towards the target, and back.
    pub out: Control,
    pub back: Control,
    /// Whether a channel runs on the cable.
    pub datagrams: bool,
}

impl Leg {
    pub fn stream(config: Config) -> Self {
        Self {
            cable: Cable::new(config),
            out: Control::default(),
            back: Control::default(),
            datagrams: false,
        }
    }

    /// Ethernet with an MTU of 1500.
    pub fn wire(latency: Duration) -> Config {
        Config {
            limits: Limits::of(1472, 1, None),
            latency,
            in_flight: 4 << 20,
            ..Config::default()
        }
    }

    pub fn datagrams(latency: Duration) -> Self {
        Self::datagrams_on(Self::wire(latency))
    }

    pub fn datagrams_on(config: Config) -> Self {
        Self { datagrams: true, ..Self::stream(config) }
    }

    /// Loses this share at random, in both directions.
    pub fn lose(&self, loss: f64) {
        (self.out.faults().loss, self.back.faults().loss) = (loss, loss);
    }

    fn plug(&self, role: Role, number: usize) -> BoxedMedia {
        let (faults, seed) =
            if role == Role::Dialer { (&self.out, number) } else { (&self.back, number + 8) };
        let end: BoxedMedia = Box::new(Faulty::new(self.cable.end(), faults.clone(), seed as u64));
        if self.datagrams { Box::new(Channel::new(end, role).unwrap()) } else { end }
    }
}

/// What has arrived of a flow.
pub struct Seen {
    pub reader: FlowReader,
    pub next: Option<u64>,
    pub tally: Tally,
    pub gaps: Vec<Range<u64>>,
    /// The valid slices of each publication.
    pub slices: Vec<u16>,
}

impl Rig {
    /// One target on two legs.
    pub fn new(presets: &[&str]) -> Self {
        Self::build(presets, vec![(Scratch::new(), vec![Config::default(); 2])])
    }

    pub fn build(presets: &[&str], stations: Vec<(Scratch, Vec<Config>)>) -> Self {
        let stations = stations
            .into_iter()
            .map(|(domain, cables)| (domain, cables.into_iter().map(Leg::stream).collect()));
        Self::assemble(presets, Mode::Duplicate, stations.collect(), 0)
    }

    /// One target.
    pub fn over(presets: &[&str], mode: Mode, legs: Vec<Leg>) -> Self {
        Self::assemble(presets, mode, vec![(Scratch::new(), legs)], 0)
    }

    pub fn group(presets: &[&str], members: usize, hubs: usize) -> Self {
        Self::assemble(
            presets,
            Mode::Duplicate,
            (0..members).map(|_| (Scratch::new(), Vec::new())).collect(),
            hubs,
        )
    }

    fn assemble(
        presets: &[&str],
        mode: Mode,
        stations: Vec<(Scratch, Vec<Leg>)>,
        hubs: usize,
    ) -> Self {
        let station = |(domain, legs)| Station {
            domain,
            target: None,
            stopped: false,
            legs,
            seen: BTreeMap::new(),
        };
        let (here, stations) = (Scratch::new(), stations.into_iter().map(station).collect());
        let mut rig = Self {
            here,
            sources: Vec::new(),
            initiator: None,
            stations,
            hubs: (0..hubs).map(|_| Hub::default()).collect(),
            mode,
            clock: Clock::manual(),
            elapsed: ms(0),
        };
        rig.sources = presets.iter().map(|preset| rig.source(rig.here.preset(preset))).collect();
        (0..rig.stations.len()).for_each(|station| rig.start_target(station));
        rig.start_initiator();
        rig
    }

    pub fn source(&self, writer: FlowWriter) -> Source {
        let (first, batch) = (self.present(writer.info()) + 1, writer.info().commit_hint.into());
        Source { writer, first, next: first, batch, paused: false, slice: 0 }
    }

    pub fn options(&self) -> Options {
        Options { clock: self.clock.clone(), mode: self.mode, ..Options::default() }
    }

    pub fn start_target(&mut self, station: usize) {
        let (options, groups) = (self.options(), self.join(station + 1, Role::Member));
        let station = &mut self.stations[station];
        station.target = None;
        let mut target = Target::new(station.domain.clone(), options).unwrap();
        for (number, leg) in station.legs.iter().enumerate() {
            target.accept_over(number.to_string(), leg.plug(Role::Acceptor, number)).unwrap();
        }
        groups.into_iter().for_each(|(name, media)| target.accept_over(name, media).unwrap());
        station.target = Some(target);
    }

    fn join(&self, port: usize, role: Role) -> Vec<(String, BoxedMedia)> {
        let channel = |number: usize| {
            Channel::new(self.hubs[number].port(port, (port * 8 + number) as u64), role).unwrap()
        };
        (0..self.hubs.len())
            .map(|number| (number.to_string(), Box::new(channel(number)) as _))
            .collect()
    }

    pub fn start_initiator(&mut self) {
        self.initiator = None;
        let mut initiator = Initiator::new(self.options()).unwrap();
        if !self.hubs.is_empty() {
            initiator.add_target_over(self.join(0, Role::Source)).unwrap();
        }
        for station in self.stations.iter().filter(|station| !station.legs.is_empty()) {
            let legs = station
                .legs
                .iter()
                .enumerate()
                .map(|(number, leg)| (number.to_string(), leg.plug(Role::Dialer, number)));
            initiator.add_target_over(legs.collect()).unwrap();
        }
        for source in &self.sources {
            initiator.add_flow(self.here.reader(source.writer.info().id).unwrap());
        }
        self.initiator = Some(initiator);
    }

    pub fn present(&self, info: &FlowInfo) -> u64 {
        info.rate.index_at(EPOCH + self.elapsed.as_nanos() as u64)
    }

    pub fn run(&mut self, time: Duration) {
        (0..time.div_duration_f64(STEP).round() as u64).for_each(|_| self.step());
    }

    /// Runs until `done`, which must come about within `limit`.
    #[track_caller]
    pub fn within(&mut self, limit: Duration, done: impl Fn(&Self) -> bool) {
        let started = self.elapsed;
        while !done(self) {
            assert!(
                self.elapsed - started < limit,
                "not within {limit:?}: {:?}",
                self.initiator.as_ref().map(Initiator::status)
            );
            self.run(ms(5));
        }
    }

    pub fn step(&mut self) {
        self.clock.advance(STEP);
        self.elapsed += STEP;
        for source in &mut self.sources {
            source.write_until(EPOCH + self.elapsed.as_nanos() as u64);
        }
        if let Some(initiator) = &mut self.initiator {
            self.sources
                .iter()
                .for_each(|source| initiator.transfer_committed(source.writer.info().id).unwrap());
            initiator.progress(Duration::ZERO).unwrap();
        }
        for station in self.stations.iter_mut().filter(|station| !station.stopped) {
            while let Some(arrival) =
                station.target.as_mut().and_then(|target| target.read(Duration::ZERO).unwrap())
            {
                station.note(arrival);
            }
            if self.elapsed.as_micros().is_multiple_of(50_000) {
                station.seen.values().for_each(Seen::verify_ring);
            }
        }
    }

    /// Stops the sources, and lets all that they wrote arrive.
    pub fn settle(&mut self) {
        self.sources.iter_mut().for_each(|source| source.paused = true);
        self.run(ms(1000));
    }

    /// Settles, and checks that a target has all that was written, and says so at both ends.
    #[track_caller]
    pub fn assert_nothing_lost(&mut self, station: usize) {
        self.settle();
        let (sent, received) = (
            self.initiator.as_ref().unwrap().status(),
            self.stations[station].target.as_ref().unwrap().status(),
        );
        for source in &self.sources {
            let (id, whole) = (
                source.writer.info().id,
                Tally { delivered: source.next - source.first, invalid: 0, lost: 0 },
            );
            assert!(whole.delivered > 0);
            assert_eq!(
                self.stations[station].seen[&id].tally,
                whole,
                "{}",
                source.writer.definition().label()
            );
            assert_eq!(received.flows.iter().find(|flow| flow.id == id).unwrap().tally, whole);
            assert_eq!(
                sent.flows.iter().filter(|flow| flow.id == id).nth(station).unwrap().tally,
                whole
            );
        }
    }

    /// The first target's legs, as the initiator sees them.
    pub fn legs(&self) -> Vec<LegStatus> {
        self.initiator.as_ref().unwrap().status().peers.remove(0).legs
    }

    /// And as that target does.
    pub fn far_legs(&self) -> Vec<LegStatus> {
        self.stations[0].target.as_ref().unwrap().status().peers.remove(0).legs
    }

    /// Whether both ends see every flow of the first target in `state`.
    pub fn all(&self, state: FlowState) -> bool {
        let ends = [
            self.initiator.as_ref().map(Initiator::status),
            self.stations[0].target.as_ref().map(Target::status),
        ];
        ends.iter().flatten().all(|end| {
            end.flows.len() == self.sources.len()
                && end.flows.iter().all(|flow| flow.state == state)
        })
    }

    /// A leg of the first target.
    pub fn leg(&self, number: usize) -> &Leg {
        &self.stations[0].legs[number]
    }

    /// What the first target has seen of a source.
    pub fn seen(&self, source: usize) -> &Seen {
        &self.stations[0].seen[&self.sources[source].writer.info().id]
    }
}

impl Source {
    fn write_until(&mut self, now: u64) {
        let info = *self.writer.info();
        loop {
            match info.essence {
                Essence::Samples(_)
                    if !self.paused && info.rate.time_of(self.next + self.batch) <= now =>
                {
                    commit(&mut self.writer, self.next..self.next + self.batch);
                    self.next += self.batch;
                }
                Essence::Grains(shape) if !self.paused || self.slice > 0 => {
                    let offset = info.rate.time_of(self.slice.into()) / u64::from(shape.slices);
                    if info.rate.time_of(self.next) + offset > now {
                        return;
                    }
                    let end = (self.slice + self.batch as u16).min(shape.slices);
                    commit_slices(&mut self.writer, self.next, self.slice..end);
                    (self.next, self.slice) =
                        if end == shape.slices { (self.next + 1, 0) } else { (self.next, end) };
                }
                _ => return,
            }
        }
    }
}

impl Station {
    fn note(&mut self, arrival: Arrival) {
        let (Arrival::Grain { flow, .. }
        | Arrival::Samples { flow, .. }
        | Arrival::Missing { flow, .. }) = arrival
        else {
            panic!("{arrival:?}")
        };
        if self.seen.get(&flow).is_none_or(|seen| seen.reader.is_gone()) {
            let reader = self.domain.reader(flow).unwrap();
            self.seen.insert(
                flow,
                Seen {
                    reader,
                    next: None,
                    tally: Tally::default(),
                    gaps: Vec::new(),
                    slices: Vec::new(),
                },
            );
        }
        self.seen.get_mut(&flow).unwrap().note(arrival);
    }
}

impl Seen {
    fn note(&mut self, arrival: Arrival) {
        let (info, oldest) = (*self.reader.info(), self.reader.oldest().unwrap());
        let indices = match arrival {
            Arrival::Grain { index, valid_slices, .. } => {
                self.slices.push(valid_slices);
                let whole =
                    matches!(info.essence, Essence::Grains(shape) if shape.slices == valid_slices);
                // A burst can already have taken the slot for a later grain.
                if self.reader.wait_grain(index, 0, Duration::ZERO).is_ok() {
                    assert!(verify_grain(&self.reader, index) >= valid_slices);
                }
                self.tally.delivered += u64::from(whole);
                index..index + u64::from(whole)
            }
            Arrival::Samples { end, count, .. } => {
                let readable = (end - count as u64).max(oldest.min(end))..end;
                assert!(
                    readable.is_empty()
                        || read_samples(&self.reader, readable.clone()) == content(&info, readable)
                );
                self.tally.delivered += count as u64;
                end - count as u64..end
            }
            Arrival::Missing { indices, lost, .. } => {
                let mut readable = indices.start.max(oldest)..indices.end;
                match info.essence {
                    Essence::Grains(_) => {
                        assert!(readable.all(|index| {
                            self.reader.grain(index).ok().is_none_or(|g| g.is_invalid())
                        }))
                    }
                    Essence::Samples(_) => assert!(
                        readable.is_empty()
                            || read_samples(&self.reader, readable).iter().all(|b| *b == 0)
                    ),
                }
                *if lost { &mut self.tally.lost } else { &mut self.tally.invalid } +=
                    indices.end - indices.start;
                match self.gaps.last_mut() {
                    Some(gap) if gap.end == indices.start => gap.end = indices.end,
                    _ => self.gaps.push(indices.clone()),
                }
                indices
            }
            other => panic!("{other:?}"),
        };
        assert_eq!(
            self.next.replace(indices.end).unwrap_or(indices.start),
            indices.start,
            "out of order, or twice"
        );
    }

    /// Finds what a late copy has spoilt after it was published.
    fn verify_ring(&self) {
        let (Essence::Grains(_), Some(head)) = (self.reader.info().essence, self.reader.head())
        else {
            return;
        };
        let readable = (self.reader.oldest().unwrap()..=head)
            .filter(|index| self.reader.grain(*index).is_ok());
        readable.for_each(|index| _ = verify_grain(&self.reader, index));
    }
}
