//! MXL Fabrics compatibility: against what MXL itself produced, in the directory that
//! `TWINLANE_MXL_DATA` names, and between our own two ends.

mod common;

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use common::command::{Process, twinlane};
use common::*;
use twinlane::mxl::{Binding, Error, Event, Initiator, Provider, Region, Target, TargetInfo};
use twinlane::replicate::Tally;
use twinlane::ring::{Essence, FlowDefinition, FlowReader, FlowWriter};
use twinlane_media::fabric::socket_address;

/// The flows of MXL's samples, by their name there.
const SAMPLE_FLOWS: [(&str, &str); 2] = [("v210", SMALL), ("audio", "audio2")];
const SMALL: &str = "96x8p50";
const FIRST: u64 = 90_000_000_000;
/// Where the payload starts in a grain's file.
const PAYLOAD: usize = 8192;
/// Only there to end a test that fails.
const LIMIT: Option<Duration> = Some(Duration::from_secs(30));

fn data(name: &str) -> PathBuf {
    let directory = std::env::var_os("TWINLANE_MXL_DATA");
    Path::new(&directory.expect("TWINLANE_MXL_DATA must name MXL's sample files")).join(name)
}

fn sample_info(provider: Provider, flow: &str) -> String {
    fs::read_to_string(data(&format!("targetinfo-{provider}-{flow}.json"))).unwrap()
}

fn wire_text(name: &str) -> String {
    let file = fs::read(data("tcp-wire-samples.json")).unwrap();
    serde_json::from_slice::<serde_json::Value>(&file).unwrap()[name].as_str().unwrap().into()
}

fn wire(name: &str) -> Vec<u8> {
    hex::decode(wire_text(name)).unwrap()
}

fn domain(milliseconds: u64) -> Scratch {
    Scratch::with_history(Duration::from_millis(milliseconds))
}

/// The local ends of an initiator and of its target.
fn bindings(provider: Provider) -> [Binding; 2] {
    let nodes = match provider {
        Provider::Verbs => [Some("192.0.2.1"), Some("192.0.2.2")],
        Provider::Tcp => [None, Some("127.0.0.1")],
        _ => [None, None],
    };
    nodes.map(|node| Binding {
        provider: Some(provider),
        node: node.map(Into::into),
        service: None,
        trusted_network: provider == Provider::Verbs,
    })
}

fn target(domain: &Scratch, flow: &FlowDefinition, provider: Provider) -> (Target, FlowReader) {
    let target = Target::new(domain.writer(flow).unwrap(), &bindings(provider)[1]).unwrap();
    (target, domain.reader(flow.id()).unwrap())
}

fn slices(reader: &FlowReader) -> u16 {
    let Essence::Grains(shape) = reader.info().essence else { panic!("audio has no slices") };
    shape.slices
}

