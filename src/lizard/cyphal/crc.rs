//! Cyphal's two CRCs. A host spends memory on speed, and firmware does not.

use crc::{CRC_16_IBM_3740, Crc, Table};

const TABLES: usize = if cfg!(feature = "std") { 16 } else { 1 };

/// CRC-16/CCITT-FALSE of nothing.
pub const CRC16_START: u16 = 0xffff;
/// CRC-32C of any bytes followed by their own.
pub const CRC32_RESIDUE: u32 = 0x4867_4bc7;

/// Extends a CRC-16/CCITT-FALSE. That of any bytes followed by their own is zero.
#[inline(always)]
pub fn crc16(so_far: u16, bytes: &[u8]) -> u16 {
    let (odd, blocks) = bytes.split_at(bytes.len() % TABLES);
    if odd.len() < 4 {
        return extend_crc16(so_far, bytes);
    }
    // The library takes a whole block in the time of four single bytes. From a start of zero,
    // leading zeros change nothing, and the CRC so far can be added to the first two bytes.
    let mut block = [0; TABLES];
    let end = &mut block[TABLES - odd.len()..];
    twinlane_memory::copy_short(end, odd);
    end[..2].copy_from_slice(&(u16::from_be_bytes([odd[0], odd[1]]) ^ so_far).to_be_bytes());
    let so_far = extend_crc16(0, &block);
    if blocks.is_empty() { so_far } else { extend_crc16(so_far, blocks) }
}

#[inline(always)]
fn extend_crc16(so_far: u16, bytes: &[u8]) -> u16 {
    static CRC: Crc<u16, Table<TABLES>> = Crc::<u16, Table<TABLES>>::new(&CRC_16_IBM_3740);
    let mut digest = CRC.digest_with_initial(so_far);
    digest.update(bytes);
    digest.finalize()
}

/// Extends a CRC-32C, which of nothing is zero.
#[cfg(feature = "std")]
#[inline]
pub fn crc32(so_far: u32, bytes: &[u8]) -> u32 {
    crc32c::crc32c_append(so_far, bytes)
}

/// Extends a CRC-32C, which of nothing is zero.
#[cfg(not(feature = "std"))]
pub fn crc32(so_far: u32, bytes: &[u8]) -> u32 {
    static CRC: Crc<u32> = Crc::<u32>::new(&crc::CRC_32_ISCSI);
    let mut digest = CRC.digest_with_initial((!so_far).reverse_bits());
    digest.update(bytes);
    digest.finalize()
}

/// The CRCs of a payload that its interfaces need.
#[derive(Clone, Copy, Debug)]
pub struct Checksums {
    pub(super) udp: Option<u32>,
    pub(super) can: Option<u16>,
}

impl Checksums {
    /// Of no bytes yet. CAN needs its CRC for a transfer of several frames, or an anonymous one.
    #[inline]
    pub fn new(udp: bool, can: bool) -> Self {
        Self { udp: udp.then_some(0), can: can.then_some(CRC16_START) }
    }

    /// Takes in the next bytes of the payload.
    #[inline(always)]
    pub fn update(&mut self, bytes: &[u8]) {
        (self.udp, self.can) =
            (self.udp.map(|crc| crc32(crc, bytes)), self.can.map(|crc| crc16(crc, bytes)));
    }
}
