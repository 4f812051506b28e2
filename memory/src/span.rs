//! Borrowed ranges of memory that another process may be changing.
//!
//! No reference is ever made to such memory. It is copied only by code that the compiler cannot
//! see into, so a race gives mixed bytes and nothing worse. Whether the bytes belong together is
//! for the caller to check afterwards.
#![allow(unsafe_code)]

use core::ffi::c_void;
use core::marker::PhantomData;
use core::ops::Range;

/// Bytes that can be copied out or handed to the kernel, but not borrowed. Laid out as `iovec`.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Span<'a> {
    start: *const u8,
    len: usize,
    memory: PhantomData<&'a [u8]>,
}

/// Bytes that can be copied into or handed to the kernel, but not borrowed. Laid out as `iovec`.
#[derive(Debug)]
#[repr(C)]
pub struct SpanMut<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a mut [u8]>,
}

impl<'a> Span<'a> {
    /// # Safety
    /// The `len` bytes at `start` stay readable for `'a`.
    #[inline]
    pub(crate) unsafe fn from_raw(start: *const u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// The address, for the kernel or a device.
    #[inline]
    pub fn as_ptr(self) -> *const u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Part of the span.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        check_bounds(&range, self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }

    /// Copies the bytes out.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn copy_to(self, destination: &mut [u8]) {
        SpanMut::from(destination).copy_from(self);
    }

    /// Borrows the bytes.
    ///
    /// # Safety
    /// Nothing, in any process, writes them while the slice lives.
    pub unsafe fn as_slice(self) -> &'a [u8] {
        // SAFETY: readable by construction, and unchanging by the caller's word.
        unsafe { core::slice::from_raw_parts(self.start, self.len) }
    }
}

impl<'a> SpanMut<'a> {
    /// # Safety
    /// The `len` bytes at `start` stay writable for `'a`, and no reference to them exists.
    #[inline]
    pub(crate) unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        Self { start, len, memory: PhantomData }
    }

    /// The address, for the kernel or a device.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Part of the span.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(self, range: Range<usize>) -> Self {
        check_bounds(&range, self.len);
        Self { start: self.start.wrapping_add(range.start), len: range.len(), ..self }
    }

    /// Copies `source` in.
    ///
    /// # Panics
    /// If the lengths differ.
    #[inline]
    pub fn copy_from(self, source: Span<'_>) {
        unsafe extern "C" {
            fn memmove(to: *mut c_void, from: *const c_void, len: usize) -> *mut c_void;
        }
        static COPY: unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void =
            memmove;

        assert_eq!(self.len, source.len, "the spans differ in length");
        // SAFETY: both ranges are valid. The volatile read hides which function this is, so the
        // compiler assumes nothing about the bytes.
        unsafe {
            (&raw const COPY).read_volatile()(self.start.cast(), source.start.cast(), self.len)
        };
    }

    /// As [`copy_from`](Self::copy_from), but past the cache where the processor can: much
    /// faster for a destination that is too large to stay there.
    pub fn stream_from(self, source: Span<'_>) {
        #[cfg(target_arch = "x86_64")]
        if self.len >= 4096 && self.len == source.len {
            let head = self.start.align_offset(64);
            let tail = self.len - (self.len - head) % 64;
            // SAFETY: the three parts are within both spans, and the middle one is whole lines.
            unsafe {
                stream_lines(self.start.add(head), source.start.add(head), tail - head);
                Self::from_raw(self.start, head).copy_from(source.slice(0..head));
            }
            return self.slice(tail..source.len).copy_from(source.slice(tail..source.len));
        }
        self.copy_from(source);
    }

    /// Sets every byte to zero.
    pub fn zero(self) {
        static ZEROS: [u8; 1024] = [0; 1024];
        for offset in (0..self.len).step_by(ZEROS.len()) {
            let len = ZEROS.len().min(self.len - offset);
            Self { ..self }.slice(offset..offset + len).copy_from(ZEROS[..len].into());
        }
    }
}

/// # Safety
/// Both ranges are valid, `to` is aligned to 64, and `len` is a positive multiple of 64.
#[cfg(target_arch = "x86_64")]
unsafe fn stream_lines(to: *mut u8, from: *const u8, len: usize) {
    // SAFETY: the loop stays within the ranges, and the fence orders its stores as usual ones.
    unsafe {
        core::arch::asm!(
            "2:",
            "movdqu {a}, [{from} + {at}]",
            "movdqu {b}, [{from} + {at} + 16]",
            "movdqu {c}, [{from} + {at} + 32]",
            "movdqu {d}, [{from} + {at} + 48]",
            "movntdq [{to} + {at}], {a}",
            "movntdq [{to} + {at} + 16], {b}",
            "movntdq [{to} + {at} + 32], {c}",
            "movntdq [{to} + {at} + 48], {d}",
            "add {at}, 64",
            "cmp {at}, {len}",
            "jb 2b",
            "sfence",
            to = in(reg) to,
            from = in(reg) from,
            len = in(reg) len,
            at = inout(reg) 0usize => _,
            a = out(xmm_reg) _,
            b = out(xmm_reg) _,
            c = out(xmm_reg) _,
            d = out(xmm_reg) _,
            options(nostack),
        );
    }
}

#[inline]
pub(crate) fn check_bounds(range: &Range<usize>, len: usize) {
    assert!(range.start <= range.end && range.end <= len, "the range is out of bounds");
}

impl<'a> From<&'a [u8]> for Span<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes readable.
        unsafe { Self::from_raw(bytes.as_ptr(), bytes.len()) }
    }
}

impl<'a> From<&'a mut [u8]> for SpanMut<'a> {
    #[inline]
    fn from(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the borrow keeps the bytes writable, and to us alone.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }
}

/// As `copy_from_slice`, but with no call for up to 16 bytes, such as the parts of a CAN frame.
///
/// # Panics
/// If the lengths differ.
#[inline(always)]
pub fn copy_short(to: &mut [u8], from: &[u8]) {
    #[inline(always)]
    fn both_ends<const N: usize>(to: &mut [u8], from: &[u8]) {
        if let (Some(to), Some(from)) = (to.first_chunk_mut::<N>(), from.first_chunk()) {
            *to = *from;
        }
        if let (Some(to), Some(from)) = (to.last_chunk_mut::<N>(), from.last_chunk()) {
            *to = *from;
        }
    }
    assert!(to.len() == from.len(), "the slices differ in length");
    if from.len() > 16 {
        to.copy_from_slice(from)
    } else if from.len() >= 8 {
        both_ends::<8>(to, from)
    } else if from.len() >= 4 {
        both_ends::<4>(to, from)
    } else if from.len() >= 2 {
        both_ends::<2>(to, from)
    } else if let ([to], [from]) = (to, from) {
        *to = *from
    }
}

/// Copies `fragments` one after another.
///
/// # Panics
/// If they are longer than `to`.
#[inline(always)]
pub fn concatenate(mut to: &mut [u8], fragments: &[&[u8]]) {
    for fragment in fragments {
        let (part, rest) = to.split_at_mut(fragment.len());
        copy_short(part, fragment);
        to = rest;
    }
}
