//! An endpoint with one peer: opening it, and making its connection.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::{mem, ptr};

use super::handle::Handle;
use super::info::{Info, Rules, socket_address};
use super::library::keeping_signals;
use super::memory::Memory;
use super::operations::Operations;
use super::turns::Turns;
use super::{FabricError, Provider, sys};
use crate::tcp;

/// No provider's names are longer, and a shorter one is padded with zeros.
const NAME_SIZE: usize = 256;

/// How many sends and writes, and how many receives, may be posted.
#[derive(Clone, Copy, Debug)]
pub struct Depths {
    pub tx: usize,
    pub rx: usize,
}

/// What has become of a connection.
#[derive(Debug)]
pub enum Event {
    /// A peer was accepted in place of any other. Receives can be posted.
    Accepted,
    Connected,
    Lost(FabricError),
}

/// It owns all that is posted or registered, so once it is dropped, no peer and no device touches
/// that memory. Each operation carries a `T`. Fields are in the order in which they must close.
pub struct Endpoint<T> {
    pub(super) active: Option<Handle<sys::EndpointTables>>,
    passive: Option<Handle<sys::PassiveTables>>,
    addresses: Option<Handle<*const sys::AvOps>>,
    pub(super) completions: Handle<*const sys::CqOps>,
    pub memory: Memory,
    events: Option<Handle<*const sys::EqOps>>,
    fabric: Handle<*const sys::FabricOps>,
    pub(super) operations: Operations<T>,
    pub(super) peer: u64,
    pub(super) turns: Option<Turns>,
    pub info: Info,
    pub rules: Rules,
}

impl<T> Endpoint<T> {
    /// Opens the queues, which make `set` readable if the provider's can.
    pub fn open(info: Info, depths: Depths, set: &Arc<OwnedFd>) -> Result<Self, FabricError> {
        let (library, connected) = (info.library, info.provider.is_connected());
        let wait_obj = if connected { sys::WAIT_FD } else { sys::WAIT_NONE };
        // A peer's writes complete here too, and it has no more of them than there are receives.
        let size = depths.tx + 2 * depths.rx;
        let mut queue =
            sys::CqAttr { size, format: sys::CQ_FORMAT_DATA, wait_obj, ..Default::default() };
        // SAFETY: each call gives the object that its type says, and locals close in reverse.
        unsafe {
            let fabric: Handle<*const sys::FabricOps> =
                Handle::new(library, "fi_fabric", |fabric| {
                    (library.fabric)(info.raw().fabric_attr, fabric, ptr::null_mut())
                })?;
            let (ops, mut attributes) =
                (&**fabric.tables(), sys::EqAttr { size: 16, wait_obj, ..Default::default() });
            let mut events = connected
                .then(|| fabric.open("fi_eq_open", ops.eq_open, &mut attributes))
                .transpose()?;
            let domain: Handle<sys::DomainTables> =
                fabric.open("fi_domain", ops.domain, info.as_ptr())?;
            let ops = &*domain.tables().ops;
            let mut completions = domain.open("fi_cq_open", ops.cq_open, &mut queue)?;
            let mut table = sys::AvAttr { count: 4, ..Default::default() };
            let addresses = (!connected)
                .then(|| domain.open("fi_av_open", ops.av_open, &mut table))
                .transpose()?;
            if let Some(events) = &mut events {
                events.watch(set)?;
                completions.watch(set)?;
            }
            let (memory, rules) = (Memory::new(domain, &info), info.rules());
            let (operations, peer) = (Operations::new(depths), sys::ADDR_UNSPEC);
            Ok(Self {
                active: None,
                passive: None,
                addresses,
                completions,
                memory,
                events,
                fabric,
                operations,
                peer,
                turns: None,
                info,
                rules,
            })
        }
    }

