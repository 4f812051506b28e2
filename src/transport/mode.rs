//! Which of the legs to one peer carry a transfer.

use core::time::Duration;

use twinlane_media::Instant;

/// How the legs to one peer share the work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "flows", derive(strum::Display, strum::EnumString, strum::VariantNames))]
#[cfg_attr(feature = "flows", strum(serialize_all = "lowercase"))]
pub enum Mode {
    /// Every leg carries everything, so losing one delays nothing.
    #[default]
    Duplicate,
    /// The first leg that answers its probes carries everything.
    Standby,
    /// Each leg that answers its probes carries what it has room for, so their rates add up.
    Stripe,
}

impl Mode {
    /// The time between the probes of a leg, in the modes that need them.
    pub const PROBE_INTERVAL: Duration = Duration::from_millis(10);
    /// The most bytes of a striped transfer that go to one leg in one piece.
    pub const PIECE: usize = 256 << 10;
    /// A leg that holds this many transfers gets no further piece.
    pub const PIECES: usize = 2;

    /// The legs that carry, as one bit each.
    ///
    /// `answered` has, for each of up to eight legs that is up, when it last answered a probe. A
    /// leg is left out once another has gone on answering for `patience`, so a peer that is only
    /// busy changes nothing. Whatever a leg that is left out had not delivered must be sent again.
    pub fn carriers(
        self,
        answered: impl Iterator<Item = Option<Instant>> + Clone,
        patience: Duration,
    ) -> u8 {
        let latest = answered.clone().flatten().max().unwrap_or_default();
        let usable = |at: Instant| self == Self::Duplicate || latest - at <= patience;
        let legs = answered
            .zip(0..u8::BITS)
            .fold(0u8, |legs, (at, leg)| legs | u8::from(at.is_some_and(usable)) << leg);
        if self == Self::Standby { legs & legs.wrapping_neg() } else { legs }
    }
}
