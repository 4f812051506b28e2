//! Initiators, targets and mirrors on real sockets.

mod common;

use std::fs::File;
use std::io::Write;
use std::net::TcpStream;
use std::os::fd::AsFd;
use std::time::Duration;

use common::*;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use twinlane::replicate::*;
use twinlane::ring::{AccessError, FlowDefinition, FlowWriter, Uuid};

const NOW: Duration = Duration::ZERO;

fn listening(mut target: Target) -> Target {
    (0..2).for_each(|_| drop(target.listen(&"tcp://127.0.0.1:0".parse().unwrap()).unwrap()));
    target
}

fn target(domain: &Scratch, options: Options) -> Target {
    listening(Target::new((**domain).clone(), options).unwrap())
}

fn initiator(domain: &Scratch, writers: &[&FlowWriter], target: &Target) -> Initiator {
    let mut initiator = Initiator::new(Options::default()).unwrap();
    initiator.add_target(&target.info()).unwrap();
    writers
        .iter()
        .for_each(|writer| _ = initiator.add_flow(domain.reader(writer.info().id).unwrap()));
    initiator
}

/// What arrives until all that was transferred has.
fn exchange(initiator: &mut Initiator, target: &mut Target) -> Vec<Arrival> {
    let mut arrivals = Vec::new();
    eventually(|| {
        arrivals.extend(std::iter::from_fn(|| target.read(NOW).unwrap()));
        initiator.flush(NOW).unwrap().then_some(())
    });
    arrivals
}

/// Why the target refuses a flow, once both ends know.
fn refusal(initiator: &mut Initiator, target: &mut Target, flow: Uuid) -> String {
    let problem = |status: Status| {
        status
            .flows
            .into_iter()
            .find(|status| status.id == flow && status.state == FlowState::Failed)?
            .problem
    };
    eventually(|| {
        initiator.progress(NOW).and(target.progress(NOW)).unwrap();
        problem(initiator.status()).and(problem(target.status()))
    })
}

#[test]
fn grains_slices_and_samples_are_transferred_as_asked() {
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let (mut video, mut audio) = (here.preset(ALPHA), here.preset("audio2"));
    let mut target = target(&there, Options::default());
    let mut initiator = initiator(&here, &[&video, &audio], &target);
    let flow = video.info().id;
    let grain = |index, valid_slices| Arrival::Grain { flow, index, valid_slices };
    commit(&mut video, 10..14);

    initiator.transfer_grain(flow, 10).unwrap();
    initiator.transfer_slices(flow, 11, 0..50).unwrap();
    assert_eq!(exchange(&mut initiator, &mut target), [grain(10, 90), grain(11, 50)]);
    assert!(matches!(initiator.transfer_slices(flow, 11, 60..90), Err(Error::OutOfOrder)));
    initiator.transfer_slices(flow, 11, 50..90).unwrap();
    initiator.transfer_grain(flow, 13).unwrap();
    let skipped = Arrival::Missing { flow, indices: 12..13, lost: false };
    assert_eq!(exchange(&mut initiator, &mut target), [grain(11, 90), skipped, grain(13, 90)]);
    assert_eq!(
        [10, 11, 12, 13].map(|index| verify_grain(&there.reader(flow).unwrap(), index)),
        [90, 90, 0, 90]
    );
    assert!(matches!(initiator.transfer_grain(flow, 12), Err(Error::OutOfOrder)));
    assert!(matches!(
        initiator.transfer_grain(flow, 14),
        Err(Error::Access(AccessError::TooEarly))
    ));
    assert!(matches!(
        initiator.transfer_samples(flow, 14, 1),
        Err(Error::Access(AccessError::WrongKind))
    ));
    assert!(matches!(initiator.transfer_grain(Uuid::nil(), 1), Err(Error::UnknownFlow(_))));

    let flow = audio.info().id;
    commit(&mut audio, 1000..2000);
    initiator.transfer_samples(flow, 1500, 400).unwrap();
    assert_eq!(
        exchange(&mut initiator, &mut target),
        [Arrival::Samples { flow, end: 1500, count: 400 }]
    );
    assert_eq!(
        read_samples(&there.reader(flow).unwrap(), 1100..1500),
        content(audio.info(), 1100..1500)
    );
}

