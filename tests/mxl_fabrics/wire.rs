//! Each of our ends against MXL's bytes on the tcp provider, and against malformed ones.

use std::fs;
use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use twinlane::mxl::{Binding, Error, Event, Initiator, Provider, Region, Target, TargetInfo};
use twinlane::ring::{FlowDefinition, FlowReader};
use twinlane_media::fabric::socket_address;

use crate::common::*;
use crate::rig::*;

/// Where the payload starts in a grain's file.
const PAYLOAD: usize = 8192;
/// Only there to end a test that fails.
const LIMIT: Option<Duration> = Some(Duration::from_secs(30));

fn wire_text(name: &str) -> String {
    let file = fs::read(data("tcp-wire-samples.json")).unwrap();
    serde_json::from_slice::<serde_json::Value>(&file).unwrap()[name].as_str().unwrap().into()
}

fn wire(name: &str) -> Vec<u8> {
    hex::decode(wire_text(name)).unwrap()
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
