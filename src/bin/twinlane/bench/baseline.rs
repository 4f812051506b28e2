//! The plain way: `writev` from one ring and `recv` into another, with default socket options.

use std::io::{self, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use socket2::SockRef;

use super::Work;
use super::measure::Run;

/// A header that ends the run.
const STOP: u64 = u64::MAX;

pub struct Loop {
    sender: TcpStream,
    receiver: TcpStream,
    source: Vec<Vec<u8>>,
    target: Vec<Vec<u8>>,
}

impl Loop {
    pub fn new(work: &Work) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0")?;
        let sender = TcpStream::connect(listener.local_addr()?)?;
        let (receiver, _) = listener.accept()?;
        [&sender, &receiver].into_iter().try_for_each(|socket| socket.set_nodelay(true))?;
        let slots = (u64::from(work.info.length) / work.batch) as usize;
        let ring = |byte| vec![vec![byte; work.transfer_size()]; slots];
        Ok(Self { sender, receiver, source: ring(1), target: ring(2) })
    }

    pub fn name(&self) -> Result<String> {
        let name = SockRef::from(&self.sender).tcp_congestion()?;
        Ok(format!("copying loop ({})", String::from_utf8_lossy(&name).trim_end_matches('\0')))
    }

    /// At a `depth` of one, each transfer is acknowledged. At any other, TCP alone sets the pace.
    pub fn run(&mut self, depth: u64, time: Duration) -> Result<Run> {
        let Self { sender, receiver, source, target } = self;
        let slots = source.len() as u64;
        let run = Run::of(|| {
            thread::scope(|scope| {
                let receiving = scope.spawn(|| -> io::Result<Vec<Instant>> {
                    let (mut header, mut arrivals) = ([0; 8], Vec::new());
                    loop {
                        receiver.read_exact(&mut header)?;
                        let index = u64::from_le_bytes(header);
                        if index == STOP {
                            return Ok(arrivals);
                        }
                        receiver.read_exact(&mut target[(index % slots) as usize])?;
                        if depth == 1 {
                            arrivals.push(Instant::now());
                            receiver.write_all(&[0])?;
                        }
                    }
                });
                let (started, mut sent, mut commits) = (Instant::now(), 0, Vec::new());
                while sent < slots || started.elapsed() < time {
                    commits.extend((depth == 1).then(Instant::now));
                    let header = sent.to_le_bytes();
                    let mut parts = &mut [
                        IoSlice::new(&header),
                        IoSlice::new(&source[(sent % slots) as usize]),
                    ][..];
                    while !parts.is_empty() {
                        let written = sender.write_vectored(parts)?;
                        IoSlice::advance_slices(&mut parts, written);
                    }
                    if depth == 1 {
                        sender.read_exact(&mut [0])?;
                    }
                    sent += 1;
                }
                sender.write_all(&STOP.to_le_bytes())?;
                let arrivals =
                    receiving.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
                Ok((
                    sent,
                    arrivals
                        .iter()
                        .zip(commits)
                        .map(|(arrival, commit)| *arrival - commit)
                        .collect(),
                ))
            })
        })?;
        ensure!(source == target, "the copying loop changed the payload");
        Ok(run)
    }
}
