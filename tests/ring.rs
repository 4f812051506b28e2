//! Domains, definitions, readers and writers.

mod common;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::Duration;

use common::*;
use serde_json::{Value, json};
use twinlane::ring::*;

const LONG: Duration = Duration::from_secs(20);

fn patch(scratch: &Scratch, flow: Uuid, file: &str, offset: u64, bytes: &[u8]) {
    File::options()
        .write(true)
        .open(scratch.file(flow, file))
        .unwrap()
        .write_all_at(bytes, offset)
        .unwrap();
}

/// Leaves a flow behind as a writer that was killed would.
fn abandon(scratch: &Scratch, writer: FlowWriter) -> Uuid {
    let id = writer.info().id;
    let other_writer = File::open(scratch.file(id, "data")).unwrap();
    other_writer.lock_shared().unwrap();
    drop(writer);
    id
}

#[test]
fn formats_have_the_geometry_that_mxl_gives_them() {
    let domain = Scratch::new();
    let plan = |preset| {
        domain.plan(&FlowDefinition::preset(preset).unwrap(), &WriterOptions::default()).unwrap()
    };
    let cases = [
        ("720p50", "50/1", [3456, 0], 720, 10),
        ("1080p59.94", "60000/1001", [5120, 0], 1080, 11),
        ("1080p50-alpha", "50/1", [5120, 2560], 1080, 10),
        ("1080i25", "50/1", [5120, 0], 540, 10),
        ("1080i29.97", "60000/1001", [5120, 0], 540, 11),
        ("2160p50", "50/1", [10_240, 0], 2160, 10),
        ("data", "50/1", [1, 0], 4096, 10),
        // MXL would make a ring of no slots.
        ("2x1p1", "1/1", [128, 0], 1, 2),
    ];
    for (preset, rate, slice_sizes, slices, length) in cases {
        let info = plan(preset);
        let expected = (
            rate.into(),
            Essence::Grains(GrainShape { slice_sizes, slices }),
            length,
            slices.into(),
        );
        assert_eq!(
            (info.rate.to_string(), info.essence, info.length, info.sync_hint),
            expected,
            "{preset}"
        );
    }
    assert_eq!((plan("audio2").length, plan("audio2").commit_hint), (19_456, 480));
    let endless = domain
        .clone()
        .with_history(Duration::from_secs(1000))
        .writer(&FlowDefinition::preset("data").unwrap());
    assert!(matches!(endless, Err(FlowError::TooLong { wanted: 50_000, .. })));
}

#[test]
fn a_wrong_definition_names_the_field() {
    let wrong = |preset, field: &str, value: Value| {
        let mut fields: Value =
            serde_json::from_str(FlowDefinition::preset(preset).unwrap().text()).unwrap();
        fields[field] = value;
        let error = FlowDefinition::parse(fields.to_string()).unwrap_err().to_string();
        assert!(error.contains(&format!("`{field}` must be")), "{error}");
    };
    wrong("720p50", "id", json!("7"));
    wrong("720p50", "label", json!(""));
    wrong("720p50", "format", json!("video"));
    wrong("720p50", "tags", json!({ "urn:x-nmos:tag:grouphint/v1.0": ["group:role:world"] }));
    wrong("720p50", "media_type", json!("video/raw"));
    wrong("720p50", "frame_width", json!(7681));
    wrong("720p50", "frame_width", json!("1920"));
    wrong("720p50", "frame_height", json!(10.5));
    wrong("720p50", "grain_rate", json!({ "numerator": 50, "denominator": 0 }));
    wrong("720p50", "grain_rate", json!({ "numerator": -50 }));
    wrong("1080i25", "frame_height", json!(1081));
    wrong("1080i25", "grain_rate", json!({ "numerator": 50 }));
    wrong("audio2", "bit_depth", json!(24));
    wrong("audio2", "channel_count", json!(0));
    wrong("audio2", "sample_rate", Value::Null);
    wrong("data", "media_type", json!("video/v210"));
    assert!(matches!(FlowDefinition::parse("[".repeat(9999)), Err(DefinitionError::Json(_))));
    assert!(matches!(
        FlowDefinition::parse(" ".repeat(MAX_DEFINITION_SIZE + 1)),
        Err(DefinitionError::TooLong)
    ));
    assert!(matches!(
        FlowDefinition::parse(b"{\"label\":\"\xe9\"}"),
        Err(DefinitionError::Encoding)
    ));
}

