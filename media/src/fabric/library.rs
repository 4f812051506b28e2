//! Loading libfabric, without letting it change the process more than it must.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{mem, ptr};

use super::{FabricError, sys};

/// Settings that hold unless the user has made their own. The cache of registrations asks for
/// write access to everything, which a source ring does not give, and outlives a revocation.
const SETTINGS: [&CStr; 2] = [c"FI_MR_CACHE_MAX_COUNT=0", c"IPATH_NO_BACKTRACE=1"];
/// Those for which the library, or one that it loads, installs handlers.
const SIGNALS: [c_int; 6] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT];

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const sys::Info,
    *mut *mut sys::Info,
) -> c_int;

/// The few functions that are symbols. All others are in their objects' tables.
pub struct Library {
    pub version: u32,
    pub getinfo: GetInfo,
    pub dupinfo: unsafe extern "C" fn(*const sys::Info) -> *mut sys::Info,
    pub freeinfo: unsafe extern "C" fn(*mut sys::Info),
    pub fabric: unsafe extern "C" fn(*mut sys::FabricAttr, *mut sys::Fid, sys::Context) -> c_int,
    strerror: unsafe extern "C" fn(c_int) -> *const c_char,
}

impl Library {
    /// Loads it once, and for good.
    pub fn get() -> Result<&'static Self, FabricError> {
        static LIBRARY: OnceLock<Result<Library, String>> = OnceLock::new();
        let loaded = LIBRARY.get_or_init(|| keeping_signals(Self::load));
        loaded.as_ref().map_err(|reason| FabricError::Library(reason.clone()))
    }

    fn load() -> Result<Self, String> {
        add_settings();
        // SAFETY: the symbols of these versions have these signatures in every later release.
        unsafe {
            let handle = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW);
            if handle.is_null() {
                return Err(text(libc::dlerror()));
            }
            let version: unsafe extern "C" fn() -> u32 =
                symbol(handle, c"fi_version", c"FABRIC_1.0")?;
            match version() {
                old @ ..sys::API_VERSION => Err(format!("this is {}", version_text(old))),
                version => Ok(Self {
                    version,
                    getinfo: symbol(handle, c"fi_getinfo", c"FABRIC_1.3")?,
                    dupinfo: symbol(handle, c"fi_dupinfo", c"FABRIC_1.3")?,
                    freeinfo: symbol(handle, c"fi_freeinfo", c"FABRIC_1.3")?,
                    fabric: symbol(handle, c"fi_fabric", c"FABRIC_1.1")?,
                    strerror: symbol(handle, c"fi_strerror", c"FABRIC_1.0")?,
                }),
            }
        }
    }

    /// The words for an error number of either sign.
    pub fn describe(&self, error: c_int) -> String {
        // SAFETY: it returns a static string for any number.
        unsafe { text((self.strerror)(error.saturating_abs())) }
    }

    /// The result of a call, unless that is an error.
    pub fn check(&self, call: &'static str, result: c_int) -> Result<c_int, FabricError> {
        if result < 0 {
            Err(FabricError::Call { call, reason: self.describe(result) })
        } else {
            Ok(result)
        }
    }
}

pub fn version_text(version: u32) -> String {
    format!("{}.{}", version >> 16, version & 0xffff)
}

/// # Safety
/// `string` is null, or a C string.
pub unsafe fn text(string: *const c_char) -> String {
    // SAFETY: by the contract.
    let string = (!string.is_null()).then(|| unsafe { CStr::from_ptr(string) });
    string.unwrap_or_default().to_string_lossy().into()
}

/// # Safety
/// `handle` is an open library, in which the symbol is a function of the type `F`.
unsafe fn symbol<F>(handle: *mut c_void, name: &CStr, version: &CStr) -> Result<F, String> {
    // SAFETY: by the contract.
    unsafe {
        let address = libc::dlvsym(handle, name.as_ptr(), version.as_ptr());
        if address.is_null() {
            Err(text(libc::dlerror()))
        } else {
            Ok(mem::transmute_copy(&address))
        }
    }
}

/// Runs a call in which providers install signal handlers, and puts the process's own back.
pub fn keeping_signals<T>(call: impl FnOnce() -> T) -> T {
    static ALONE: Mutex<()> = Mutex::new(());
    let _alone = ALONE.lock().unwrap_or_else(PoisonError::into_inner);
    // SAFETY: zeros are a valid action, and only actions that were in force are installed.
    unsafe {
        let saved = SIGNALS.map(|signal| {
            let mut action = mem::zeroed();
            libc::sigaction(signal, ptr::null(), &mut action);
            (signal, action)
        });
        let result = call();
        saved
            .iter()
            .for_each(|(signal, action)| _ = libc::sigaction(*signal, action, ptr::null_mut()));
        result
    }
}

/// Replaces the environment by a longer copy. Unlike `setenv`, that frees nothing that another
/// thread may be reading.
fn add_settings() {
    unsafe extern "C" {
        static environ: AtomicPtr<*const c_char>;
    }
    // SAFETY: the environment is null, or a list that ends in null. Whoever changes it while
    // another thread runs has to vouch for that.
    unsafe {
        let old = environ.load(Ordering::Acquire);
        let entries = (0..).take_while(|_| !old.is_null()).map(|place| *old.add(place));
        let entries = entries.take_while(|entry| !entry.is_null());
        let new: Vec<_> = entries.chain(SETTINGS.map(CStr::as_ptr)).chain([ptr::null()]).collect();
        environ.store(new.leak().as_mut_ptr(), Ordering::Release);
    }
}
