//! Posting sends, writes and receives on an endpoint, and reaping them.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::collections::VecDeque;
use std::ops::Range;

use twinlane_memory::{Buffer, Gather, MAX_VIEWS, Span};

use super::endpoint::{Depths, Endpoint};
use super::library::text;
use super::memory::{Remote, addresses};
use super::{FabricError, sys};

/// The most completions that one call reads.
pub const BATCH: usize = 64;

/// Bytes to send or write: those of `envelope`, with `views` inserted at `split`.
#[derive(Debug, Default)]
pub struct Parts {
    pub envelope: Option<Buffer>,
    pub split: usize,
    pub views: Gather,
}

impl Parts {
    fn spans(&self) -> impl Iterator<Item = Span<'_>> {
        let (before, after) = self.envelope.as_deref().unwrap_or_default().split_at(self.split);
        let views = self.views.views().iter().map(|view| view.span());
        [before.into()]
            .into_iter()
            .chain(views)
            .chain([after.into()])
            .filter(|span: &Span<'_>| !span.is_empty())
    }
}

/// Where parts go. What is `confirmed` completes only once it is there.
#[derive(Clone, Copy, Debug)]
pub enum Destination {
    /// To the peer's next receive.
    Message { confirmed: bool },
    Write {
        to: Remote,
        /// What the peer is told once the bytes are there.
        immediate: Option<u32>,

        confirmed: bool,
    },
}

#[derive(Debug)]
pub enum Completion<T> {
    Sent(T),
    /// In the order in which the buffers were posted.
    Received(Buffer),
    /// The peer has written, with this immediate value.
    Written(u32),
}

enum Operation<T> {
    Transmit(Parts, T),
    Receive { buffer: Buffer, filled: bool },
}

/// All that is posted.
pub struct Operations<T> {
    slots: Vec<Option<Operation<T>>>,
    /// Scratch space for the provider, whose address names a slot.
    contexts: Box<[UnsafeCell<[usize; 8]>]>,
    free: Vec<usize>,
    receives: VecDeque<usize>,
    depths: Depths,
}

impl<T> Operations<T> {
    pub fn new(depths: Depths) -> Self {
        let slots = 0..depths.tx + depths.rx;
        Self {
            slots: slots.clone().map(|_| None).collect(),
            contexts: slots.clone().map(|_| UnsafeCell::default()).collect(),
            free: slots.collect(),
            receives: VecDeque::with_capacity(depths.rx),
            depths,
        }
    }

    /// Spoils the messages that have not completed. On shm the peer reads them from here whenever it
    /// likes, and must not take what the memory holds by then.
    pub fn blank(&mut self) {
        for operation in self.slots.iter_mut().flatten() {
            if let Operation::Transmit(Parts { envelope: Some(envelope), .. }, _) = operation {
                envelope.fill(0);
            }
        }
    }

    /// Drops everything, once the endpoint is closed.
    pub fn clear(&mut self) {
        self.slots.fill_with(|| None);
        self.receives.clear();
        self.free.clear();
        self.free.extend(0..self.slots.len());
    }

    fn slot_of(&self, context: usize) -> Option<usize> {
        let slot = context.checked_sub(self.contexts.as_ptr().addr())? / size_of::<[usize; 8]>();
        self.slots.get(slot)?.as_ref().map(|_| slot)
    }

    fn take(&mut self, slot: usize) -> Option<Operation<T>> {
        self.free.push(slot);
        self.slots[slot].take()
    }
}

impl<T> Endpoint<T> {
    /// Sends and writes that have not completed.
    pub fn transmitting(&self) -> usize {
        self.operations.slots.len() - self.operations.free.len() - self.receiving()
    }

    /// Receives that have not been handed back.
    pub fn receiving(&self) -> usize {
        self.operations.receives.len()
    }

    pub fn can_transmit(&self) -> bool {
        self.transmitting() < self.operations.depths.tx
    }

    pub fn can_receive(&self) -> bool {
        self.active.is_some() && self.receiving() < self.operations.depths.rx
    }