#[test]
fn a_definition_reads_the_same_however_it_was_saved() {
    let clean = FlowDefinition::preset("1080i25").unwrap();
    let id = clean.id().to_string();
    let saved = clean
        .text()
        .replace('\n', "\r\n")
        .replace(&id, &id.to_uppercase())
        .replace("1920", "1920.0");
    let utf16 = format!("\u{feff}{saved}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [format!("\u{feff}{saved}").into_bytes(), utf16] {
        let (definition, domain) = (FlowDefinition::parse(bytes).unwrap(), Scratch::new());
        assert_eq!(
            (definition.id(), definition.rate(), definition.essence()),
            (clean.id(), clean.rate(), clean.essence())
        );
        let _writer = domain.writer(&definition).unwrap();
        assert_eq!(fs::read_to_string(domain.file(clean.id(), "flow_def.json")).unwrap(), saved);
    }
}

#[test]
fn grains_are_too_early_then_readable_then_too_late() {
    let domain = Scratch::new();
    let mut writer = domain.preset(ALPHA);
    let reader = domain.reader(writer.info().id).unwrap();
    assert_eq!((reader.head(), reader.grain(0).unwrap_err()), (None, AccessError::TooEarly));
    commit(&mut writer, 100..103);
    commit_slices(&mut writer, 103, 0..40);
    assert_eq!(
        (reader.start(), reader.grain(103).unwrap_err()),
        (Some(100), AccessError::TooEarly)
    );
    assert_eq!((verify_grain(&reader, 102), verify_grain(&reader, 103)), (90, 40));
    assert_eq!(reader.samples(1, 1).unwrap_err(), AccessError::WrongKind);

    // MXL's reader would return the newer grain, both before and after it is committed.
    let (held, mut byte) = (reader.grain(100).unwrap(), [0]);
    assert_eq!(held.copy_to(writer.info().unit_size(), &mut byte), Err(AccessError::OutOfRange));
    writer.open_grain(110).unwrap();
    assert_eq!(
        (held.copy_to(0, &mut byte), reader.grain(100).err()),
        (Err(AccessError::TooLate), Some(AccessError::TooLate))
    );

    commit_slices(&mut writer, 110, 0..1);
    assert_eq!((verify_grain(&reader, 110), reader.start()), (1, Some(110)));
    assert!((103..110).all(|index| reader.grain(index).unwrap().is_invalid()));
    assert!(reader.grain(102).unwrap().is_whole());

    // What a writer skips after going back is invalid too, though the slots still have it.
    commit(&mut writer, 101..102);
    commit(&mut writer, 103..104);
    assert!(reader.grain(102).unwrap().is_invalid());
}

#[test]
fn the_traps_of_mxls_writer_do_not_fool_a_reader() {
    let domain = Scratch::new();
    let mut writer = domain.preset(VIDEO);
    let (id, reader) = (writer.info().id, domain.reader(writer.info().id).unwrap());
    commit(&mut writer, 100..110);
    assert!(reader.grain(109).is_ok());

    // It skips 110, opens 111 without clearing the slot, and is preempted after moving the head.
    patch(&domain, id, "grains/data.1", 8, &111u64.to_ne_bytes());
    patch(&domain, id, "data", 200, &111u64.to_ne_bytes());
    assert_eq!(reader.grain(111).unwrap_err(), AccessError::TooEarly);
    assert!(reader.grain(110).unwrap().is_invalid());
    patch(&domain, id, "grains/data.1", 26, &7u16.to_ne_bytes());
    patch(&domain, id, "data", 2056, &11u32.to_ne_bytes());
    assert_eq!(reader.wait_grain(111, 1, Duration::ZERO).unwrap().valid_slices(), 7);
}

#[test]
fn samples_wrap_and_a_gap_is_silence() {
    let domain = Scratch::new();
    let mut writer = domain.preset("audio3");
    let (info, reader) = (*writer.info(), domain.reader(writer.info().id).unwrap());
    let (first, capacity) = (u64::from(info.length) * 1000 - 700, u64::from(info.capacity()));
    commit(&mut writer, first..first + 1000);
    assert_eq!(
        (reader.start(), read_samples(&reader, first..first + 1000)),
        (Some(first), content(&info, first..first + 1000))
    );
    let [before, after] = reader.samples(first + 1000, 1000).unwrap().views(2).unwrap();
    assert_eq!((before.span().len(), after.span().len()), (700 * 4, 300 * 4));
    assert_eq!(reader.samples(first + 1001, 1).unwrap_err(), AccessError::TooEarly);
    assert_eq!(
        writer.write_samples(first + capacity * 2, &content(&info, 0..capacity + 1)),
        Err(AccessError::OutOfRange)
    );

    let (held, mut head) = (reader.samples(first + 1, 1).unwrap(), first + 1000);
    for gap in [1, capacity - 50, capacity * 2 + 3, 1 << 40] {
        (0..2).for_each(|_| {
            commit(
                &mut writer,
                head..{
                    head += capacity;
                    head
                },
            )
        });
        commit(&mut writer, head + gap..head + gap + 50);
        let silent = (head + gap + 50 - capacity).max(head)..head + gap;
        assert!(read_samples(&reader, silent).iter().all(|byte| *byte == 0), "{gap}");
        head += gap + 50;
    }
    assert_eq!(held.copy_to(&mut [0; 12]), Err(AccessError::TooLate));
}

