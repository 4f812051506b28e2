//! Finding providers and their devices.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ptr::{self, NonNull};

use super::library::{Library, keeping_signals, text};
use super::{FabricError, Provider, sys};

/// What one provider can do on one address.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Device {
    /// The provider.
    pub provider: Provider,
    /// The name of libfabric's domain, such as a network interface or an RDMA device.
    pub name: String,
    /// Its address, if that is an IP address.
    pub address: Option<IpAddr>,
    /// Whether it has a link, if the provider tells.
    pub up: Option<bool>,
    /// Its MTU, likewise.
    pub mtu: Option<usize>,
    /// Its speed in bit/s, likewise.
    pub speed: Option<usize>,
    /// The most bytes in one operation.
    pub max_message_size: usize,
    /// Whether it can write to a peer's memory and say so.
    pub remote_write: bool,
}

/// Lists the devices of these providers in turn, and fails if there is none.
pub fn devices(providers: &[Provider], query: &Query<'_>) -> Result<Vec<Device>, FabricError> {
    let mut devices = Vec::new();
    for provider in providers {
        for device in Info::query(*provider, query)?.iter().map(Info::device) {
            if !devices.contains(&device) {
                devices.push(device);
            }
        }
    }
    if devices.is_empty() { Err(query.failure(providers)) } else { Ok(devices) }
}

/// The local end that is wanted.
#[derive(Clone, Copy, Debug, Default)]
pub struct Query<'a> {
    /// An IP address, or for shm, a name.
    pub node: Option<&'a str>,
    /// A port, or for shm, a name.
    pub service: Option<&'a str>,
    /// The name of a [`Device`].
    pub device: Option<&'a str>,
}

impl Query<'_> {
    pub(super) fn failure(&self, providers: &[Provider]) -> FabricError {
        let wanted: Vec<_> = providers.iter().map(|provider| provider.name()).collect();
        let place =
            self.device.or(self.node).map_or("on this host".into(), |place| format!("on {place}"));
        FabricError::NoProvider { wanted: wanted.join(" or "), place }
    }
}

/// One way to open an endpoint, which libfabric has described.
pub struct Info {
    pub library: &'static Library,
    pub provider: Provider,
    raw: NonNull<sys::Info>,
}

// SAFETY: it is plain data that belongs to this value.
unsafe impl Send for Info {}

/// What a provider asks of its users.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub local_registration: bool,
    pub virtual_addresses: bool,
    pub key_bytes: usize,
    pub gather: usize,
    pub max_message_size: usize,
    pub remote_write: bool,
    pub immediate_takes_receive: bool,
    pub tx_depth: usize,
    pub rx_depth: usize,
    pub address_format: u32,
}

impl Info {
    /// The first way that `provider` has.
    pub fn find(provider: Provider, query: &Query<'_>) -> Result<Self, FabricError> {
        Self::query(provider, query)?.into_iter().next().ok_or_else(|| query.failure(&[provider]))
    }

    /// All ways, with remote writes if any has them.
    pub fn query(provider: Provider, query: &Query<'_>) -> Result<Vec<Self>, FabricError> {
        let messages = sys::MSG | sys::SEND | sys::RECV;
        let found =
            Self::with_caps(provider, query, messages | sys::RMA | sys::WRITE | sys::REMOTE_WRITE)?;
        let mut found =
            if found.is_empty() { Self::with_caps(provider, query, messages)? } else { found };
        found.retain(|info| query.device.is_none_or(|name| name == info.device().name));
        Ok(found)
    }

    fn with_caps(
        provider: Provider,
        query: &Query<'_>,
        caps: u64,
    ) -> Result<Vec<Self>, FabricError> {
        let library = Library::get()?;
        let c_string =
            |text: &str| CString::new(text).map_err(|error| FabricError::Io(error.into()));
        let (node, service) =
            (query.node.map(c_string).transpose()?, query.service.map(c_string).transpose()?);
        let pointer =
            |text: &Option<CString>| text.as_ref().map_or(ptr::null(), |text| text.as_ptr());
        let flags = if node.is_some() || service.is_some() { sys::SOURCE } else { 0 };
        // SAFETY: a copy of nothing has all its attributes, zeroed, and frees its strings. What
        // `getinfo` gives is a list, each entry of which can be freed once it is unlinked.
        unsafe {
            let hints = Self::own(library, provider, (library.dupinfo)(ptr::null()))
                .ok_or(rustix::io::Errno::NOMEM)?;
            let raw = &mut *hints.as_ptr();
            (raw.caps, raw.mode) = (caps, sys::CONTEXT | sys::CONTEXT2 | sys::RX_CQ_DATA);
            ((*raw.tx_attr).msg_order, (*raw.rx_attr).msg_order) = (sys::ORDER_SAS, sys::ORDER_SAS);
            (*raw.ep_attr).kind = if provider.is_connected() { sys::EP_MSG } else { sys::EP_RDM };
            (*raw.domain_attr).threading = sys::THREAD_SAFE;
            (*raw.domain_attr).mr_mode =
                sys::MR_LOCAL | sys::MR_VIRT_ADDR | sys::MR_ALLOCATED | sys::MR_PROV_KEY;
            (*raw.fabric_attr).prov_name = libc::strdup(c_string(provider.name())?.as_ptr());
            let (mut next, mut found) = (ptr::null_mut(), Vec::new());
            let result = keeping_signals(|| {
                (library.getinfo)(
                    sys::API_VERSION,
                    pointer(&node),
                    pointer(&service),
                    flags,
                    raw,
                    &mut next,
                )
            });
            if result != -libc::ENODATA {
                library.check("fi_getinfo", result)?;
            }
            while let Some(info) = Self::own(library, provider, next) {
                next = ptr::replace(&raw mut (*info.as_ptr()).next, ptr::null_mut());
                // Not those that are layered over it.
                if text((*info.raw().fabric_attr).prov_name) == provider.name() {
                    found.push(info);
                }
            }
            Ok(found)
        }
    }