    /// Whether anything that is posted is read from these addresses.
    pub fn is_reading(&self, range: &Range<usize>) -> bool {
        self.operations.slots.iter().flatten().any(|operation| {
            matches!(operation, Operation::Transmit(parts, _) if parts.spans().any(|span| range.contains(&addresses(span).start)))
        })
    }

    /// Posts `next`, and takes it, unless there is no room now.
    pub fn transmit(
        &mut self,
        next: &mut Option<(Parts, Destination, T)>,
    ) -> Result<bool, FabricError> {
        let (Some(active), Some(&slot), Some((parts, destination, _)), true) =
            (&self.active, self.operations.free.last(), &*next, self.can_transmit())
        else {
            return Ok(false);
        };
        let spans: heapless::Vec<_, { MAX_VIEWS + 2 }> = parts.spans().collect();
        let descriptors: Option<heapless::Vec<_, { MAX_VIEWS + 2 }>> =
            spans.iter().map(|span| self.memory.descriptor(*span)).collect();
        let descriptors =
            descriptors.filter(|_| spans.len() <= self.rules.gather).ok_or_else(|| {
                FabricError::Unsuitable(
                    "a payload is not registered, or is in too many pieces".into(),
                )
            })?;
        let (iov, desc, iov_count, addr) =
            (spans.as_ptr(), descriptors.as_ptr(), spans.len(), self.peer);
        let context = self.operations.contexts[slot].get().cast();
        let completion =
            |confirmed| sys::COMPLETION | if confirmed { sys::DELIVERY_COMPLETE } else { 0 };
        // SAFETY: spans are laid out as `iovec`. Their bytes and the context stay where they are
        // until the operation completes or the endpoint closes.
        let result = self.in_turn(|| unsafe {
            match *destination {
                Destination::Message { confirmed } => {
                    let message = sys::Msg { iov, desc, iov_count, addr, context, data: 0 };
                    ((*active.tables().msg).sendmsg)(active.fid(), &message, completion(confirmed))
                }
                Destination::Write { to, immediate, confirmed } => {
                    let len = spans.iter().map(|span| span.len()).sum();
                    let (rma_iov, data) = (
                        &sys::RmaIov { addr: to.address, len, key: to.key },
                        immediate.unwrap_or(0).into(),
                    );
                    let message = sys::MsgRma {
                        iov,
                        desc,
                        iov_count,
                        addr,
                        rma_iov,
                        rma_iov_count: 1,
                        context,
                        data,
                    };
                    // With neither flag, shm would write to the peer from here, past every key.
                    let flags = immediate
                        .map_or(completion(true), |_| completion(confirmed) | sys::REMOTE_CQ_DATA);
                    ((*active.tables().rma).writemsg)(active.fid(), &message, flags)
                }
            }
        });
        drop(spans);
        let posted = self.accepted("posting a transfer", result)?;
        if let Some((parts, _, tag)) = next.take_if(|_| posted) {
            self.operations.free.pop();
            self.operations.slots[slot] = Some(Operation::Transmit(parts, tag));
        }
        Ok(posted)
    }

    /// Posts a buffer of a pool that was added, and says whether there was room.
    pub fn receive(&mut self, mut buffer: Buffer) -> Result<bool, FabricError> {
        let (Some(active), Some(&slot), Some(desc), true) = (
            &self.active,
            self.operations.free.last(),
            self.memory.descriptor((*buffer).into()),
            self.can_receive(),
        ) else {
            return Ok(false);
        };
        let context = self.operations.contexts[slot].get().cast();
        // SAFETY: as in `transmit`; nothing looks at the buffer until then.
        let result = unsafe {
            ((*active.tables().msg).recv)(
                active.fid(),
                buffer.as_mut_ptr(),
                buffer.len(),
                desc,
                sys::ADDR_UNSPEC,
                context,
            )
        };
        let posted = self.accepted("fi_recv", result)?;
        if posted {
            self.operations.free.pop();
            self.operations.slots[slot] = Some(Operation::Receive { buffer, filled: false });
            self.operations.receives.push_back(slot);
        }
        Ok(posted)
    }