    /// Waits for a peer, and gives the name by which that reaches it.
    pub fn listen(&mut self) -> Result<Vec<u8>, FabricError> {
        let Some(events) = &self.events else {
            return self.activate(None).and_then(|()| self.name());
        };
        // SAFETY: as in `open`; the event queue closes last.
        unsafe {
            let open = (**self.fabric.tables()).passive_ep;
            let passive: Handle<sys::PassiveTables> =
                self.fabric.open("fi_passive_ep", open, self.info.as_ptr())?;
            passive.bind(events, 0)?;
            self.info.library.check("fi_listen", ((*passive.tables().cm).listen)(passive.fid()))?;
            self.passive = Some(passive);
        }
        self.name()
    }

    /// Makes `name` the peer. A connected endpoint then waits for [`Event::Connected`].
    pub fn connect(
        &mut self,
        name: &[u8],
        password: &[u8],
        via: Option<IpAddr>,
    ) -> Result<(), FabricError> {
        let format_fits = match (self.info.provider, socket_address(name)) {
            (Provider::Efa | Provider::Shm, _) => (1..NAME_SIZE).contains(&name.len()),
            (_, address) => address.is_some() && name.len() == self.info.source().len(),
        };
        if !format_fits {
            return Err(FabricError::Unsuitable(
                "the peer's address is not of the same kind as this end's".into(),
            ));
        }
        if self.events.is_some() {
            self.info.set_peer(name)?;
        }
        if self.active.is_none() {
            self.activate(None)?;
        }
        for socket in self.socket_address().into_iter().flat_map(super::socket::bound_to) {
            // The route and the system's congestion control will do, if they have to.
            let _ = tcp::tune(&socket).and(via.map_or(Ok(()), |via| tcp::leave_by(&socket, via)));
        }
        let (library, mut padded) = (self.info.library, [0; NAME_SIZE]);
        padded[..name.len()].copy_from_slice(name);
        // SAFETY: the name is as long as its format needs, and as a string, it ends.
        unsafe {
            if let Some(table) = &self.addresses {
                let insert = (**table.tables()).insert;
                let count =
                    insert(table.fid(), padded.as_ptr(), 1, &mut self.peer, 0, ptr::null_mut());
                library.check("fi_av_insert", if count == 0 { -libc::EINVAL } else { count })?;
            } else if let Some(active) = &self.active {
                let connect = (*active.tables().passive.cm).connect;
                library.check(
                    "fi_connect",
                    connect(
                        active.fid(),
                        self.info.raw().dest_addr,
                        password.as_ptr(),
                        password.len(),
                    ),
                )?;
            }
        }
        Ok(())
    }

    /// The name of the listening endpoint, or else of the active one.
    pub fn name(&self) -> Result<Vec<u8>, FabricError> {
        let active = self.active.as_ref().map(|active| (active.fid(), active.tables().passive.cm));
        let (object, ops) = self
            .passive
            .as_ref()
            .map(|passive| (passive.fid(), passive.tables().cm))
            .or(active)
            .ok_or(FabricError::Closed)?;
        let (mut name, mut len) = (vec![0; NAME_SIZE], NAME_SIZE);
        // SAFETY: there is room for `len` bytes.
        self.info.library.check("fi_getname", unsafe {
            ((*ops).getname)(object, name.as_mut_ptr(), &mut len)
        })?;
        name.truncate(len);
        Ok(name)
    }

    /// The next change of the connection. Only a peer that starts with `password` is accepted.
    pub fn event(&mut self, password: &[u8]) -> Result<Option<Event>, FabricError> {
        let (Some(events), library) = (&self.events, self.info.library) else { return Ok(None) };
        let (queue, ours) = (events.fid(), self.active.as_ref().map(Handle::fid));
        // SAFETY: zeros are valid for the entry. A request brings an info that is ours to free.
        unsafe {
            let (ops, mut kind, mut entry) = (&**events.tables(), 0, mem::zeroed::<sys::CmEntry>());
            loop {
                match (ops.read)(queue, &mut kind, &mut entry, size_of::<sys::CmEntry>(), 0) as i32
                {
                    result if result == -libc::EAGAIN => return Ok(None),
                    result if result == -sys::EAVAIL => {
                        let mut error = sys::EqError::default();
                        library
                            .check("fi_eq_readerr", (ops.readerr)(queue, &mut error, 0) as i32)?;
                        kind = 0;
                        if Some(error.fid) == ours.map(|ours| ours.addr()) {
                            return Ok(Some(Event::Lost(FabricError::Connect(
                                library.describe(error.err),
                            ))));
                        }
                    }
                    result => _ = library.check("fi_eq_read", result)?,
                }
                match kind {
                    sys::CONNECTED if Some(entry.fid) == ours => return Ok(Some(Event::Connected)),
                    sys::SHUTDOWN if Some(entry.fid) == ours => {
                        return Ok(Some(Event::Lost(FabricError::Closed)));
                    }
                    sys::CONNREQ => {
                        let request = Info::own(library, self.info.provider, entry.info)
                            .ok_or(FabricError::Garbage)?;
                        if entry.data.starts_with(password) {
                            return self.accept(&request).map(|()| Some(Event::Accepted));
                        }
                        if let Some(passive) = &self.passive {
                            ((*passive.tables().cm).reject)(
                                passive.fid(),
                                request.raw().handle,
                                ptr::null(),
                                0,
                            );
                        }
                    }
                    _ => {}
                }
            }
        }
    }