    /// # Safety
    /// `raw` is null, or from `library`, and nothing else frees it.
    pub unsafe fn own(
        library: &'static Library,
        provider: Provider,
        raw: *mut sys::Info,
    ) -> Option<Self> {
        NonNull::new(raw).map(|raw| Self { library, provider, raw })
    }

    pub fn as_ptr(&self) -> *mut sys::Info {
        self.raw.as_ptr()
    }

    pub fn raw(&self) -> &sys::Info {
        // SAFETY: it lives as long as `self`.
        unsafe { self.raw.as_ref() }
    }

    /// Names the peer of the endpoints that are opened with this. Verbs needs that in advance.
    pub fn set_peer(&mut self, name: &[u8]) -> Result<(), FabricError> {
        // SAFETY: the address is freed with `free`, and the new one is long enough.
        unsafe {
            let (raw, copy) = (
                self.raw.as_mut(),
                NonNull::new(libc::malloc(name.len())).ok_or(rustix::io::Errno::NOMEM)?,
            );
            copy.cast::<u8>().copy_from(NonNull::from(name).cast(), name.len());
            libc::free(std::mem::replace(&mut raw.dest_addr, copy.as_ptr()));
            raw.dest_addrlen = name.len();
        }
        Ok(())
    }

    pub fn rules(&self) -> Rules {
        let raw = self.raw();
        // SAFETY: what `getinfo` gives has all attributes.
        let (tx, rx, endpoint, domain) =
            unsafe { (&*raw.tx_attr, &*raw.rx_attr, &*raw.ep_attr, &*raw.domain_attr) };
        Rules {
            local_registration: domain.mr_mode & sys::MR_LOCAL != 0,
            virtual_addresses: domain.mr_mode & sys::MR_VIRT_ADDR != 0,
            key_bytes: domain.mr_key_size.clamp(1, 8),
            gather: tx.iov_limit,
            max_message_size: endpoint.max_msg_size,
            remote_write: raw.caps & sys::RMA != 0 && domain.cq_data_size >= 4,
            immediate_takes_receive: (raw.mode | rx.mode) & sys::RX_CQ_DATA != 0,
            tx_depth: tx.size,
            rx_depth: rx.size,
            address_format: raw.addr_format,
        }
    }

    /// The local address, in the provider's format.
    pub fn source(&self) -> &[u8] {
        let raw = self.raw();
        // SAFETY: there are that many bytes, unless there are none.
        NonNull::new(raw.src_addr).map_or(&[], |start| unsafe {
            NonNull::slice_from_raw_parts(start.cast(), raw.src_addrlen).as_ref()
        })
    }

    pub fn device(&self) -> Device {
        let (raw, rules) = (self.raw(), self.rules());
        // SAFETY: each of these is null or valid.
        let (name, link) = unsafe {
            (
                text((*raw.domain_attr).name),
                raw.nic.as_ref().and_then(|nic| nic.tables.link_attr.as_ref()),
            )
        };
        let has_ip = matches!(raw.addr_format, sys::SOCKADDR_IN | sys::SOCKADDR_IN6);
        Device {
            provider: self.provider,
            name,
            address: socket_address(self.source()).filter(|_| has_ip).map(|address| address.ip()),
            up: link.filter(|link| link.state != 0).map(|link| link.state != sys::LINK_DOWN),
            mtu: link.map(|link| link.mtu).filter(|mtu| *mtu > 0),
            speed: link.map(|link| link.speed).filter(|speed| *speed > 0),
            max_message_size: rules.max_message_size,
            remote_write: rules.remote_write,
        }
    }
}

impl Drop for Info {
    fn drop(&mut self) {
        // SAFETY: it is ours, and linked to no other.
        unsafe { (self.library.freeinfo)(self.as_ptr()) }
    }
}

/// What the name of an endpoint of tcp or verbs says: it is a `sockaddr`.
pub fn socket_address(name: &[u8]) -> Option<SocketAddr> {
    let ([a, b, high, low], rest) = name.split_first_chunk()?;
    let address = match (i32::from(u16::from_ne_bytes([*a, *b])), rest.len()) {
        (libc::AF_INET, 12) => Ipv4Addr::from(*rest.first_chunk::<4>()?).into(),
        (libc::AF_INET6, 24) => Ipv6Addr::from(*rest[4..].first_chunk::<16>()?).into(),
        _ => return None,
    };
    Some(SocketAddr::new(address, u16::from_be_bytes([*high, *low])))
}