    /// Lets the provider work, and adds what has completed to `done`. Says whether anything had.
    pub fn reap(&mut self, done: &mut VecDeque<Completion<T>>) -> Result<bool, FabricError> {
        let mut entries = [sys::CqEntry::default(); BATCH];
        let count = self.read(&mut entries)?;
        for entry in &entries[..count] {
            let written = entry.flags & sys::REMOTE_WRITE != 0;
            if written && entry.flags & sys::REMOTE_CQ_DATA != 0 {
                done.push_back(Completion::Written(entry.data as u32));
            }
            let has_context = !written || self.rules.immediate_takes_receive;
            let Some(slot) = self.operations.slot_of(entry.context).filter(|_| has_context) else {
                continue;
            };
            if let (Some(Operation::Receive { buffer, filled }), false) =
                (&mut self.operations.slots[slot], written)
            {
                buffer.truncate(entry.len);
                *filled = true;
                continue;
            }
            match self.operations.take(slot) {
                Some(Operation::Transmit(_, tag)) => done.push_back(Completion::Sent(tag)),
                Some(Operation::Receive { buffer, .. }) => {
                    self.operations.receives.retain(|other| *other != slot);
                    self.receive(buffer)?;
                }
                None => {}
            }
        }
        let operations = &mut self.operations;
        while let Some(slot) = operations.receives.pop_front_if(|slot| {
            matches!(operations.slots[*slot], Some(Operation::Receive { filled: true, .. }))
        }) && let Some(Operation::Receive { buffer, .. }) = operations.take(slot)
        {
            done.push_back(Completion::Received(buffer));
        }
        Ok(count > 0)
    }

    /// Empties the queue of what a closed endpoint has left.
    pub(super) fn discard_completions(&mut self) {
        let mut entries = [sys::CqEntry::default(); BATCH];
        while matches!(self.read(&mut entries), Ok(1..) | Err(FabricError::Completion(_))) {}
    }

    fn read(&mut self, entries: &mut [sys::CqEntry]) -> Result<usize, FabricError> {
        let (queue, library) = (self.completions.fid(), self.info.library);
        // SAFETY: there is room for the entries and the words, and error data is used at once.
        unsafe {
            let ops = &**self.completions.tables();
            let count = self.in_turn(|| (ops.read)(queue, entries.as_mut_ptr(), entries.len()));
            if count != -(sys::EAVAIL as isize) {
                return Ok(if self.accepted("fi_cq_read", count)? { count as usize } else { 0 });
            }
            let (mut error, mut words) = (sys::CqError::default(), [0; 256]);
            library.check("fi_cq_readerr", (ops.readerr)(queue, &mut error, 0) as i32)?;
            let mut reason = library.describe(error.err);
            if error.err == libc::ECANCELED {
                // Nothing here cancels, and the tcp provider's detail is whatever `errno` last held.
                reason = "the connection has ended".into();
            } else if error.prov_errno != 0 {
                let detail = (ops.strerror)(
                    queue,
                    error.prov_errno,
                    error.err_data,
                    words.as_mut_ptr(),
                    words.len() - 1,
                );
                reason = format!("{reason} ({})", text(detail));
            }
            Err(FabricError::Completion(reason))
        }
    }

    /// Makes a call that takes a lock which the peer shares, or says to try again.
    fn in_turn(&self, call: impl FnOnce() -> isize) -> isize {
        match &self.turns {
            Some(turns) => turns.take(call).unwrap_or(-libc::EAGAIN as isize),
            None => call(),
        }
    }

    fn accepted(&self, call: &'static str, result: isize) -> Result<bool, FabricError> {
        match result as i32 {
            result if result == -libc::EAGAIN => Ok(false),
            result => self.info.library.check(call, result).map(|_| true),
        }
    }
}
