#![no_main]

use canadensis_data_types::uavcan::file::write_1_1;
use canadensis_data_types::uavcan::node::{get_info_1_0, heartbeat_1_0, port};
use canadensis_encoding::{Deserialize, Serialize};
use twinlane::codec::Dsdl;
use twinlane_fuzz::codec::Journey;

/// Generated types can be neither made up nor compared, so values come from noise and are
/// compared as bytes.
fn check<T: Serialize + Deserialize + 'static>(journey: &Journey, noise: &[u8]) {
    let encode = |value: T| journey.encode::<Dsdl, T>(&value, &[]);
    let recode = |bytes: &[u8]| {
        let mut decoded = None;
        journey.decode::<Dsdl, T>(bytes, |value| decoded = value);
        decoded.map(encode)
    };
    let expected = T::deserialize_from_bytes(noise).ok().map(encode);
    assert_eq!(recode(noise), expected);
    let Some(Some(bytes)) = &expected else { return };
    for bytes in journey.paddings(bytes) {
        assert_eq!(recode(&bytes), expected);
    }
}

libfuzzer_sys::fuzz_target!(|input: (u8, Journey, &[u8])| {
    let (kind, journey, noise) = input;
    // No type with a variable bit array: the codec catches canadensis's panic, but libFuzzer aborts.
    let checks = [
        check::<heartbeat_1_0::Heartbeat>,
        check::<get_info_1_0::GetInfoResponse>,
        check::<write_1_1::WriteRequest>,
        check::<port::list_1_0::List>,
    ];
    checks[usize::from(kind) % checks.len()](&journey, noise);
});