    /// Pays no more heed to connections, whose loss also shows as failed receives.
    pub fn stop_listening(&mut self) {
        self.passive = None;
        self.events.iter_mut().for_each(Handle::unwatch);
    }

    /// Removes the file of an shm endpoint whose only peer has it mapped, as a process that is killed
    /// would leave it behind.
    pub fn unlink(&self) {
        self.turns.iter().for_each(Turns::unlink);
        let name =
            self.name().ok().filter(|_| self.info.provider == Provider::Shm).unwrap_or_default();
        if let Some(file) =
            name.strip_prefix(b"fi_shm://").and_then(|file| CStr::from_bytes_until_nul(file).ok())
        {
            let _ = rustix::shm::unlink(&[b"/", file.to_bytes()].concat()[..]);
        }
    }

    /// Ends the connection, and drops all that is posted.
    pub fn disconnect(&mut self) {
        (self.active, self.turns) = (None, None);
        self.discard_completions();
        self.operations.clear();
    }

    /// Says whether the set will become readable for all that is still to come. If not, there is
    /// more to read first.
    pub fn prepare_to_wait(&self) -> bool {
        let events = self.events.as_ref().filter(|events| events.is_watched()).map(Handle::fid);
        let mut queues = [self.completions.fid(), events.unwrap_or_default()];
        // SAFETY: there are that many queues, each with a descriptor.
        self.completions.is_watched()
            && unsafe {
                ((**self.fabric.tables()).trywait)(
                    self.fabric.fid(),
                    queues.as_mut_ptr(),
                    1 + i32::from(events.is_some()),
                ) == 0
            }
    }

    fn socket_address(&self) -> Option<SocketAddr> {
        socket_address(&(self.info.provider == Provider::Tcp).then(|| self.name().ok())??)
    }

    fn accept(&mut self, request: &Info) -> Result<(), FabricError> {
        self.disconnect();
        self.activate(Some(request))?;
        let active = self.active.as_ref().ok_or(FabricError::Closed)?;
        // SAFETY: there is one byte of private data, which is what MXL sends.
        let result = unsafe { ((*active.tables().passive.cm).accept)(active.fid(), &0, 1) };
        self.info.library.check("fi_accept", result).map(drop)
    }

    fn activate(&mut self, request: Option<&Info>) -> Result<(), FabricError> {
        let (domain, info) = (&self.memory.domain, request.unwrap_or(&self.info));
        // SAFETY: as in `open`; an active endpoint closes before all else.
        self.active = Some(keeping_signals(|| unsafe {
            let active =
                domain.open("fi_endpoint", (*domain.tables().ops).endpoint, info.as_ptr())?;
            active.bind(&self.completions, sys::SEND | sys::RECV)?;
            self.events.iter().try_for_each(|events| active.bind(events, 0))?;
            self.addresses.iter().try_for_each(|table| active.bind(table, 0))?;
            active.enable().map(|()| active)
        })?);
        Ok(())
    }
}

impl<T> Drop for Endpoint<T> {
    fn drop(&mut self) {
        self.disconnect();
    }
}
