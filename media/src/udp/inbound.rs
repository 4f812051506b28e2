//! The receiving half.
//!
//! Nothing says beforehand whether a call brings one datagram or a run. So it fills a block the
//! size of one and then a large block, and a lone datagram pins only the first.

use std::io::{self, IoSliceMut};

use socket2::Socket;
use twinlane_memory::{Buffer, Pool, SizeClass};

use super::{MAX_BYTES, sys};
use crate::{Counters, Receiver};

/// Puts the payload after a header of 24 bytes on a multiple of 16, where it can be used in place.
const LEAD: usize = 8;
/// The datagrams after which one `poll` gives the other sockets their turn.
const BUDGET: usize = 64;

#[derive(Debug)]
pub struct Inbound {
    pub memory: Pool,
    frame: usize,
    small: Option<Buffer>,
    large: Option<Buffer>,
}

impl Inbound {
    pub fn new(frame: usize) -> io::Result<Self> {
        let small = SizeClass { size: LEAD + frame, count: ((8 << 20) / (LEAD + frame)).min(8192) };
        let memory =
            Pool::in_pages(&[small, SizeClass { size: LEAD + MAX_BYTES + 128, count: 256 }])?;
        Ok(Self { memory, frame, small: None, large: None })
    }

    pub fn read(
        &mut self,
        socket: &Socket,
        receiver: &mut dyn Receiver,
        counters: &mut Counters,
    ) -> io::Result<()> {
        let (mut datagrams, split) = (0, LEAD + self.frame);
        while datagrams < BUDGET {
            self.small = self.small.take().or_else(|| self.memory.buffer(split).ok());
            self.large =
                self.large.take().or_else(|| self.memory.buffer(LEAD + MAX_BYTES + 128).ok());
            // What there is no memory for is lost, as on a NIC. The pool counts that.
            let small = self.small.as_mut().map_or(&mut [][..], |small| &mut small[LEAD..]);
            let large = self
                .large
                .as_mut()
                .filter(|_| !small.is_empty())
                .map_or(&mut [][..], |large| &mut large[split..]);

            let Some((len, size)) =
                sys::receive(socket, &mut [IoSliceMut::new(small), IoSliceMut::new(large)])?
            else {
                break;
            };
            datagrams += len.div_ceil(size.max(1)).max(1);
            let Some(small) = self.small.take_if(|_| len > 0 && size > 0).map(Buffer::freeze)
            else {
                continue;
            };
            counters.bytes_received += len as u64;
            let large = self.large.take_if(|_| len > self.frame).map(|mut large| {
                // The one datagram that lies in both blocks is made whole in the second.
                let start = split - self.frame % size;
                large[start..split].copy_from_slice(&small[start..]);
                counters.bytes_copied += (split - start) as u64;
                large.freeze()
            });
            let ends =
                (LEAD..LEAD + len).step_by(size).map(|start| start..(start + size).min(LEAD + len));
            for datagram in ends {
                receiver.frame(
                    large
                        .as_ref()
                        .filter(|_| datagram.end > split)
                        .unwrap_or(&small)
                        .slice(datagram),
                );
            }
        }
        Ok(())
    }
}
