#![no_main]

use arbitrary::Arbitrary;
use rkyv::rancor::Failure;
use twinlane::codec::Rkyv;
use twinlane_fuzz::codec::Journey;

#[derive(Arbitrary, Debug, PartialEq, rkyv::Archive, rkyv::Serialize, rkyv::Deserialize)]
struct Value {
    flag: bool,
    wide: u128,
    names: Vec<String>,
    nested: Option<Box<(char, Vec<u16>)>>,
}

libfuzzer_sys::fuzz_target!(|input: (Journey, Value, &[u8])| {
    let (journey, value, noise) = input;
    let read = |archived: &ArchivedValue| rkyv::deserialize::<Value, Failure>(archived).unwrap();
    // Reading all of what validates shows whether it is sound.
    let survive = |bytes: &[u8]| journey.decode::<Rkyv, Value>(bytes, |value| _ = value.map(read));
    survive(noise);
    let Some(bytes) = journey.encode::<Rkyv, _>(&value, &[]) else {
        assert!(rkyv::to_bytes::<Failure>(&value).unwrap().len() + 5 > journey.room());
        return;
    };
    for bytes in journey.paddings(&bytes) {
        journey.decode::<Rkyv, Value>(&bytes, |decoded| assert_eq!(read(decoded.unwrap()), value));
    }
    // Only with a right trailer does noise reach the validator.
    survive(&[noise, &(noise.len() as u32).to_le_bytes(), &bytes[bytes.len() - 1..]].concat());
});
