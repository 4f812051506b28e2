//! Lists of views that are sent as one payload.

use core::ops::Range;

use crate::span::check_bounds;
use crate::{Buffer, Shared, Span};

/// How many views a [`Gather`] holds.
pub const MAX_VIEWS: usize = 4;

/// A reference to payload bytes that keeps them alive.
#[derive(Clone, Debug)]
pub enum View {
    /// Bytes that no longer change.
    Shared(Shared),
    /// Bytes that another process may overwrite.
    #[cfg(feature = "std")]
    Live(crate::LiveView),
}

impl View {
    /// The bytes.
    #[inline]
    pub fn span(&self) -> Span<'_> {
        match self {
            Self::Shared(bytes) => Span::from(&**bytes),
            #[cfg(feature = "std")]
            Self::Live(view) => view.span(),
        }
    }

    /// The bytes, unless they can change.
    #[inline]
    pub fn as_bytes(&self) -> Option<&[u8]> {
        match self {
            Self::Shared(bytes) => Some(bytes),
            #[cfg(feature = "std")]
            Self::Live(_) => None,
        }
    }

    /// Part of the view.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        match self {
            Self::Shared(bytes) => Self::Shared(bytes.slice(range)),
            #[cfg(feature = "std")]
            Self::Live(view) => Self::Live(view.slice(range)),
        }
    }

    /// See [`Shared::pinned`].
    #[inline]
    pub fn pinned(&self) -> usize {
        match self {
            Self::Shared(bytes) => bytes.pinned(),
            #[cfg(feature = "std")]
            Self::Live(_) => 0,
        }
    }
}

impl From<Shared> for View {
    #[inline]
    fn from(bytes: Shared) -> Self {
        Self::Shared(bytes)
    }
}

impl From<Buffer> for View {
    #[inline]
    fn from(buffer: Buffer) -> Self {
        Self::Shared(buffer.freeze())
    }
}

#[cfg(feature = "std")]
impl From<crate::LiveView> for View {
    fn from(view: crate::LiveView) -> Self {
        Self::Live(view)
    }
}

/// Up to [`MAX_VIEWS`] views, read as one run of bytes. Cloning and slicing copy no payload.
#[derive(Clone, Debug, Default)]
pub struct Gather {
    views: heapless::Vec<View, MAX_VIEWS>,
}

impl Gather {
    /// An empty list.
    #[inline]
    pub const fn new() -> Self {
        Self { views: heapless::Vec::new() }
    }

    /// Appends a view, or hands it back if the list is full. Empty views are dropped.
    #[inline]
    pub fn push(&mut self, view: impl Into<View>) -> Result<(), View> {
        let view = view.into();
        if view.span().is_empty() { Ok(()) } else { self.views.push(view) }
    }

    /// The views in order; none is empty.
    #[inline]
    pub fn views(&self) -> &[View] {
        &self.views
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.views.iter().map(|view| view.span().len()).sum()
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.views.is_empty()
    }

    /// The bytes of pool blocks that the list keeps in use.
    #[inline]
    pub fn pinned(&self) -> usize {
        self.views.iter().map(View::pinned).sum()
    }

    /// The views of a range of the bytes.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Self {
        Self { views: self.parts(range).map(|(view, part)| view.slice(part)).collect() }
    }

    /// The spans of a range of the bytes.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[inline]
    pub fn spans(&self, range: Range<usize>) -> impl Iterator<Item = Span<'_>> {
        self.parts(range).map(|(view, part)| view.span().slice(part))
    }

    /// Copies the first `destination.len()` bytes out.
    ///
    /// # Panics
    /// If there are fewer.
    pub fn copy_to(&self, mut destination: &mut [u8]) {
        for span in self.spans(0..destination.len()) {
            let (part, rest) = destination.split_at_mut(span.len());
            span.copy_to(part);
            destination = rest;
        }
    }

    #[inline]
    fn parts(&self, range: Range<usize>) -> impl Iterator<Item = (&View, Range<usize>)> {
        check_bounds(&range, self.len());
        let mut start = 0;
        self.views.iter().filter_map(move |view| {
            let end = start + view.span().len();
            let part = range.start.clamp(start, end) - start..range.end.clamp(start, end) - start;
            start = end;
            (!part.is_empty()).then_some((view, part))
        })
    }
}

impl<V: Into<View>> From<V> for Gather {
    #[inline]
    fn from(view: V) -> Self {
        let mut list = Self::new();
        // An empty list has room.
        let _ = list.push(view);
        list
    }
}