#[test]
fn a_waiting_reader_wakes_for_a_commit_and_for_the_end_of_the_flow() {
    let domain = Scratch::new();
    let (mut video, mut audio) = (domain.preset(VIDEO), domain.preset("audio1"));
    let [grains, samples] = [&video, &audio].map(|writer| domain.reader(writer.info().id).unwrap());
    assert_eq!(
        grains.wait_grain(5, 1, Duration::from_millis(5)).unwrap_err(),
        AccessError::TooEarly
    );
    thread::scope(|scope| {
        scope.spawn(move || {
            thread::sleep(Duration::from_millis(20));
            commit(&mut video, 5..6);
            commit(&mut audio, 5..9);
            thread::sleep(Duration::from_millis(20));
        });
        assert!(grains.wait_grain(5, u16::MAX, LONG).unwrap().is_whole());
        assert_eq!(samples.wait_samples(9, 4, LONG).unwrap().size(), 16);
        assert_eq!(grains.wait_grain(6, 1, LONG).unwrap_err(), AccessError::Gone);
    });
    let _again = domain.writer(grains.definition()).unwrap();
    assert!(grains.is_gone() && !domain.reader(grains.info().id).unwrap().is_gone());
}

#[test]
fn a_writer_learns_that_somebody_reads() {
    let domain = Scratch::new();
    let mut writer = domain.preset("data");
    let reader = domain.reader(writer.info().id).unwrap();
    let (created, mut index) = (reader.last_read_time(), 0);
    eventually(|| {
        index += 1;
        commit(&mut writer, index..index + 1);
        reader.grain(index).unwrap();
        (reader.last_read_time() > created).then_some(())
    });
}

#[test]
fn a_live_flow_is_protected_and_a_dead_one_is_continued_replaced_or_collected() {
    let domain = Scratch::new();
    let (mut writer, live) = (domain.preset(VIDEO), domain.preset("data"));
    let definition = writer.definition().clone();
    commit(&mut writer, 1..2);
    let reader = domain.reader(definition.id()).unwrap();
    assert!(matches!(domain.writer(&definition), Err(FlowError::Conflict(_))));
    assert!(
        domain.is_active(definition.id()).unwrap() && domain.collect_garbage().unwrap().is_empty()
    );

    let id = abandon(&domain, writer);
    assert!(!domain.is_active(id).unwrap());
    let mut writer = domain.writer(&definition).unwrap();
    commit(&mut writer, 2..3);
    assert!(!reader.is_gone() && reader.grain(1).is_ok() && reader.grain(2).is_ok());

    abandon(&domain, writer);
    let writer = domain.writer(&FlowDefinition::preset_with_id("audio2", id).unwrap()).unwrap();
    assert!(reader.is_gone());

    abandon(&domain, writer);
    assert_eq!(
        (domain.collect_garbage().unwrap(), domain.flows().unwrap()),
        (vec![id], vec![live.info().id])
    );
    drop(live);
    assert_eq!(fs::read_dir(domain.path()).unwrap().count(), 1, "only options.json is left");
}

#[test]
fn a_damaged_flow_is_refused_with_the_cause() {
    let refusal = |preset, damage: &dyn Fn(&Scratch, Uuid)| {
        let domain = Scratch::new();
        let id = abandon(&domain, domain.preset(preset));
        damage(&domain, id);
        domain.reader(id).unwrap_err().to_string()
    };
    for (preset, file, len) in [
        (VIDEO, "data", 2063),
        (VIDEO, "grains/data.9", 9000),
        (VIDEO, "grains/data.0", 0),
        ("audio2", "channels", 4096),
    ] {
        let error = refusal(preset, &|domain, id| {
            File::options().write(true).open(domain.file(id, file)).unwrap().set_len(len).unwrap()
        });
        assert!(error.contains(&format!("{file} is damaged: it is truncated")), "{error}");
    }
    let words = [
        ("data", 0, 2, "version is 2"),
        ("data", 24, 4, "format is 4"),
        ("data", 32, 0, "rate is zero"),
        ("data", 136, 999, "do not make a grain"),
        ("data", 152, 0, "grain count is 0"),
        ("data", 152, u32::MAX, "grain count is 4294967295"),
        ("data", 152, 11, "data.10: No such file"),
        ("grains/data.3", 0, 9, "version is 9"),
        ("flow_def.json", 0, 0x2020_2020, "not valid JSON"),
    ];
    for (file, offset, value, cause) in words {
        let error =
            refusal(VIDEO, &|domain, id| patch(domain, id, file, offset, &value.to_ne_bytes()));
        assert!(error.contains(cause), "{error}");
    }
}
