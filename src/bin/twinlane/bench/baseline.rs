//! The plain way: `writev` from one ring and `recv` into another, with default socket options.

use std::io::{self, IoSlice, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use socket2::SockRef;

use super::Work;
use super::measure::Run;
use crate::process;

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
        let (lone, mut commits, mut arrivals) = (depth == 1, Vec::new(), Vec::new());
        let run = thread::scope(|scope| {
            let receiving =
                scope.spawn(|| receive(receiver, target, lone.then_some(&mut arrivals)));
            Run::of(|| {
                let sent = send(sender, source, time, lone.then_some(&mut commits))?;
                process::join(receiving)?;
                Ok(sent)
            })
        })?;
        ensure!(source == target, "the copying loop changed the payload");
        Ok(run.with_latency(&commits, &arrivals))
    }
}

fn send(
    socket: &mut TcpStream,
    ring: &[Vec<u8>],
    time: Duration,
    mut commits: Option<&mut Vec<Instant>>,
) -> io::Result<u64> {
    let (started, mut sent) = (Instant::now(), 0);
    while sent < ring.len() as u64 || started.elapsed() < time {
        commits.iter_mut().for_each(|commits| commits.push(Instant::now()));
        let header = sent.to_le_bytes();
        let mut parts =
            &mut [IoSlice::new(&header), IoSlice::new(&ring[sent as usize % ring.len()])][..];
        while !parts.is_empty() {
            let written = socket.write_vectored(parts)?;
            IoSlice::advance_slices(&mut parts, written);
        }
        if commits.is_some() {
            socket.read_exact(&mut [0])?;
        }
        sent += 1;
    }
    socket.write_all(&STOP.to_le_bytes()).map(|()| sent)
}

fn receive(
    socket: &mut TcpStream,
    ring: &mut [Vec<u8>],
    mut arrivals: Option<&mut Vec<Instant>>,
) -> io::Result<()> {
    let mut header = [0; 8];
    loop {
        socket.read_exact(&mut header)?;
        match u64::from_le_bytes(header) {
            STOP => return Ok(()),
            index => socket.read_exact(&mut ring[index as usize % ring.len()])?,
        }
        if let Some(arrivals) = &mut arrivals {
            arrivals.push(Instant::now());
            socket.write_all(&[0])?;
        }
    }
}
