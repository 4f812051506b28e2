//! An endpoint that the receiver can close at any moment.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::FabricError;
use super::endpoint::Endpoint;
use super::neighbours::Neighbour;
use super::outbound::Purpose;

/// It is never locked while a receiver is called, as that may close it.
#[derive(Default)]
pub struct Gate {
    endpoint: Mutex<Option<Neighbour<Purpose>>>,
    open: AtomicBool,
}

impl Gate {
    pub fn open(&self, endpoint: Neighbour<Purpose>) {
        *self.lock() = Some(endpoint);
        self.open.store(true, Ordering::Relaxed);
    }

    /// Once this returns, nothing that the peer has written or will write lands.
    pub fn close(&self) {
        *self.lock() = None;
        self.open.store(false, Ordering::Relaxed);
    }

    pub fn is_open(&self) -> bool {
        self.open.load(Ordering::Relaxed)
    }

    pub fn with<T>(
        &self,
        work: impl FnOnce(&mut Endpoint<Purpose>) -> Result<T, FabricError>,
    ) -> Result<T, FabricError> {
        work(self.lock().as_mut().ok_or(FabricError::Revoked)?)
    }

    fn lock(&self) -> MutexGuard<'_, Option<Neighbour<Purpose>>> {
        self.endpoint.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
