//! The command, as a user runs it.

mod common;

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::process::Command;

use common::command::*;
use common::*;
use rustix::process::Signal;
use twinlane::ring::{FlowDefinition, Uuid};

const ANY_TWO: &str = "tcp://127.0.0.1:0,tcp://127.0.0.1:0";

fn receive(domain: &Scratch, legs: &str) -> Process {
    twinlane(&format!("receive --json --domain {} --leg {legs}", domain.text()))
}

fn send(domain: &Scratch, legs: &str) -> Process {
    twinlane(&format!("send --json --domain {} --to {legs}", domain.text()))
}

fn write(domain: &Scratch, arguments: &str) -> Process {
    twinlane(&format!("write --domain {} --flow {arguments}", domain.text()))
}

fn read(domain: &Scratch, arguments: &str) -> Process {
    twinlane(&format!("read --domain {} --flow {arguments}", domain.text()))
}

#[test]
fn raw_essence_comes_out_as_it_went_in() {
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let legs = format!("tcp://127.0.0.1:0,local://{}/leg", there.text());
    let receiver = receive(&there, &legs);
    let sender = send(&here, &receiver.legs());
    let mut random = fastrand::Rng::with_seed(6);
    let cases = [
        (VIDEO, "", 61_440 * 20),
        (ALPHA, " --batch 7", 81_720 * 9),
        ("96x16i25", "", 2048 * 5),
        ("audio3", "", 12 * 9999),
        ("data", "", 4096),
    ];
    let running = cases.map(|(preset, options, size)| {
        let (reader, mut writer) =
            (read(&there, preset), write(&here, &format!("{preset}{options}")));
        let (essence, mut input) =
            ((0..size).map(|_| random.u8(..)).collect::<Vec<_>>(), writer.input());
        (
            reader,
            writer,
            std::thread::spawn(move || input.write_all(&essence).map(|()| essence).unwrap()),
        )
    });
    for (reader, writer, essence) in running {
        writer.wait().success();
        assert!(reader.wait().success().output == essence.join().unwrap());
    }
    assert!(sender.stop().success().errors.contains("gone"));
    receiver.stop().success();
    assert_eq!(
        [&here, &there].map(|domain| std::fs::read_dir(domain.path()).unwrap().count()),
        [1, 1]
    );
}

#[test]
fn either_end_starts_first_and_survives_the_other_being_killed() {
    let (here, there) = (Scratch::roomy(), Scratch::roomy());
    let legs = format!("local://{0}/a,local://{0}/b", there.text());
    let _writers = ALL_KINDS.map(|preset| write(&here, &format!("{preset} --pattern")));
    let mut sender = send(&here, &legs);
    sender.status(|status| all_flows(status, 4, "down"));
    let mut receiver = receive(&there, &legs);
    receiver.status(|status| all_flows(status, 4, "protected"));
    let readers = ALL_KINDS.map(|preset| read(&there, &format!("{preset} --verify --json")));

    drop(receiver);
    receiver = receive(&there, &legs);
    receiver.status(|status| all_flows(status, 4, "protected"));
    drop(sender);
    receiver.wait_for_log("down");
    sender = send(&here, &legs);
    sender.status(|status| all_flows(status, 4, "protected"));

    // The readers never had to reopen their flows.
    receiver.stop().success();
    for findings in readers.map(|reader| reader.wait().json()) {
        assert!(findings["good"].as_u64() > Some(50) && findings["torn"] == 0, "{findings}");
    }
}

#[test]
fn a_stopped_receiver_holds_up_no_other() {
    let domains = [(); 4].map(|()| Scratch::roomy());
    let receivers = [1, 2, 3].map(|number| receive(&domains[number], ANY_TWO));
    let sender = send(&domains[0], &receivers.each_ref().map(Process::legs).join(" --to "));
    let writer = write(&domains[0], "640x360p50 --pattern");
    sender.status(|status| all_flows(status, 3, "protected"));
    let readers = [1, 3].map(|number| read(&domains[number], "640x360p50 --verify --count 250"));
    receivers[1].signal(Signal::STOP);
    sender.status(|status| {
        status["flows"][1]["state"] == "down" && status["flows"][2]["state"] == "protected"
    });
    readers.into_iter().for_each(|reader| drop(reader.wait().success()));
    receivers[1].signal(Signal::CONT);
    sender.status(|status| all_flows(status, 3, "protected"));
    writer.stop().success();
}

