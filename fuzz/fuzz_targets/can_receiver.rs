#![no_main]

use arbitrary::Arbitrary;
use crc::{CRC_16_IBM_3740, Crc};
use twinlane_fuzz::receiver::{NODE, Script, pattern};

static CRC16: Crc<u16> = Crc::<u16>::new(&CRC_16_IBM_3740);

/// A fuzzer cannot guess a CRC, and seldom an identifier that is subscribed to.
#[derive(Arbitrary, Debug)]
enum Frame {
    Raw(Vec<u8>),
    Forged { stream: u8, tail: u8, len: u8 },
    Sound { stream: u8, transfer_id: u8, index: u8, stride: u8, len: u8 },
}

fn framed(stream: u8, data: &[u8], tail: u8) -> Vec<u8> {
    let (stream, node) = (u32::from(stream), u32::from(NODE) << 7);
    // A message, an anonymous one, a response and a request.
    let kind = [0, 1 << 24, 2 << 24 | node, 3 << 24 | node][stream as usize & 3];
    let id = (stream >> 5) << 26 | kind | stream >> 2 & 7;
    [&id.to_le_bytes(), data, &[tail]].concat()
}

libfuzzer_sys::fuzz_target!(|script: Script<Frame>| {
    script.run(|receiver, now, interface, memory, frame| {
        let bytes = match frame {
            Frame::Raw(bytes) => bytes,
            Frame::Forged { stream, tail, len } => framed(stream, &pattern(len), tail),
            Frame::Sound { stream, transfer_id, index, stride, len } => {
                let mut body = pattern(len);
                body.extend(CRC16.checksum(&body).to_be_bytes());
                let pieces: Vec<_> = body.chunks(usize::from(stride % 63) + 1).collect();
                let index = usize::from(index) % pieces.len();
                let flags = [index == 0, index + 1 == pieces.len(), index % 2 == 0];
                let flags = flags.into_iter().fold(0, |flags, set| flags << 1 | u8::from(set));
                framed(stream, pieces[index], flags << 5 | transfer_id & 31)
            }
        };
        receiver.can_frame(now, interface, &bytes, memory)
    });
});