/// A `sockaddr_in`.
fn fabric_address(ip: Ipv4Addr, port: u16) -> Vec<u8> {
    [&2u16.to_ne_bytes()[..], &port.to_be_bytes(), &ip.octets(), &[0; 8]].concat()
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn mxls_target_infos_print_back_and_parse_however_they_were_saved() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for provider in [Provider::Tcp, Provider::Shm] {
        for json in SAMPLE_FLOWS.map(|(flow, _)| sample_info(provider, flow)) {
            let (info, base64) =
                (json.parse::<TargetInfo>().unwrap(), BASE64_STANDARD.encode(&json));
            assert_eq!((&info.to_string(), &info.to_base64()), (&json, &base64));
            let lines = base64.as_bytes().chunks(76).map(|line| str::from_utf8(line).unwrap());
            let wrapped = lines.collect::<Vec<_>>().join("\r\n");
            let indented = json.replace(',', ",\r\n  ");
            let extended = json.replacen('{', r#"{"later":[1],"#, 1);
            for text in [json, base64, wrapped, indented, extended] {
                assert_eq!(text.parse::<TargetInfo>().unwrap(), info);
                let marked = format!("\u{feff}{text}\r\n");
                let utf16 = [u16::to_le_bytes, u16::to_be_bytes]
                    .map(|order| marked.encode_utf16().flat_map(order).collect());
                for bytes in [text.into_bytes(), marked.into_bytes()].into_iter().chain(utf16) {
                    fs::write(&file, bytes).unwrap();
                    assert_eq!(TargetInfo::read(&file).unwrap(), info);
                }
            }
        }
    }
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn bad_target_infos_name_the_cause() {
    let json = sample_info(Provider::Tcp, "v210");
    for (text, cause) in [
        (" \n".into(), "is empty"),
        (json[..100].into(), "EOF"),
        (BASE64_STANDARD.encode(&json[..100]), "EOF"),
        ("info.json".into(), "neither JSON nor base64"),
        (json.replace("regions", "areas"), "missing field `regions`"),
        (json.replace("tcp", "udp"), "efa, verbs, tcp or shm"),
        (json.replace("\"10240\"", "10240"), "expected a string"),
        (json.replace("10240", "10k"), "\"10k\""),
        (json.replace("AgCj", "?"), "fabricAddress"),
        ("A".repeat(17 << 20), "longer than"),
    ] {
        let error = text.parse::<TargetInfo>().unwrap_err().to_string();
        assert!(error.contains(cause), "{error}: no {cause}");
    }
}

#[test]
#[ignore = "needs libfabric and TWINLANE_MXL_DATA"]
fn our_target_infos_have_the_shape_of_mxls() {
    let shape = |info: &TargetInfo| {
        let regions = info.regions.iter().map(|region| (region.len, region.addr == 0));
        let address = socket_address(&info.fabric_address).map(|address| address.ip());
        let kind = (info.provider, info.address_format, address);
        (kind, info.bounce_buffer_info, regions.collect::<Vec<_>>())
    };
    let domain = domain(100);
    for (flow, preset) in SAMPLE_FLOWS {
        for (provider, node) in [(Provider::Tcp, "127.0.0.1"), (Provider::Shm, "mxl-local")] {
            let service = (provider == Provider::Shm).then(|| std::process::id().to_string());
            let (node, name) = (Some(node.into()), service.clone());
            let binding = Binding { provider: Some(provider), node, service, ..Binding::default() };
            let target = Target::new(domain.preset(preset), &binding).unwrap();
            let theirs = sample_info(provider, flow).parse().unwrap();
            assert_eq!(shape(target.info()), shape(&theirs));
            if let Some(name) = name {
                let address = format!("fi_ns://mxl-local:{name}\0");
                assert_eq!(target.info().fabric_address, address.as_bytes());
            }
        }
    }
}

#[test]
#[ignore = "needs TWINLANE_MXL_DATA"]
fn a_target_for_another_flow_or_provider_is_refused() {
    let domain = domain(100);
    for (preset, flow, provider, cause) in [
        (VIDEO, "v210", None, "grains are of 2048 bytes"),
        (SMALL, "audio", None, "it is for audio"),
        ("audio2", "v210", None, "it is for grains"),
        ("audio7", "audio", None, "not for 7 channels"),
        (SMALL, "v210", Some(Provider::Shm), "its provider is tcp"),
    ] {
        let (writer, info) = (domain.preset(preset), sample_info(Provider::Tcp, flow));
        let (reader, binding) =
            (domain.reader(writer.info().id).unwrap(), Binding { provider, ..Binding::default() });
        let error = Initiator::new(reader, info.parse().unwrap(), &binding).err().unwrap();
        assert!(error.to_string().contains(cause), "{error}: no {cause}");
    }
}

fn receive(stream: &mut TcpStream, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    stream.set_read_timeout(LIMIT).and_then(|()| stream.read_exact(&mut bytes)).unwrap();
    bytes
}

#[track_caller]
fn expect(stream: &mut TcpStream, sample: &str) {
    assert_eq!(hex::encode(receive(stream, wire(sample).len())), wire_text(sample));
}

/// The file of a whole grain, as an initiator writes it.
fn grain_file(preset: &str, index: u64) -> Vec<u8> {
    let domain = domain(140);
    let mut writer = domain.preset(preset);
    commit(&mut writer, index..index + 1);
    fs::read(domain.file(writer.info().id, &format!("grains/data.{}", index % 7))).unwrap()
}

#[test]
#[ignore = "needs libfabric and TWINLANE_MXL_DATA"]
fn our_initiator_sends_mxls_bytes() {
    let (domain, index) = (domain(100), wire_text("whole_grain_index").parse().unwrap());
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let info = TargetInfo {
        fabric_address: fabric_address(Ipv4Addr::LOCALHOST, listener.local_addr().unwrap().port()),
        regions: (100..107).map(|rkey| Region { addr: 0, len: 10_240, rkey }).collect(),
        ..sample_info(Provider::Tcp, "v210").parse().unwrap()
    };
    let mut writer = domain.preset(SMALL);
    commit(&mut writer, index..index + 1);
    let reader = domain.reader(writer.info().id).unwrap();
    let mut initiator = Initiator::new(reader, info, &Binding::default()).unwrap();
    let mxl = std::thread::spawn(move || {
        let mut stream = listener.accept().unwrap().0;
        expect(&mut stream, "connect_request");
        stream.write_all(&wire("connect_response")).unwrap();
        expect(&mut stream, "whole_grain_write_header");
        let file = receive(&mut stream, 10_240);
        stream.write_all(&wire("ack")).unwrap();
        (file, stream)
    });
    eventually(|| {
        initiator.progress(Duration::ZERO).unwrap();
        (initiator.tally().delivered == 1).then_some(())
    });
    // The count of valid slices is the target's to store, once the payload is there.
    let mut expected = grain_file(SMALL, index);
    expected[26..28].fill(0);
    assert!(mxl.join().unwrap().0 == expected);
}

/// MXL's initiator, played from its samples, and our target.
struct Replay {
    stream: TcpStream,
    target: Target,
    reader: FlowReader,
}

impl Replay {
    fn new(domain: &Scratch, preset: &str) -> Self {
        let (target, reader) =
            target(domain, &FlowDefinition::preset(preset).unwrap(), Provider::Tcp);
        let mut replay = Self { stream: Self::request(&target), target, reader };
        replay.connected();
        replay
    }

    fn request(target: &Target) -> TcpStream {
        let address: SocketAddr = socket_address(&target.info().fabric_address).unwrap();
        let mut stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).and_then(|()| stream.write_all(&wire("connect_request"))).unwrap();
        stream
    }

    fn connected(&mut self) {
        assert_eq!(self.next().unwrap(), Event::Connected);
        expect(&mut self.stream, "connect_response");
    }

    fn next(&mut self) -> Result<Event, Error> {
        eventually(|| self.target.read(Duration::ZERO).transpose())
    }

    /// Sends the sample's header with these fields, and `bytes`.
    fn send(&mut self, region: usize, offset: usize, immediate: u32, bytes: &[u8]) {
        let (mut header, len) = (wire("whole_grain_write_header"), bytes.len() as u64);
        let key = self.target.info().regions[region].rkey;
        let fields = [48 + len, immediate.into(), offset as u64, len, key];
        header[8..].copy_from_slice(fields.map(u64::to_ne_bytes).as_flattened());
        self.stream.write_all(&[&header, bytes].concat()).unwrap();
    }

    fn write(&mut self, region: usize, immediate: u32, bytes: &[u8]) -> Result<Event, Error> {
        self.send(region, 0, immediate, bytes);
        let event = self.next();
        expect(&mut self.stream, "ack");
        event
    }

    /// Sends a whole grain, and leaves it to be read.
    fn send_grain(&mut self, index: u64) {
        let slot = (index % 7) as u32;
        self.send(slot as usize, 0, 8 << 16 | slot, &grain_file(SMALL, index));
    }

    #[track_caller]
    fn takes_grain(&mut self, index: u64) {
        assert_eq!(self.next().unwrap(), Event::Grain { index, valid_slices: 8, invalid: false });
        expect(&mut self.stream, "ack");
        assert_eq!((self.reader.head(), verify_grain(&self.reader, index)), (Some(index), 8));
    }
}

#[test]
#[ignore = "needs libfabric and TWINLANE_MXL_DATA"]
fn our_target_answers_mxls_bytes() {
    let (domain, index) = (domain(140), wire_text("whole_grain_index").parse().unwrap());
    let (mut replay, mut header) = (Replay::new(&domain, SMALL), wire("whole_grain_write_header"));
    header[40..].copy_from_slice(&replay.target.info().regions[5].rkey.to_ne_bytes());
    replay.stream.write_all(&[header, grain_file(SMALL, index)].concat()).unwrap();
    replay.takes_grain(index);

    // After a gap, the next grain can be in the ring before the target hears of the first.
    let after_gap = [index + 20, index + 21];
    after_gap.into_iter().for_each(|index| replay.send_grain(index));
    after_gap.into_iter().for_each(|index| replay.takes_grain(index));
    assert!((index + 15..index + 20).all(|index| replay.reader.grain(index).unwrap().is_invalid()));
}

#[test]
#[ignore = "needs libfabric and TWINLANE_MXL_DATA"]
fn our_target_goes_on_after_malformed_grains() {
    let (domain, mut index) = (domain(140), FIRST.next_multiple_of(7));
    let (mut replay, file) = (Replay::new(&domain, SMALL), grain_file(SMALL, index));
    for (region, immediate, bytes) in [
        (1, 8 << 16 | 1, &file),
        (0, 8 << 16 | 7, &file),
        (0, 9 << 16, &file),
        (0, 4 << 16, &grain_file("96x4p50", index)),
        (0, 8 << 16, &vec![0xff; file.len()]),
    ] {
        let head = replay.reader.head();
        assert!(matches!(replay.write(region, immediate, bytes), Err(Error::BadWrite(_))));
        assert_eq!(replay.reader.head(), head);
        // A new reader looks at the grains' headers.
        domain.reader(replay.reader.info().id).unwrap();
        index += 1;
        replay.send_grain(index);
        replay.takes_grain(index);
    }

    // The provider ends the connection of a peer that writes past a region.
    replay.send(0, PAYLOAD, 8 << 16, &file);
    assert!(matches!(replay.next(), Err(Error::Fabric(_))));
    replay.stream = Replay::request(&replay.target);
    replay.connected();
    replay.send_grain(index + 1);
    replay.takes_grain(index + 1);
}

#[test]
#[ignore = "needs libfabric and TWINLANE_MXL_DATA"]
fn our_target_goes_on_after_malformed_audio() {
    let domain = domain(100);
    let mut replay = Replay::new(&domain, "audio2");
    let info = *replay.reader.info();
    let bad = [(0, FIRST, 481), (0, FIRST, u64::MAX), (0, FIRST, 0), (22, FIRST, 480)];
    let bad = bad.into_iter().chain([(0, 479, 480), (0, u64::MAX, 480)]);
    for ((number, bad_end, bad_count), end) in bad.zip((FIRST..).step_by(480)) {
        let samples = content(&info, end - 480..end);
        let entry =
            |header: [u64; 2]| [header.map(u64::to_ne_bytes).as_flattened(), &samples].concat();
        let refused = replay.write(0, number, &entry([bad_end, bad_count]));
        assert!(matches!(refused, Err(Error::BadWrite(_))), "{refused:?}");
        let taken = replay.write(1, 1, &entry([end, 480])).unwrap();
        assert_eq!(taken, Event::Samples { end, count: 480 });
        assert!(read_samples(&replay.reader, end - 480..end) == samples);
    }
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

/// A source, and the command as its target.
struct Site {
    writer: FlowWriter,
    source: Scratch,
    sink: Scratch,
}

impl Site {
    fn new(preset: &str) -> Self {
        let source = Scratch::roomy();
        Self { writer: source.preset(preset), source, sink: Scratch::roomy() }
    }

    fn info_file(&self) -> String {
        format!("{}/info", self.sink.text())
    }

    fn target(&self, flags: &str) -> Process {
        let flow = self.source.file(self.writer.info().id, "flow_def.json");
        let (sink, info) = (self.sink.text(), self.info_file());
        twinlane(&format!("mxl -d {sink} -f {} -t @{info} {flags}", flow.display()))
    }

    fn initiator(&self, flags: &str) -> Process {
        twinlane(&format!("mxl -i -d {} -f {} {flags}", self.source.text(), self.writer.info().id))
    }

    /// Commits until something arrives, as what is sent while an end starts can be lost.
    #[track_caller]
    fn carries(&mut self) {
        let (info, reader) =
            (*self.writer.info(), self.sink.reader(self.writer.info().id).unwrap());
        let first = self.writer.head().map_or(FIRST, |head| head + 1);
        let mut indices = first..;
        let head = eventually(|| {
            let head = reader.head().filter(|head| *head > first);
            if head.is_none() {
                commit(&mut self.writer, indices.next().map(|next| next..next + 1).unwrap());
                std::thread::sleep(Duration::from_millis(25));
            }
            head
        });
        match info.essence {
            Essence::Grains(shape) => assert_eq!(verify_grain(&reader, head), shape.slices),
            Essence::Samples(_) => {
                assert_eq!(read_samples(&reader, head - 1..head), content(&info, head - 1..head))
            }
        }
    }
}

/// The flags of a target and of an initiator.
fn flags(provider: Provider, test: &str) -> [String; 2] {
    ["target", "initiator"].map(|end| match provider {
        Provider::Shm => format!("-p shm -n twinlane-{test}-{end} -s {}", std::process::id()),
        _ => "-p tcp -n 127.0.0.1 -s 0".into(),
    })
}

#[test]
#[ignore = "needs libfabric"]
fn the_command_takes_the_demos_flags_and_each_form_of_target_info() {
    for (provider, preset) in [(Provider::Tcp, ALPHA), (Provider::Shm, "audio2")] {
        let (mut site, [target, initiator]) = (Site::new(preset), flags(provider, "forms"));
        let target = site.target(&target);
        let base64 = target.first_line().strip_prefix("Target info: ").unwrap().to_owned();
        let json = fs::read_to_string(site.info_file()).unwrap();
        assert_eq!(BASE64_STANDARD.encode(&json), base64);
        for (number, form) in [json, base64, format!("@{}", site.info_file())].iter().enumerate() {
            let initiator = site.initiator(&format!("{initiator}{number} -t {form}"));
            site.carries();
            initiator.stop().success();
        }
        assert!(target.stop().success().errors.contains(" delivered, 0 invalid"));
    }
}

#[test]
#[ignore = "needs libfabric"]
fn the_command_follows_a_restarted_target_through_its_file() {
    for provider in [Provider::Tcp, Provider::Shm] {
        let (mut site, mut running) = (Site::new(VIDEO), None);
        // On shm, libfabric lets a peer of the old target crash a new one of the same name.
        for [target, initiator] in ["first", "second"].map(|name| flags(provider, name)) {
            let target = site.target(&target);
            target.first_line();
            running.get_or_insert_with(|| {
                site.initiator(&format!("{initiator} -t @{}", site.info_file()))
            });
            site.carries();
            target.stop().success();
        }
        running.unwrap().stop().success();
    }
}

#[test]
#[ignore = "needs libfabric"]
fn the_command_stays_on_loopback_unless_the_network_is_trusted() {
    let site = Site::new(SMALL);
    site.target("-p tcp -n 0.0.0.0 --seconds 0").wait().failure("--trusted-network");

    let target = site.target("-p tcp");
    target.first_line();
    let mut info = TargetInfo::read(site.info_file()).unwrap();
    let address = socket_address(&info.fabric_address).unwrap();
    assert!(address.ip().is_loopback());
    // Not loopback, and yet it could only ever reach our own target.
    info.fabric_address = fabric_address(Ipv4Addr::UNSPECIFIED, address.port());
    site.initiator(&format!("-t {info} --seconds 5")).wait().failure("--trusted-network");
    target.stop().success();
}
