//! The part of libfabric's binary interface that is used, as of version 1.17.
//!
//! Structures that only libfabric allocates end after the last field that is needed.

use std::ffi::{c_char, c_int, c_void};

use twinlane_memory::Span;

pub const API_VERSION: u32 = 1 << 16 | 17;

// Capabilities, and the flags of operations
pub const MSG: u64 = 1 << 1;
pub const RMA: u64 = 1 << 2;
pub const WRITE: u64 = 1 << 9;
pub const RECV: u64 = 1 << 10;
pub const SEND: u64 = 1 << 11;
pub const REMOTE_WRITE: u64 = 1 << 13;
pub const REMOTE_CQ_DATA: u64 = 1 << 17;
pub const COMPLETION: u64 = 1 << 24;
pub const DELIVERY_COMPLETE: u64 = 1 << 28;
pub const SOURCE: u64 = 1 << 57;
pub const ORDER_SAS: u64 = 1 << 8;

// Modes
pub const CONTEXT2: u64 = 1 << 52;
pub const RX_CQ_DATA: u64 = 1 << 56;
pub const CONTEXT: u64 = 1 << 59;
pub const MR_LOCAL: c_int = 1 << 2;
pub const MR_VIRT_ADDR: c_int = 1 << 4;
pub const MR_ALLOCATED: c_int = 1 << 5;
pub const MR_PROV_KEY: c_int = 1 << 6;

// Values of enumerations
pub const SOCKADDR_IN: u32 = 2;
pub const SOCKADDR_IN6: u32 = 3;
pub const EP_MSG: c_int = 1;
pub const EP_RDM: c_int = 3;
pub const THREAD_SAFE: c_int = 1;
pub const WAIT_NONE: c_int = 0;
pub const WAIT_FD: c_int = 3;
pub const CQ_FORMAT_DATA: c_int = 3;
pub const GETWAIT: c_int = 5;
pub const ENABLE: c_int = 6;
pub const CONNREQ: u32 = 1;
pub const CONNECTED: u32 = 2;
pub const SHUTDOWN: u32 = 3;
pub const LINK_DOWN: c_int = 1;

pub const EAVAIL: c_int = 259;
pub const ADDR_UNSPEC: u64 = u64::MAX;

type Unused = usize;
pub type Context = *mut c_void;
/// What every object starts with, and its first tables of operations.
#[repr(C)]
pub struct Object<Tables = ()> {
    _class_and_context: [Unused; 2],
    pub base: *const BaseOps,
    pub tables: Tables,
}
pub type Fid = *mut Object;

#[repr(C)]
pub struct Info {
    pub next: *mut Info,
    pub caps: u64,
    pub mode: u64,
    pub addr_format: u32,
    pub src_addrlen: usize,
    pub dest_addrlen: usize,
    pub src_addr: *mut c_void,
    pub dest_addr: *mut c_void,
    pub handle: Fid,
    pub tx_attr: *mut TxAttr,
    pub rx_attr: *mut RxAttr,
    pub ep_attr: *mut EpAttr,
    pub domain_attr: *mut DomainAttr,
    pub fabric_attr: *mut FabricAttr,
    pub nic: *mut Object<Nic>,
}

#[repr(C)]
pub struct TxAttr {
    _caps_mode_flags: [u64; 3],
    pub msg_order: u64,
    _comp_order: u64,
    _inject_size: usize,
    pub size: usize,
    pub iov_limit: usize,
}

#[repr(C)]
pub struct RxAttr {
    _caps: u64,
    pub mode: u64,
    _op_flags: u64,
    pub msg_order: u64,
    _comp_order: u64,
    _total_buffered_recv: usize,
    pub size: usize,
}

#[repr(C)]
pub struct EpAttr {
    pub kind: c_int,
    _protocol_and_version: [u32; 2],
    pub max_msg_size: usize,
}

#[repr(C)]
pub struct DomainAttr {
    _domain: Fid,
    pub name: *mut c_char,
    pub threading: c_int,
    _progress_to_av_type: [c_int; 4],
    pub mr_mode: c_int,
    pub mr_key_size: usize,
    pub cq_data_size: usize,
}

#[repr(C)]
pub struct FabricAttr {
    _fabric: Fid,
    _name: *mut c_char,
    pub prov_name: *mut c_char,
}

#[repr(C)]
pub struct Nic {
    _device_and_bus: [Unused; 2],
    pub link_attr: *mut LinkAttr,
}

#[repr(C)]
pub struct LinkAttr {
    _address: *mut c_char,
    pub mtu: usize,
    pub speed: usize,
    pub state: c_int,
}

#[repr(C)]
#[derive(Default)]
pub struct EqAttr {
    pub size: usize,
    pub flags: u64,
    pub wait_obj: c_int,
    pub signaling_vector: c_int,
    pub wait_set: Unused,
}

#[repr(C)]
#[derive(Default)]
pub struct CqAttr {
    pub size: usize,
    pub flags: u64,
    pub format: c_int,
    pub wait_obj: c_int,
    pub signaling_vector: c_int,
    pub wait_cond: c_int,
    pub wait_set: Unused,
}

#[repr(C)]
#[derive(Default)]
pub struct AvAttr {
    pub kind: c_int,
    pub rx_ctx_bits: c_int,
    pub count: usize,
    pub rest: [Unused; 3],
    pub flags: u64,
}

