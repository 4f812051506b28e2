//! Connecting, again and again.
//!
//! Attempts overlap: a new one starts often, so a path that returns is found quickly, and each
//! lasts long enough for a distant peer to answer.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::event::epoll::{self, EventData, EventFlags};
use socket2::{SockAddr, Socket, Type};

use super::Flavour;
use crate::Instant;

const INTERVAL: Duration = Duration::from_millis(100);
const MOST_ATTEMPTS: usize = 10;

/// Makes a socket leave from an address.
pub type Bind = fn(&Socket, IpAddr) -> io::Result<()>;

#[derive(Debug)]
pub struct Dialer {
    peer: SockAddr,
    via: Option<(IpAddr, Bind)>,
    attempts: VecDeque<Socket>,
    next_at: Instant,
}

impl Dialer {
    pub fn new(peer: SockAddr, via: Option<(IpAddr, Bind)>) -> Self {
        Self {
            peer,
            via,
            attempts: VecDeque::with_capacity(MOST_ATTEMPTS + 1),
            next_at: Instant(0),
        }
    }

    pub fn poll_at(&self) -> Instant {
        self.next_at
    }

    /// Returns a connected socket, or the failure of an attempt.
    pub fn poll(
        &mut self,
        now: Instant,
        flavour: Flavour,
        epoll: &OwnedFd,
    ) -> io::Result<Option<Socket>> {
        let mut failure = None;
        if now >= self.next_at {
            self.next_at = now + INTERVAL;
            failure = self.start(flavour, epoll).err();
        }
        for number in (0..self.attempts.len()).rev() {
            let overdue = number + MOST_ATTEMPTS < self.attempts.len();
            let outcome = match connected(&self.attempts[number]) {
                Ok(false) if overdue => Err(io::ErrorKind::TimedOut.into()),
                Ok(false) => continue,
                outcome => outcome,
            };
            let socket = self.attempts.remove(number);
            socket.iter().try_for_each(|socket| epoll::delete(epoll, socket))?;
            if outcome.is_ok() {
                self.attempts.drain(..).try_for_each(|socket| epoll::delete(epoll, &socket))?;
                return Ok(socket);
            }
            failure = outcome.err();
        }
        failure.map_or(Ok(None), Err)
    }

    fn start(&mut self, flavour: Flavour, epoll: &OwnedFd) -> io::Result<()> {
        let socket = Socket::new(self.peer.domain(), Type::STREAM.nonblocking(), None)?;
        (flavour.tune)(&socket)?;
        if let Some((address, bind)) = self.via {
            bind(&socket, address)?;
        }
        match socket.connect(&self.peer) {
            Err(error) if error.raw_os_error() != Some(libc::EINPROGRESS) => return Err(error),
            _ => epoll::add(epoll, &socket, EventData::new_u64(0), EventFlags::OUT)?,
        }
        self.attempts.push_back(socket);
        Ok(())
    }
}

fn connected(socket: &Socket) -> io::Result<bool> {
    if let Some(error) = socket.take_error()? {
        return Err(error);
    }
    let Ok(peer) = socket.peer_addr() else { return Ok(false) };
    // With nobody listening, TCP can be given the peer's own port and connect to itself.
    if peer.as_socket().is_some() && peer == socket.local_addr()? {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    Ok(true)
}
