//! Endpoints of shm whose peer is in the same process.
//!
//! The provider lets such a peer use an endpoint's own mapping and buffers, and it crashes once
//! those are gone. So they close together. One that is never polled again takes no write.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use super::Provider;
use super::endpoint::Endpoint;

/// The endpoints that wait for their neighbours.
type Group = Mutex<Vec<Box<dyn Send>>>;

static LISTENING: Mutex<Vec<(Vec<u8>, Weak<Group>)>> = Mutex::new(Vec::new());

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// The name by which to reach a peer that will also send, with this `library` version.
///
/// libfabric 2.6 finds a neighbour by its name, and then omits to note where that is mapped. So the
/// end that spoke first crashes on a long message. With a slash before it, the name is of the same
/// file, but is not found: each end then maps the other and introduces itself, as to another process.
pub fn alias(name: &[u8], library: u32) -> Vec<u8> {
    let here = format!("{}:", std::process::id());
    match name.strip_prefix(b"fi_shm://") {
        Some(file) if library >> 16 >= 2 && file.starts_with(here.as_bytes()) => {
            [b"fi_shm:///", file].concat()
        }
        _ => name.into(),
    }
}

/// An endpoint that closes when it is dropped, or else with the last of its neighbours.
pub struct Neighbour<T: Send + 'static> {
    endpoint: Option<Endpoint<T>>,
    group: Arc<Group>,
}

impl<T: Send + 'static> Neighbour<T> {
    pub fn new(endpoint: Endpoint<T>) -> Self {
        Self { endpoint: Some(endpoint), group: Arc::default() }
    }

    /// Notes the name that it listens under.
    pub fn announce(&self, name: &[u8]) {
        let mut listening = lock(&LISTENING);
        listening.retain(|(_, group)| group.strong_count() > 0);
        listening.extend(
            (self.info.provider == Provider::Shm)
                .then(|| (name.into(), Arc::downgrade(&self.group))),
        );
    }

    /// Notes the name that it is about to connect to.
    pub fn approach(&mut self, name: &[u8]) {
        if let Some(group) = lock(&LISTENING)
            .iter()
            .filter(|(known, _)| known == name)
            .find_map(|(_, group)| group.upgrade())
        {
            self.group = group;
        }
    }
}

impl<T: Send + 'static> Deref for Neighbour<T> {
    type Target = Endpoint<T>;

    fn deref(&self) -> &Endpoint<T> {
        self.endpoint.as_ref().expect("it is taken only on drop")
    }
}

impl<T: Send + 'static> DerefMut for Neighbour<T> {
    fn deref_mut(&mut self) -> &mut Endpoint<T> {
        self.endpoint.as_mut().expect("it is taken only on drop")
    }
}

impl<T: Send + 'static> Drop for Neighbour<T> {
    fn drop(&mut self) {
        if let Some(mut endpoint) = self.endpoint.take() {
            if endpoint.info.provider == Provider::Shm {
                endpoint.operations.blank();
            }
            lock(&self.group).push(Box::new(endpoint));
        }
    }
}
