//! `twinlane mxl` in both roles.

use std::fs;
use std::net::Ipv4Addr;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use twinlane::mxl::{Provider, TargetInfo};
use twinlane::ring::{Essence, FlowWriter};
use twinlane_media::fabric::socket_address;

use crate::common::command::{Process, twinlane};
use crate::common::*;
use crate::rig::*;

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
            assert!(initiator.stop().success().errors.contains(" lost"));
        }
        let errors = target.stop().success().errors;
        assert!(errors.trim_end().ends_with(" delivered, 0 invalid"), "{errors}");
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
