//! A thread that makes and deletes rings, which takes too long to do between grains.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};

use rustix::event::{EventfdFlags, eventfd};

use crate::replicate::Error;
use crate::ring::{Domain, FlowDefinition, FlowError, FlowInfo, FlowWriter};

/// All that it takes to make a ring.
pub struct Order {
    pub definition: FlowDefinition,
    pub info: FlowInfo,
    pub route: Vec<u64>,
}

pub type Built = (uuid::Uuid, Result<FlowWriter, FlowError>);

enum Job {
    Build(Box<Order>),
    Release(Box<FlowWriter>),
}

/// Does its jobs in order, so a ring is gone before its successor is made.
pub struct Builder {
    pub domain: Domain,
    jobs: Option<mpsc::Sender<Job>>,
    built: mpsc::Receiver<Built>,
    /// Counts the rings that are ready to be taken.
    ready: Arc<OwnedFd>,
    thread: Option<JoinHandle<()>>,
}

impl Builder {
    pub fn new(domain: Domain) -> Result<Self, Error> {
        let ready = Arc::new(eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::SEMAPHORE)?);
        let ((jobs, queue), (results, built)) = (mpsc::channel(), mpsc::channel());
        let (own_domain, signal) = (domain.clone(), ready.clone());
        let work = move || {
            for job in queue {
                match job {
                    Job::Release(writer) => drop(writer),
                    Job::Build(order) => {
                        let writer =
                            own_domain.mirror_writer(&order.definition, &order.info, &order.route);
                        // Neither can fail before the builder has joined this thread.
                        let _ = results.send((order.info.id, writer));
                        let _ = rustix::io::write(&*signal, &1u64.to_ne_bytes());
                    }
                }
            }
        };
        let thread = thread::Builder::new()
            .name("twinlane-rings".into())
            .spawn(work)
            .map_err(Error::System)?;
        Ok(Self { domain, jobs: Some(jobs), built, ready, thread: Some(thread) })
    }

    pub fn build(&self, order: Order) {
        self.post(Job::Build(order.into()));
    }

    pub fn release(&self, writer: FlowWriter) {
        self.post(Job::Release(writer.into()));
    }

    /// Waits for the next ring that was ordered.
    pub fn take(&self) -> Option<Built> {
        rustix::io::retry_on_intr(|| rustix::io::read(&*self.ready, &mut [0; 8])).ok()?;
        self.built.recv().ok()
    }

    fn post(&self, job: Job) {
        // The thread ends only when `jobs` is dropped.
        let _ = self.jobs.as_ref().map(|jobs| jobs.send(job));
    }
}

/// Readable when `take` will not wait.
impl AsFd for Builder {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.ready.as_fd()
    }
}

impl Drop for Builder {
    fn drop(&mut self) {
        self.jobs = None;
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
