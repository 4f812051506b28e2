#![no_main]

use twinlane::codec::Raw;
use twinlane_fuzz::codec::Journey;

libfuzzer_sys::fuzz_target!(|input: (Journey, &[u8])| {
    let (journey, value) = input;
    assert!(journey.encode::<Raw, _>(value, &[]).is_none_or(|bytes| bytes == value));
    for bytes in journey.paddings(value) {
        journey.decode::<Raw, [u8]>(&bytes, |payload| {
            assert!(payload.unwrap().bytes().eq(bytes.iter().copied()));
        });
    }
});