#[test]
fn a_target_over_a_writer_takes_only_its_flow_and_gives_the_writer_back() {
    let (here, there) = (Scratch::roomy(), Scratch::new());
    let (mut wanted, other, unlike) = (here.preset(VIDEO), here.preset(VIDEO), here.preset("data"));
    let mut target = listening(
        Target::over(there.writer(wanted.definition()).unwrap(), Options::default()).unwrap(),
    );
    target.attach(unlike.info().id, there.preset(VIDEO));
    let mut initiator = initiator(&here, &[&wanted, &other, &unlike], &target);
    assert!(
        refusal(&mut initiator, &mut target, other.info().id)
            .contains("only the flows that it has writers for")
    );
    assert!(refusal(&mut initiator, &mut target, unlike.info().id).contains("format differs"));

    let (flow, renamed) = (wanted.info().id, there.preset(VIDEO));
    let new_id = renamed.info().id;
    for (index, arrives_in, next_writer) in [(1, flow, Some(renamed)), (2, new_id, None)] {
        commit(&mut wanted, index..index + 1);
        initiator.transfer_grain(flow, index).unwrap();
        let arrival = Arrival::Grain { flow: arrives_in, index, valid_slices: 120 };
        assert_eq!(exchange(&mut initiator, &mut target), [arrival]);
        assert_eq!(target.detach(flow).unwrap().head(), Some(index));
        next_writer.into_iter().for_each(|writer| target.attach(flow, writer));
    }
}

#[test]
fn targets_are_added_and_removed_while_running_and_each_has_its_own_status() {
    let domains = [(); 3].map(|()| Scratch::roomy());
    let mut writer = domains[0].preset(VIDEO);
    let mut first = target(&domains[1], Options::default());
    let mut second = Target::new(domains[2].clone(), Options::default()).unwrap();
    second.listen(&LegAddress::Local(domains[2].path().join("leg"))).unwrap();
    let (mut initiator, flow) = (initiator(&domains[0], &[&writer], &first), writer.info().id);
    let ids = [initiator.status().peers[0].id, initiator.add_target(&second.info()).unwrap()];

    commit(&mut writer, 1..2);
    initiator.transfer_grain(flow, 1).unwrap();
    eventually(|| {
        initiator.progress(NOW).and(first.progress(NOW)).unwrap();
        (initiator.status().flows[0].state == FlowState::Protected).then_some(())
    });
    assert_eq!(ids.map(|id| initiator.is_pending(id).unwrap()), [false, true]);
    assert_eq!(initiator.status().flows[1].state, FlowState::Down);

    initiator.remove_target(ids[0]).unwrap();
    assert!(matches!(initiator.remove_target(ids[0]), Err(Error::UnknownTarget(_))));
    commit(&mut writer, 2..3);
    initiator.transfer_grain(flow, 2).unwrap();
    assert_eq!(exchange(&mut initiator, &mut second).len(), 2);
    assert_eq!(verify_grain(&domains[2].reader(flow).unwrap(), 2), 120);
    assert_eq!(initiator.status().flows[0].state, FlowState::Unprotected);
    assert_eq!(domains[1].reader(flow).unwrap().head(), Some(1));
}

#[test]
fn polling_the_descriptors_is_enough_to_make_progress() {
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let mut writer = here.preset("1280x720p1");
    let mut target = target(&there, Options::default());
    let mut initiator = initiator(&here, &[&writer], &target);
    commit(&mut writer, 1..3);
    initiator.transfer_committed(writer.info().id).unwrap();
    while initiator.status().flows[0].tally.delivered < 2 {
        let mut both = [initiator.as_fd(), target.as_fd()]
            .map(|end| PollFd::from_borrowed_fd(end, PollFlags::IN));
        assert!(poll(&mut both, Some(&Timespec { tv_sec: 10, tv_nsec: 0 })).unwrap() > 0);
        match both.map(|end| !end.revents().is_empty()) {
            [true, _] => initiator.progress(NOW).unwrap(),
            _ => target.progress(NOW).unwrap(),
        }
    }
    assert_eq!(verify_grain(&there.reader(writer.info().id).unwrap(), 2), 720);
}

#[test]
fn a_flow_that_another_writer_holds_or_joins_is_left_alone_and_the_rest_go_on() {
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let (mut contested, mut free) = (here.preset(VIDEO), here.preset("data"));
    let mut rival = there.writer(contested.definition()).unwrap();
    commit(&mut rival, 7..8);
    let mut target = target(&there, Options::default());
    let mut initiator = initiator(&here, &[&contested, &free], &target);
    let ids = [contested.info().id, free.info().id];
    [&mut contested, &mut free].into_iter().for_each(|writer| commit(writer, 100..101));
    ids.iter().for_each(|id| initiator.transfer_committed(*id).unwrap());

    assert!(refusal(&mut initiator, &mut target, ids[0]).contains("another writer holds"));
    let arrival = eventually(|| initiator.progress(NOW).and(target.read(NOW)).unwrap());
    assert!(matches!(arrival, Arrival::Grain { flow, .. } if flow == ids[1]));
    assert_eq!((rival.head(), there.reader(ids[0]).unwrap().head()), (Some(7), Some(7)));
    drop(rival);
    assert_eq!(exchange(&mut initiator, &mut target).len(), 1);

    // An MXL writer joins a flow that is there.
    let joined = File::open(there.file(ids[1], "data")).unwrap();
    joined.lock_shared().unwrap();
    commit(&mut free, 101..102);
    initiator.transfer_committed(ids[1]).unwrap();
    assert!(refusal(&mut initiator, &mut target, ids[1]).contains("another writer holds"));
    drop(target);
    assert_eq!(there.flows().unwrap(), [ids[1]]);
}