#[test]
fn a_named_flow_is_stalled_until_it_exists_and_no_other_is_sent() {
    let (here, there, id) = (Scratch::roomy(), Scratch::roomy(), Uuid::new_v4());
    let receiver = receive(&there, ANY_TWO);
    let sender =
        send(&here, &format!("{} --flow {}", receiver.legs(), id.to_string().to_uppercase()));
    let _other = write(&here, "data --pattern");
    for preset in [VIDEO, "audio2"] {
        sender.status(|status| all_flows(status, 1, "stalled"));
        let writer = write(&here, &format!("{preset} --pattern --id {id}"));
        assert_eq!(
            receiver
                .status(|status| all_flows(status, 1, "protected")
                    && status["flows"][0]["label"] == preset)["flows"][0]["id"],
            id.to_string()
        );
        writer.stop().success();
    }
}

#[test]
fn verifying_finds_a_wrong_byte_and_an_invalid_grain() {
    let domain = Scratch::roomy();
    let (mut video, mut audio) = (domain.preset(VIDEO), domain.preset("audio2"));
    commit(&mut video, 5..7);
    video.open_grain(7).unwrap().commit_invalid();
    commit(&mut audio, 5..7);
    commit(&mut audio, 10..11);
    read(&domain, &format!("{VIDEO} --verify --count 3"))
        .wait()
        .failure("0 grains good, 1 invalid, 0 gone from the ring, 2 torn");
    read(&domain, "audio2 --verify --count 6")
        .wait()
        .failure("0 samples good, 3 invalid, 0 gone from the ring, 3 torn");
}

