//! Real essence, through the pipeline of the README.

mod common;

use std::io::Write;
use std::process::Command;

use common::Scratch;
use common::command::twinlane;

#[test]
#[ignore = "needs ffmpeg"]
fn v210_and_float_audio_come_out_identical() {
    let (here, there) = (Scratch::new(), Scratch::new());
    let receiver = twinlane(&format!(
        "receive --json --domain {} --leg tcp://127.0.0.1:0,tcp://127.0.0.1:0",
        there.text()
    ));
    let _sender = twinlane(&format!("send --domain {} --to {}", here.text(), receiver.legs()));
    let cases = [
        (
            "1080p25",
            "testsrc2=size=1920x1080:rate=25:duration=1 -c:v v210 -f rawvideo",
            25 * 5_529_600,
        ),
        (
            "720p50",
            "testsrc2=size=1280x720:rate=50:duration=1 -c:v v210 -f rawvideo",
            50 * 2_488_320,
        ),
        (
            "audio2",
            "aevalsrc=sin(2000*t)|random(0):sample_rate=48000:duration=1 -f f32le",
            48_000 * 8,
        ),
    ];
    for (preset, source, size) in cases {
        let made = Command::new("ffmpeg")
            .args(format!("-v error -f lavfi -i {source} -").split(' '))
            .output();
        let essence = made.expect("ffmpeg must be installed").stdout;
        assert_eq!(essence.len(), size);
        let reader = twinlane(&format!("read --domain {} --flow {preset}", there.text()));
        let mut writer = twinlane(&format!("write --domain {} --flow {preset}", here.text()));
        writer.input().write_all(&essence).unwrap();
        writer.wait().success();
        assert!(reader.wait().success().output == essence, "{preset} changed");
    }
}