#[test]
fn a_peer_cannot_create_more_than_the_limits() {
    let here = Scratch::new();
    let writers = [here.preset("data"), here.preset(VIDEO), here.preset("data")];
    let limits = [
        (
            Options { max_flows: 2, ..Options::default() },
            2,
            "it would make 3 flows, and the receiver's limit is 2",
        ),
        (
            Options { max_bytes: 300_000, ..Options::default() },
            1,
            "bytes of rings, and the receiver's limit is 300000",
        ),
    ];
    for (options, refused, cause) in limits {
        let there = Scratch::new();
        let mut target = target(&there, options);
        let mut initiator = initiator(&here, &writers.each_ref(), &target);
        assert!(refusal(&mut initiator, &mut target, writers[refused].info().id).contains(cause));
        eventually(|| (there.flows().unwrap().len() == 2).then_some(()));
    }
    let (slow, there) = (Scratch::with_history(Duration::from_nanos(1)), Scratch::new());
    let (mut target, hasty) = (target(&there, Options::default()), slow.preset("data4000000000"));
    let mut initiator = initiator(&slow, &[&hasty], &target);
    assert!(refusal(&mut initiator, &mut target, hasty.info().id).contains("the limit is 16384"));
}

#[test]
fn strangers_on_the_port_are_dropped_and_disturb_nobody() {
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let mut writer = here.preset(VIDEO);
    let mut target = target(&there, Options::default());
    let address = target.info().legs[0].to_string().replace("tcp://", "");
    let mut rejection = |bytes: &[u8], cause: &str| {
        let mut stranger = TcpStream::connect(&address).unwrap();
        stranger.write_all(bytes).unwrap();
        eventually(|| {
            target
                .progress(NOW)
                .ok()
                .and(target.status().last_rejection)
                .filter(|why| why.contains(cause))
        });
    };
    let burst = |frame: &[u8]| {
        let sizes = [frame.len() as u32 + 4, 0, 0, 0, 0, frame.len() as u32].map(u32::to_le_bytes);
        [b"twl1", sizes.as_flattened(), frame].concat()
    };
    rejection(b"GET / HTTP/1.1\r\n\r\n", "does not speak twinlane's protocol");
    rejection(&burst(&[1, 9, 0]), "speaks version 9");
    rejection(&burst(&[4, 1]), "malformed record");
    rejection(b"", "did not answer");

    let _silent: Vec<_> = (0..100).map(|_| TcpStream::connect(&address).unwrap()).collect();
    let mut initiator = initiator(&here, &[&writer], &target);
    commit(&mut writer, 1..4);
    initiator.transfer_committed(writer.info().id).unwrap();
    assert_eq!(exchange(&mut initiator, &mut target).len(), 3);
}

#[test]
fn legs_that_reach_different_receivers_are_not_taken_for_protection() {
    let domains = [(); 3].map(|()| Scratch::new());
    let mut targets = [&domains[1], &domains[2]].map(|domain| target(domain, Options::default()));
    let mut initiator = Initiator::new(Options::default()).unwrap();
    let twice = [0, 0].map(|leg| targets[0].info().legs.remove(leg)).into_iter().collect();
    assert!(matches!(initiator.add_target(&twice), Err(Error::RepeatedLeg(_))));
    initiator
        .add_target(&targets.iter().map(|target| target.info().legs.remove(0)).collect())
        .unwrap();
    let peer = eventually(|| {
        targets
            .iter_mut()
            .try_for_each(|target| target.progress(NOW))
            .and(initiator.progress(NOW))
            .unwrap();
        let astray = |leg: &LegStatus| {
            leg.fault.as_ref().is_some_and(|fault| fault.contains("another receiver"))
        };
        initiator.status().peers.pop().filter(|peer| peer.legs.iter().any(astray))
    });
    assert!(!peer.protected && peer.legs.iter().any(|leg| leg.up));
}

