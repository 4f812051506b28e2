//! The plain way over UDP: one call for each datagram at each end, at an MTU of 1500.

use std::io::{self, IoSlice};
use std::net::UdpSocket;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use socket2::SockRef;

use super::Work;
use super::measure::Run;
use crate::process;

const DATAGRAM: usize = 1472;
/// The offset in the ring.
const HEADER: usize = 8;

pub struct Loop {
    sender: UdpSocket,
    receiver: UdpSocket,
    source: Vec<u8>,
    target: Vec<u8>,
    transfer: usize,
}

impl Loop {
    pub fn new(work: &Work) -> Result<Self> {
        let (sender, receiver) = (UdpSocket::bind("127.0.0.1:0")?, UdpSocket::bind("127.0.0.1:0")?);
        sender.connect(receiver.local_addr()?)?;
        SockRef::from(&receiver).set_recv_buffer_size(4 << 20)?;
        receiver.set_read_timeout(Some(Duration::from_millis(2)))?;
        let transfer = work.transfer_size();
        let size = (u64::from(work.info.length) / work.batch) as usize * transfer;
        Ok(Self { sender, receiver, source: vec![1; size], target: vec![2; size], transfer })
    }

    /// Counts the transfers' worth of bytes that arrive, in whatever state. At a `depth` of one,
    /// each transfer is waited for, unless some of it is lost.
    pub fn run(&mut self, depth: u64, time: Duration) -> Result<Run> {
        let Self { sender, receiver, source, target, transfer } = self;
        let (done, received, transfer) = (AtomicBool::new(false), AtomicU64::new(0), *transfer);
        let (mut commits, mut arrivals, started) = (Vec::new(), Vec::new(), Instant::now());
        let run = thread::scope(|scope| {
            let receiving = scope.spawn(|| receive(receiver, target, &received, &done));
            Run::of(|| {
                let sent = (0..source.len())
                    .step_by(transfer)
                    .cycle()
                    .take_while(|_| started.elapsed() < time)
                    .try_for_each(|start| {
                        let (committed, before) = (Instant::now(), received.load(Relaxed));
                        send(sender, &source[start..start + transfer], start)?;
                        if depth == 1 {
                            while received.load(Relaxed) < before + transfer as u64
                                && committed.elapsed() < time
                            {
                                thread::yield_now();
                            }
                            commits.push(committed);
                            arrivals.push(Instant::now());
                        }
                        io::Result::Ok(())
                    });
                done.store(true, Relaxed);
                process::join(receiving).and(sent)?;
                Ok((received.load(Relaxed) / transfer as u64).max(1))
            })
        })?;
        ensure!(target.contains(&1), "the datagram loop delivered nothing");
        Ok(run.with_latency(&commits, &arrivals))
    }
}

fn send(socket: &UdpSocket, transfer: &[u8], start: usize) -> io::Result<()> {
    let socket = SockRef::from(socket);
    transfer
        .chunks(DATAGRAM - HEADER)
        .zip((start as u64..).step_by(DATAGRAM - HEADER))
        .try_for_each(|(piece, offset)| {
            socket
                .send_vectored(&[IoSlice::new(&offset.to_le_bytes()), IoSlice::new(piece)])
                .map(drop)
        })
}

fn receive(
    socket: &UdpSocket,
    ring: &mut [u8],
    received: &AtomicU64,
    done: &AtomicBool,
) -> io::Result<()> {
    let mut datagram = [0; DATAGRAM];
    loop {
        let len = match socket.recv(&mut datagram) {
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            Err(_) if done.load(Relaxed) => return Ok(()),
            other => other.unwrap_or(0),
        };
        if let Some((offset, piece)) = datagram[..len].split_first_chunk()
            && let Some(place) = ring
                .get_mut(u64::from_le_bytes(*offset) as usize..)
                .and_then(|rest| rest.get_mut(..piece.len()))
        {
            place.copy_from_slice(piece);
            received.fetch_add(piece.len() as u64, Relaxed);
        }
    }
}
