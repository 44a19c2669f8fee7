//! Who makes a route's values, and the settings that only such a route has.
//!
//! Invariant: it is decided once, as the route is read. A route that only observes has no setting
//! that could change a reply or a key.

use std::time::Duration;

use super::value_type::{AlsoLoad, ValueType};
use crate::config::section::Section;
use crate::config::value::{boolean, duration, nonzero_duration, one_of};

#[derive(Clone, Debug, PartialEq)]
pub enum RouteKind {
    /// snowshed loads them.
    Sql(Loading, Serving),
    /// The application builds them, and snowshed decides which may stay.
    Guarded(Serving),
    /// The application builds them. With no tables, snowshed only holds other readers meanwhile.
    HoldOnly(Serving),
    /// It changes nothing, and counts what it would have cured.
    Observed,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Loading {
    pub value_type: ValueType,
    pub also_load: AlsoLoad,
    pub expiry: Expiry,
    /// Whether the user chose its TTL, and so how long the clock may make it wrong.
    pub has_own_ttl: bool,
    pub negative_ttl: Duration,

    pub filter_first: bool,
    pub stale_for: Option<Duration>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Serving {
    pub strict: bool,
    pub local: bool,
    pub refresh_ahead: bool,
    pub delete_again_after: Option<Duration>,
    pub jitter_writes: Option<Jitter>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expiry {
    Never,
    After { ttl: Duration, jitter: Duration },
}

/// The most that is added to a TTL which a client sets.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Jitter {
    Fixed(Duration),
    FifthOfTtl,
}

impl RouteKind {
    #[inline]
    pub fn is_sql(&self) -> bool {
        matches!(self, Self::Sql(..))
    }

    #[inline]
    pub fn is_guarded(&self) -> bool {
        matches!(self, Self::Guarded(_))
    }

    #[inline]
    pub fn is_observed(&self) -> bool {
        matches!(self, Self::Observed)
    }

    /// `Loading::NONE` unless it has SQL.
    #[inline]
    pub fn loading(&self) -> &Loading {
        static NONE: Loading = Loading::NONE;
        if let Self::Sql(loading, _) = self { loading } else { &NONE }
    }

    #[inline]
    pub fn serving(&self) -> &Serving {
        match self {
            Self::Sql(_, serving) | Self::Guarded(serving) | Self::HoldOnly(serving) => serving,
            Self::Observed => &Serving::NONE,
        }
    }
}

impl Loading {
    pub const NONE: Self = Self {
        value_type: ValueType::String,
        also_load: AlsoLoad { exists: false, getex: false },
        expiry: Expiry::Never,
        has_own_ttl: false,
        negative_ttl: Duration::from_secs(60),

        filter_first: false,
        stale_for: None,
    };

    pub(super) fn read(section: &mut Section<'_>, jitter: Option<Duration>) -> Self {
        let ttl = section.get("ttl", |value| match one_of(&[("never", ())])(value) {
            Ok(()) => Ok(None),
            Err(_) => nonzero_duration(value).map(Some).map_err(|why| why + ", or \"never\""),
        });
        let (ttl, value_type) =
            (ttl.unwrap_or(Some(Duration::from_secs(600))), ValueType::read(section));
        Self {
            value_type,
            also_load: AlsoLoad::read(section, value_type),
            expiry: ttl.map_or(Expiry::Never, |ttl| Expiry::After {
                ttl,
                jitter: jitter.unwrap_or(ttl / 5),
            }),
            has_own_ttl: ttl.is_some() && section.has("ttl"),
            negative_ttl: (section.get("negative_ttl", duration))
                .unwrap_or(ttl.into_iter().fold(Self::NONE.negative_ttl, Duration::min)),

            filter_first: section.get("filter_first", boolean).unwrap_or(false),
            stale_for: section.get("stale_for", nonzero_duration),
        }
    }
}

impl Serving {
    pub const NONE: Self = Self {
        strict: false,
        local: false,
        refresh_ahead: false,
        delete_again_after: None,
        jitter_writes: None,
    };
}

impl Expiry {
    /// A TTL with fresh jitter.
    pub fn draw(self) -> Option<Duration> {
        match self {
            Self::Never => None,
            Self::After { ttl, jitter } => Some(ttl + jitter.mul_f64(fastrand::f64())),
        }
    }
}

impl Jitter {
    pub fn draw(self, ttl: Duration) -> Duration {
        let most = if let Self::Fixed(most) = self { most } else { ttl / 5 };
        most.mul_f64(fastrand::f64())
    }
}
