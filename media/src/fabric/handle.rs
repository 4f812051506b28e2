//! Ownership of one of libfabric's objects.
#![allow(unsafe_code)]

use std::ffi::c_int;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;

use rustix::event::epoll::{self, EventData, EventFlags};

use super::library::Library;
use super::{FabricError, sys};

/// An object whose tables of operations are `T`. It must be dropped before those that it was opened
/// in or bound to.
pub struct Handle<T> {
    object: NonNull<sys::Object<T>>,
    library: &'static Library,
    /// Its descriptor, and the set that has it.
    watched: Option<(c_int, Arc<OwnedFd>)>,
}

// SAFETY: every domain is opened as thread-safe.
unsafe impl<T> Send for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    /// If `open` succeeds, it gives a new object with these tables.
    pub unsafe fn new(
        library: &'static Library,
        call: &'static str,
        open: impl FnOnce(*mut sys::Fid) -> c_int,
    ) -> Result<Self, FabricError> {
        let mut object = ptr::null_mut();
        library.check(call, open(&mut object))?;
        let object = NonNull::new(object.cast()).ok_or(rustix::io::Errno::NOMEM)?;
        Ok(Self { object, library, watched: None })
    }

    /// Opens an object in this one.
    ///
    /// # Safety
    /// `open` is an operation of this object that gives one with the tables `U`, and `attributes`
    /// are valid for it.
    pub unsafe fn open<A, U>(
        &self,
        call: &'static str,
        open: sys::Open<A>,
        attributes: *mut A,
    ) -> Result<Handle<U>, FabricError> {
        // SAFETY: by the contract.
        unsafe {
            Handle::new(self.library, call, |object| {
                open(self.fid(), attributes, object, ptr::null_mut())
            })
        }
    }

    pub fn fid(&self) -> sys::Fid {
        self.object.as_ptr().cast()
    }

    pub fn tables(&self) -> &T {
        // SAFETY: they live as long as the object, and do not change.
        unsafe { &(*self.object.as_ptr()).tables }
    }

    /// # Safety
    /// `other` outlives this.
    pub unsafe fn bind<U>(&self, other: &Handle<U>, flags: u64) -> Result<(), FabricError> {
        // SAFETY: by the contract.
        self.library
            .check("fi_bind", unsafe { (self.base().bind)(self.fid(), other.fid(), flags) })
            .map(drop)
    }

    pub fn enable(&self) -> Result<(), FabricError> {
        // SAFETY: the command takes no argument.
        let result = unsafe { (self.base().control)(self.fid(), sys::ENABLE, ptr::null_mut()) };
        self.library.check("fi_enable", result).map(drop)
    }

    /// Makes `set` readable when this queue is.
    ///
    /// # Safety
    /// The queue was opened to wait on a descriptor.
    pub unsafe fn watch(&mut self, set: &Arc<OwnedFd>) -> Result<(), FabricError> {
        let mut descriptor: c_int = -1;
        // SAFETY: for such a queue the command gives a descriptor that lives as long as it does.
        unsafe {
            let result =
                (self.base().control)(self.fid(), sys::GETWAIT, (&raw mut descriptor).cast());
            self.library.check("fi_control", result)?;
            epoll::add(
                set,
                BorrowedFd::borrow_raw(descriptor),
                EventData::new_u64(0),
                EventFlags::IN,
            )?;
        }
        self.watched = Some((descriptor, set.clone()));
        Ok(())
    }

    pub fn is_watched(&self) -> bool {
        self.watched.is_some()
    }

    pub fn unwatch(&mut self) {
        if let Some((descriptor, set)) = self.watched.take() {
            // SAFETY: the queue is still open.
            let _ = epoll::delete(&set, unsafe { BorrowedFd::borrow_raw(descriptor) });
        }
    }

    fn base(&self) -> &sys::BaseOps {
        // SAFETY: every object has this table.
        unsafe { &*(*self.object.as_ptr()).base }
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        self.unwatch();
        // SAFETY: it is not used again. One that is still in use refuses, and is leaked.
        unsafe { (self.base().close)(self.fid()) };
    }
}
