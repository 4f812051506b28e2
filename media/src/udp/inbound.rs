//! The receiving half.
//!
//! Nothing says beforehand whether a call brings one datagram or a run. So it fills a block the
//! size of one and then a large block, and a lone datagram pins only the first.

use std::io::{self, IoSliceMut};

use socket2::Socket;
use twinlane_memory::{Buffer, Pool, SizeClass};

use super::MAX_BYTES;
use super::sys::{self, Arrival};
use crate::{Counters, Receiver};

/// Puts the payload after a header of 24 bytes on a multiple of 16, where it can be used in place.
const LEAD: usize = 8;
const LARGE: usize = LEAD + MAX_BYTES + 128;
/// The datagrams after which one `poll` gives the other sockets their turn.
const BUDGET: usize = 64;
/// The arrivals that one call can take. When it takes fewer, the socket is known to be empty.
const PLACES: usize = 4;

#[derive(Debug, Default)]
struct Place {
    small: Option<Buffer>,
    large: Option<Buffer>,
}

#[derive(Debug)]
pub struct Inbound {
    pub memory: Pool,
    frame: usize,
    places: [Place; PLACES],
}

impl Inbound {
    pub fn new(frame: usize) -> io::Result<Self> {
        let small = SizeClass { size: LEAD + frame, count: ((8 << 20) / (LEAD + frame)).min(8192) };
        let memory = Pool::in_pages(&[small, SizeClass { size: LARGE, count: 256 }])?;
        Ok(Self { memory, frame, places: Default::default() })
    }

    pub fn read(
        &mut self,
        socket: &Socket,
        receiver: &mut dyn Receiver,
        counters: &mut Counters,
    ) -> io::Result<()> {
        let (mut datagrams, split) = (0, LEAD + self.frame);
        while datagrams < BUDGET {
            let mut room = self.places.each_mut().map(|place| place.room(&self.memory, split));
            let arrivals = sys::receive(socket, &mut room)?;
            for (place, arrival) in self.places.iter_mut().zip(&arrivals) {
                datagrams += arrival.len.div_ceil(arrival.size.max(1)).max(1);
                place.hand_over(*arrival, split, receiver, counters);
            }
            if !arrivals.is_full() {
                break;
            }
        }
        Ok(())
    }
}

impl Place {
    /// What there is no memory for is lost, as on a NIC. The pool counts that.
    fn room(&mut self, memory: &Pool, split: usize) -> [IoSliceMut<'_>; 2] {
        for (block, size) in [(&mut self.small, split), (&mut self.large, LARGE)] {
            if block.is_none() {
                *block = memory.buffer(size).ok();
            }
        }
        let small = self.small.as_mut().map_or(&mut [][..], |small| &mut small[LEAD..]);
        let large = self.large.as_mut().filter(|_| !small.is_empty());
        [small, large.map_or(&mut [][..], |large| &mut large[split..])].map(IoSliceMut::new)
    }

    fn hand_over(
        &mut self,
        Arrival { len, size }: Arrival,
        split: usize,
        receiver: &mut dyn Receiver,
        counters: &mut Counters,
    ) {
        let Some(small) = self.small.take_if(|_| len > 0 && size > 0) else { return };
        counters.bytes_received += len as u64;
        let (end, mut boundary) = (LEAD + len, LEAD + len);
        let large = self.large.take_if(|_| end > split).map(|mut large| {
            // The one datagram that lies in both blocks is made whole in the second.
            boundary = split - (split - LEAD) % size;
            large[boundary..split].copy_from_slice(&small[boundary..]);
            counters.bytes_copied += (split - boundary) as u64;
            large
        });
        small.share_out(LEAD..boundary, size, |datagram| receiver.frame(datagram));
        if let Some(large) = large {
            large.share_out(boundary..end, size, |datagram| receiver.frame(datagram));
        }
    }
}