#[test]
fn flows_and_interfaces_are_listed_and_labels_stay_text() {
    let domain = Scratch::new();
    let text = FlowDefinition::preset("audio2")
        .unwrap()
        .text()
        .replace("\"audio2\"", r#""a\u001b[2Jb\n""#);
    let writer = domain.writer(&FlowDefinition::parse(text).unwrap()).unwrap();
    let flows =
        twinlane(&format!("flows --json --domain {}", domain.text())).wait().success().json();
    assert_eq!(
        (&flows[0]["id"], &flows[0]["channels"], &flows[0]["active"]),
        (&writer.info().id.to_string().into(), &2.into(), &true.into())
    );
    let table = twinlane(&format!("flows --domain {}", domain.text())).wait().success().output;
    assert!(String::from_utf8(table).unwrap().contains(r"a\u{1b}[2Jb\n"));
    assert_eq!(
        twinlane("interfaces --json --address 127.0.0.1").wait().success().json()[0]["provider"],
        "tcp"
    );
}

#[test]
fn bad_input_names_its_cause_and_fails() {
    let (domain, taken) = (Scratch::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (path, port) = (domain.text(), taken.local_addr().unwrap());
    let (live, truncated) = (domain.preset("data"), domain.preset(VIDEO));
    let (live, truncated) = (live.info().id, truncated.info().id);
    std::fs::write(domain.file(truncated, "grains/data.2"), [1, 0, 0, 0]).unwrap();
    std::fs::write(
        domain.path().join("wrong.json"),
        FlowDefinition::preset(VIDEO).unwrap().text().replace(": 192", ": 0"),
    )
    .unwrap();
    let cases = [
        (
            format!("write --domain {path} --flow {path}/wrong.json"),
            "`frame_width` must be 2 to 7680, but is 0",
        ),
        (format!("write --domain {path} --flow 1080q50"), "neither a file nor a usable preset"),
        (format!("write --domain {path} --flow data --id {live}"), "another writer holds"),
        (format!("read --domain {path} --flow {truncated}"), "data.2 is damaged: it is truncated"),
        (format!("read --domain {path} --flow nothing --seconds 0.1"), "nothing was written"),
        (format!("flows --domain {path}"), "truncated"),
        (format!("flows --domain {path}/missing"), "missing: No such file"),
        (format!("send --domain {path} --flow {truncated} --to tcp://{port}"), "truncated"),
        (format!("send --domain {path} --to tcp://{port} --seconds 0.3"), "truncated"),
        (
            format!("send --domain {path} --flow {live} --to tcp://{port} --seconds 1.3"),
            "no receiver ever answered",
        ),
        (
            format!("send --domain {path} --to sctp://{port}"),
            "must start with tcp://, udp://, local://",
        ),
        (format!("send --domain {path} --to udp://{port}?mtu=576"), "`mtu` must be 1280 to 9000"),
        (format!("send --domain {path} --to udp://[::1]:5000"), "udp legs need IPv4"),
        (format!("send --domain {path} --to udp://239.1.1.1:5000"), "--trusted-network"),
        (
            format!("receive --trusted-network --domain {path} --leg udp://239.1.1.1:5000"),
            "needs ?via=ADDRESS",
        ),
        (
            format!("send --domain {path} --to udp://{port} --mode both"),
            "duplicate, standby, stripe",
        ),
        (format!("receive --domain {path} --leg tcp://{port}"), "Address already in use"),
        (format!("receive --domain {path} --leg tcp://0.0.0.0:0"), "--trusted-network"),
    ];
    cases
        .map(|(arguments, cause)| (twinlane(&arguments), cause))
        .into_iter()
        .for_each(|(run, cause)| run.wait().failure(cause));

    let mut writer = write(&domain, "data --lead 0");
    writer.input().write_all(&[0; 5000]).unwrap();
    writer.wait().failure("the input ends 904 bytes into a grain of 4096");

    let receiver = receive(&domain, "tcp://127.0.0.1:0 --seconds 1.5");
    TcpStream::connect(receiver.legs().replace("tcp://", ""))
        .unwrap()
        .write_all(b"garbage")
        .unwrap();
    receiver.wait().failure("does not speak twinlane's protocol");
    assert_eq!(domain.flows().unwrap().len(), 2);
}

#[test]
fn a_ring_that_is_truncated_in_use_ends_the_command_with_a_message() {
    let domain = Scratch::new();
    let writer = write(&domain, &format!("{VIDEO} --pattern"));
    std::fs::write(domain.file(writer.first_line().parse().unwrap(), "grains/data.0"), []).unwrap();
    writer.wait().failure("a ring file was truncated");
}

#[test]
fn too_few_descriptors_name_the_limit_and_the_remedy() {
    let domain = Scratch::roomy();
    let writer = domain.preset(VIDEO);
    let script = format!(
        "ulimit -n 40; exec \"$0\" read --domain {} --flow {}",
        domain.text(),
        writer.info().id
    );
    let ended = Process::start(Command::new("sh").args(["-c", &script, TWINLANE])).wait();
    ended.failure("the limit is 40, and this flow needs up to 152; raise it with ulimit -n");
}

#[test]
fn the_benchmark_times_and_verifies_each_case() {
    let rows = twinlane(&format!(
        "bench --json --rounds 1 --seconds 0.02 --flow {ALPHA} --flow audio3 --flow data"
    ))
    .wait()
    .success()
    .json();
    let rows = rows.as_array().unwrap();
    assert!(
        rows.len() == 18
            && rows.iter().all(|row| row["transfers_per_second"]["median"].as_f64() > Some(0.0))
    );
}

#[test]
fn messages_and_calls_cross_a_mix_of_udp_and_can_once_each() {
    let ports = [(); 4]
        .map(|()| std::net::UdpSocket::bind("127.0.0.1:0").unwrap())
        .map(|socket| socket.local_addr().unwrap());
    let interfaces = |own: usize| {
        format!(
            "-n {own} -i udp://{}?to={} -i udp://{}?to={}&carry=can",
            ports[own],
            ports[1 - own],
            ports[2 + own],
            ports[3 - own]
        )
    };
    let subscriber = twinlane(&format!("sub 12 --echo 7 --json --count 4 {}", interfaces(0)));
    subscriber.wait_for_log("listening");
    twinlane(&format!("pub 12 --text redundant --count 3 {}", interfaces(1))).wait().success();
    assert_eq!(
        twinlane(&format!("call 0 7 --hex 01FF --json {}", interfaces(1))).wait().success().json()
            ["payload"],
        "01ff"
    );
    let output = String::from_utf8(subscriber.wait().success().output).unwrap();
    assert_eq!(output.matches(&hex::encode("redundant")).count(), 3, "{output}");

    twinlane(&format!("call 0 7 --text x --timeout 0.1 {}", interfaces(1)))
        .wait()
        .failure("node 0 did not answer");
    twinlane("pub 1 --text x -i udp://127.0.0.1:0").wait().failure("not connected");
    twinlane("pub 1 --text too-long-for-one -i udp://127.0.0.1:0?carry=can")
        .wait()
        .failure("must fit one frame");
    twinlane("pub 8192 -i udp://127.0.0.1:0").wait().failure("8192");
    twinlane("sub 1 -i udp://127.0.0.1:0?colour=red").wait().failure("colour=red is not an option");
}