#[test]
fn mirrors_follow_flows_as_they_come_and_go_and_never_send_one_back() {
    let domains = [Scratch::roomy(), Scratch::roomy()];
    let mut targets = domains.each_ref().map(|domain| target(domain, Options::default()));
    let mirror = |from: usize| {
        Mirror::new(domains[from].clone(), initiator(&domains[from], &[], &targets[1 - from]))
            .unwrap()
    };
    let mut mirrors = [mirror(0), mirror(1)];
    let mut until = |done: &dyn Fn(&[Mirror; 2]) -> bool| {
        eventually(|| {
            mirrors.iter_mut().try_for_each(|mirror| mirror.progress(NOW)).unwrap();
            targets.iter_mut().try_for_each(|target| target.progress(NOW)).unwrap();
            done(&mirrors).then_some(())
        });
    };
    let id = Uuid::new_v4();
    for (preset, head) in [(VIDEO, 12), ("audio2", 13)] {
        let mut writer =
            domains[0].writer(&FlowDefinition::preset_with_id(preset, id).unwrap()).unwrap();
        commit(&mut writer, 10..13);
        let arrived = || {
            domains[1].reader(id).ok().filter(|reader| reader.definition() == writer.definition())
        };
        until(&|_| {
            arrived()
                .is_some_and(|reader| reader.head() == Some(head) && reader.start() == Some(10))
        });
        until(&|mirrors| {
            mirrors[1].status().flows.iter().any(|flow| {
                flow.problem.as_ref().is_some_and(|why| why.contains("came from this domain"))
            })
        });
        drop(writer);
        until(&|mirrors| {
            mirrors[0].status().flows.iter().all(|flow| flow.state == FlowState::Stalled)
        });
    }
    until(&|_| domains.iter().all(|domain| domain.flows().unwrap().is_empty()));
}

#[test]
fn target_info_is_json_or_a_list_of_legs() {
    let text = "tcp://[::1]:5000?via=::1,tcp://studio-b:1,local:///run/a b";
    let info: TargetInfo = text.parse().unwrap();
    let json = serde_json::to_string(&info).unwrap();
    assert_eq!(
        (info.to_string(), &*json),
        (
            text.into(),
            r#"{"legs":["tcp://[::1]:5000?via=::1","tcp://studio-b:1","local:///run/a b"]}"#
        )
    );
    assert_eq!(
        serde_json::from_str::<TargetInfo>(&json.replace('{', r#"{"later":[1],"#)).unwrap(),
        info
    );
    assert_eq!(" TCP://h:1/\r".parse::<LegAddress>().unwrap().to_string(), "tcp://h:1");
    let wrong = [
        ("h:1", "start with"),
        ("tcp://h", "no port"),
        ("tcp://h:65536", "port must"),
        ("tcp://::1:5", "brackets"),
        ("tcp://h:1?via=eth0", "`via`"),
        ("local://", "no path"),
    ];
    for (text, cause) in wrong {
        assert!(text.parse::<TargetInfo>().unwrap_err().to_string().contains(cause), "{text}");
    }
}

#[test]
fn interfaces_are_listed_and_filtered() {
    let list = |filter| interfaces(&filter).unwrap();
    let loopback = list(InterfaceFilter {
        address: Some([127, 0, 0, 1].into()),
        ..InterfaceFilter::default()
    });
    assert!(
        matches!(&loopback[..], [tcp, udp, ..] if (tcp.provider, udp.provider) == (Provider::Tcp, Provider::Udp)
            && tcp.up && tcp.capabilities.placement && !udp.capabilities.placement)
    );
    assert_eq!(
        list(InterfaceFilter { provider: Some(Provider::Local), ..InterfaceFilter::default() })
            .len(),
        1
    );
    let capabilities = Capabilities { remote: true, ..Capabilities::default() };
    assert!(
        !list(InterfaceFilter { capabilities, ..InterfaceFilter::default() })
            .contains(&loopback[0])
    );
}

#[test]
fn a_flow_moves_to_another_sender_only_when_its_source_has_died() {
    let domains = [(); 3].map(|()| Scratch::roomy());
    let definition = FlowDefinition::preset("data").unwrap();
    let mut writers = [0, 1].map(|host| domains[host].writer(&definition).unwrap());
    let mut target = target(&domains[2], Options::default());
    let mut senders = Vec::new();
    let mut index = 0;
    for (writing, expected) in [
        (0..1, [FlowState::Protected, FlowState::Protected]),
        (0..2, [FlowState::Protected, FlowState::Failed]),
        (1..2, [FlowState::Failed, FlowState::Protected]),
    ] {
        while senders.len() < writing.end {
            senders.push(initiator(&domains[senders.len()], &[&writers[senders.len()]], &target));
        }
        eventually(|| {
            index += 1;
            writers[writing.clone()].iter_mut().for_each(|writer| commit(writer, index..index + 1));
            for sender in &mut senders {
                sender
                    .transfer_committed(definition.id())
                    .and(sender.progress(NOW))
                    .and(target.progress(NOW))
                    .unwrap();
            }
            senders
                .iter()
                .zip(expected)
                .all(|(sender, state)| sender.status().flows[0].state == state)
                .then_some(())
        });
    }
    assert!(matches!(&target.status().flows[..], [only] if only.state == FlowState::Protected));
}
