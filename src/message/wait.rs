//! Blocking, on a host.

use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec};
use twinlane_media::{Instant, Media};

use super::Node;

impl<M: Media, const INTERFACES: usize, const QUEUE: usize> Node<M, INTERFACES, QUEUE> {
    /// Sends what is queued, sleeps until there is work or for `timeout`, and then
    /// [polls](Self::poll), all by the system's clock. Returns the time of the poll.
    pub fn wait(&mut self, timeout: Duration) -> Instant {
        let now = Instant::now();
        self.flush(now);
        let timeout = timeout.min(self.poll_at() - now);
        if !timeout.is_zero() {
            let descriptors =
                self.interfaces.iter().filter_map(|interface| interface.leg.media().descriptor());
            let mut watched: heapless::Vec<_, INTERFACES> =
                descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
            // A signal only ends the sleep early.
            let _ = rustix::event::poll(&mut watched, Timespec::try_from(timeout).ok().as_ref());
        }
        let now = Instant::now();
        self.poll(now);
        now
    }
}