#[repr(C)]
pub struct CmEntry {
    pub fid: Fid,
    pub info: *mut Info,
    /// As much private data as any provider carries.
    pub data: [u8; 256],
}

#[repr(C)]
#[derive(Default)]
pub struct EqError {
    pub fid: usize,
    _context: Unused,
    _data: u64,
    pub err: c_int,
    _prov_errno: c_int,
    _err_data: [Unused; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct CqEntry {
    pub context: usize,
    pub flags: u64,
    pub len: usize,
    _buf: Unused,
    pub data: u64,
}

#[repr(C)]
#[derive(Default)]
pub struct CqError {
    _entry: CqEntry,
    _tag: u64,
    _olen: usize,
    pub err: c_int,
    pub prov_errno: c_int,
    pub err_data: usize,
    /// With room for the field that later versions add.
    _rest: [u64; 2],
}

#[repr(C)]
pub struct Msg<'a> {
    pub iov: *const Span<'a>,
    pub desc: *const Context,
    pub iov_count: usize,
    pub addr: u64,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
pub struct RmaIov {
    pub addr: u64,
    pub len: usize,
    pub key: u64,
}

#[repr(C)]
pub struct MsgRma<'a> {
    pub iov: *const Span<'a>,
    pub desc: *const Context,
    pub iov_count: usize,
    pub addr: u64,
    pub rma_iov: *const RmaIov,
    pub rma_iov_count: usize,
    pub context: Context,
    pub data: u64,
}

#[repr(C)]
pub struct MemoryRegion {
    pub desc: Context,
    pub key: u64,
}

/// Opens an object of `A` in another.
pub type Open<A> = unsafe extern "C" fn(Fid, *mut A, *mut Fid, Context) -> c_int;

#[repr(C)]
pub struct BaseOps {
    _size: usize,
    pub close: unsafe extern "C" fn(Fid) -> c_int,
    pub bind: unsafe extern "C" fn(Fid, Fid, u64) -> c_int,
    pub control: unsafe extern "C" fn(Fid, c_int, *mut c_void) -> c_int,
}

#[repr(C)]
pub struct FabricOps {
    _size: usize,
    pub domain: Open<Info>,
    pub passive_ep: Open<Info>,
    pub eq_open: Open<EqAttr>,
    _wait_open: Unused,
    pub trywait: unsafe extern "C" fn(Fid, *mut Fid, c_int) -> c_int,
}

#[repr(C)]
pub struct DomainTables {
    pub ops: *const DomainOps,
    pub mr: *const MrOps,
}

#[repr(C)]
pub struct DomainOps {
    _size: usize,
    pub av_open: Open<AvAttr>,
    pub cq_open: Open<CqAttr>,
    pub endpoint: Open<Info>,
}

#[repr(C)]
pub struct MrOps {
    _size: usize,
    /// Takes start, length, access, offset, requested key and flags.
    pub reg:
        unsafe extern "C" fn(Fid, *const u8, usize, u64, u64, u64, u64, *mut Fid, Context) -> c_int,
}

#[repr(C)]
pub struct AvOps {
    _size: usize,
    pub insert: unsafe extern "C" fn(Fid, *const u8, usize, *mut u64, u64, Context) -> c_int,
}

#[repr(C)]
pub struct EqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(Fid, *mut u32, *mut CmEntry, usize, u64) -> isize,
    pub readerr: unsafe extern "C" fn(Fid, *mut EqError, u64) -> isize,
}

#[repr(C)]
pub struct CqOps {
    _size: usize,
    pub read: unsafe extern "C" fn(Fid, *mut CqEntry, usize) -> isize,
    _readfrom: Unused,
    pub readerr: unsafe extern "C" fn(Fid, *mut CqError, u64) -> isize,
    _sread_to_signal: [Unused; 3],
    pub strerror: unsafe extern "C" fn(Fid, c_int, usize, *mut c_char, usize) -> *const c_char,
}

/// Of a passive endpoint, and the start of those of an active one.
#[repr(C)]
pub struct PassiveTables {
    _ops: Unused,
    pub cm: *const CmOps,
}

#[repr(C)]
pub struct EndpointTables {
    pub passive: PassiveTables,
    pub msg: *const MsgOps,
    pub rma: *const RmaOps,
}

#[repr(C)]
pub struct CmOps {
    _size_and_setname: [Unused; 2],
    pub getname: unsafe extern "C" fn(Fid, *mut u8, *mut usize) -> c_int,
    _getpeer: Unused,
    pub connect: unsafe extern "C" fn(Fid, *const c_void, *const u8, usize) -> c_int,
    pub listen: unsafe extern "C" fn(Fid) -> c_int,
    pub accept: unsafe extern "C" fn(Fid, *const u8, usize) -> c_int,
    pub reject: unsafe extern "C" fn(Fid, Fid, *const u8, usize) -> c_int,
}

#[repr(C)]
pub struct MsgOps {
    _size: usize,
    pub recv: unsafe extern "C" fn(Fid, *mut u8, usize, Context, u64, Context) -> isize,
    _recvv_to_sendv: [Unused; 4],
    pub sendmsg: unsafe extern "C" fn(Fid, *const Msg<'_>, u64) -> isize,
}

#[repr(C)]
pub struct RmaOps {
    _size_to_writev: [Unused; 6],
    pub writemsg: unsafe extern "C" fn(Fid, *const MsgRma<'_>, u64) -> isize,
}
