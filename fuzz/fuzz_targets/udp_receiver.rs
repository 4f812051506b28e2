#![no_main]

use arbitrary::Arbitrary;
use crc::{CRC_16_IBM_3740, CRC_32_ISCSI, Crc};
use twinlane::lizard::cyphal::udp::Header;
use twinlane::message::{Metadata, Priority};
use twinlane_fuzz::receiver::{NODE, PORTS, Script, pattern};

static CRC16: Crc<u16> = Crc::<u16>::new(&CRC_16_IBM_3740);
static CRC32: Crc<u32> = Crc::<u32>::new(&CRC_32_ISCSI);

/// A fuzzer cannot guess a CRC, so most kinds come with theirs.
#[derive(Arbitrary, Debug)]
enum Datagram {
    Raw(Vec<u8>),
    Sealed([u8; 22], Vec<u8>),
    Forged { stream: u8, index: u32, is_last: bool, len: u8 },
    Sound { stream: u8, index: u8, stride: u8, len: u8 },
}

fn framed(stream: u8, index: u32, is_last: bool, body: &[u8]) -> Vec<u8> {
    let port = usize::from(stream & 3) % 3;
    let metadata = Metadata {
        port: PORTS[port],
        priority: Priority::Nominal,
        source: [Some(2), Some(3), Some(4), None][usize::from(stream >> 2 & 3)],
        destination: (port > 0).then_some(NODE),
        transfer_id: (stream >> 4).into(),
    };
    [&Header { metadata, index, is_last }.encode(), body].concat()
}

libfuzzer_sys::fuzz_target!(|script: Script<Datagram>| {
    script.run(|receiver, now, interface, memory, datagram| {
        let bytes = match datagram {
            Datagram::Raw(bytes) => bytes,
            Datagram::Sealed(header, body) => {
                [&header[..], &CRC16.checksum(&header).to_be_bytes(), &body].concat()
            }
            Datagram::Forged { stream, index, is_last, len } => {
                framed(stream, index >> 1, is_last, &pattern(len))
            }
            Datagram::Sound { stream, index, stride, len } => {
                let mut body = pattern(len);
                body.extend(CRC32.checksum(&body).to_le_bytes());
                let pieces: Vec<_> = body.chunks(usize::from(stride) + 1).collect();
                let index = usize::from(index) % pieces.len();
                framed(stream, index as u32, index + 1 == pieces.len(), pieces[index])
            }
        };
        receiver.datagram(now, interface, memory.copy_of(&bytes).ok()?.freeze())
    });
});
