#![no_main]

use arbitrary::Arbitrary;
use serde::{Deserialize, Serialize};
use twinlane::codec::{Blob, Postcard};
use twinlane::memory::Shared;
use twinlane_fuzz::codec::Journey;

#[derive(Arbitrary, Debug, PartialEq, Serialize, Deserialize)]
enum Value {
    Unit,
    Numbers(i128, Option<u16>, bool),
    Text(char, Vec<String>),
}

/// Floats and strings are read in one piece, so they must be joined across fragments.
type Message = (Value, f32, Option<std::ffi::CString>, Vec<Vec<u8>>);

libfuzzer_sys::fuzz_target!(|input: (Journey, Value, f32, [Option<(u8, u8)>; 3], &[u8])| {
    let (journey, value, float, ranges, noise) = input;
    // As bytes, since a NaN is not equal to itself.
    let canonical = |message: Message| postcard::to_allocvec(&message).unwrap();
    let agree = |bytes: &[u8]| {
        let expected = postcard::from_bytes(bytes).ok().map(canonical);
        journey.decode::<Postcard, Message>(bytes, |decoded| {
            assert_eq!(decoded.map(canonical), expected);
        });
    };
    agree(noise);
    // Lengths lie on both sides of the least that is sent as a view.
    let blobs = [Shared::from_owner((0..=250).cycle().take(768).collect::<Vec<u8>>())];
    let slice = |(start, len): (u8, u8)| Blob(&blobs[0][start.into()..][..2 * usize::from(len)]);
    let parts: Vec<_> = ranges.into_iter().flatten().map(slice).collect();
    let message = (value, float, Some(c"name"), parts);
    let expected = postcard::to_allocvec(&message).unwrap();
    match journey.encode::<Postcard, _>(&message, &blobs) {
        Some(bytes) => assert_eq!(bytes, expected),
        None => assert!(expected.len() > journey.room()),
    }
    for bytes in journey.paddings(&expected) {
        journey.decode::<Postcard, Message>(&bytes, |decoded| {
            assert_eq!(canonical(decoded.unwrap()), expected);
        });
    }
});
