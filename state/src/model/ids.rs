//! Names and identifiers.

use std::{cmp::Ordering, fmt, ops::RangeInclusive, str::FromStr};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::collections::TableKey;

/// A short text that many records share. It is one pointer wide.
pub type Name = arcstr::ArcStr;

/// A position in the order of changes. Each command that writes takes the next one.
pub type Index = u64;

pub const DEFAULT_NAMESPACE: &str = "default";

macro_rules! uuid_ids {
    ($($name:ident),*) => {$(
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        #[serde(transparent)]
        pub struct $name(pub Uuid);

        impl $name {
            pub const MIN: Self = Self(Uuid::nil());
            pub const MAX: Self = Self(Uuid::max());

            /// The first eight digits, which is how the `nomad` CLI shows an ID.
            pub fn short(self) -> String {
                format!("{:08x}", self.0.as_fields().0)
            }
        }

        /// The same order as that of the bytes, without a call to `memcmp`.
        impl Ord for $name {
            #[inline]
            fn cmp(&self, other: &Self) -> Ordering {
                self.path(()).cmp(&other.path(()))
            }
        }

        impl PartialOrd for $name {
            #[inline]
            fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
                Some(self.cmp(other))
            }
        }

        impl TableKey for $name {
            type Hash = ();

            fn hash_for_table(&self) {}

            #[inline]
            fn path(&self, (): ()) -> u128 {
                // `Uuid::as_u128` is not inlined across crates.
                u128::from_be_bytes(*self.0.as_bytes())
            }
        }

        impl From<Uuid> for $name {
            fn from(id: Uuid) -> Self {
                Self(id)
            }
        }

        impl FromStr for $name {
            type Err = uuid::Error;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                text.parse().map(Self)
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    )*};
}

uuid_ids!(
    NodeId,
    AllocId,
    EvalId,
    CallId,
    DeploymentId,
    TokenId,
    FleetDrainId,
    ClusterId,
    SessionId,
    IntentId
);

impl NodeId {
    /// The same ID for the same name, for a host that knows its nodes by name alone.
    pub fn named(name: &str) -> Self {
        id_from(Sha256::new().chain_update("node\0").chain_update(name))
    }
}

impl AllocId {
    /// The ID of a host's allocation on one node. If the host keeps its own ID through a move, this one changes.
    pub fn of_host(allocation: &str, node: &str) -> Self {
        id_from(
            Sha256::new()
                .chain_update("alloc\0")
                .chain_update(allocation)
                .chain_update("\0")
                .chain_update(node),
        )
    }
}

fn id_from<Id: From<Uuid>>(hash: Sha256) -> Id {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&hash.finalize()[..16]);
    uuid::Builder::from_random_bytes(bytes).into_uuid().into()
}

/// Every ID that starts with these hexadecimal digits, or `None` if no ID can. Hyphens are skipped.
pub fn ids_starting_with<Id: From<Uuid>>(prefix: &str) -> Option<RangeInclusive<Id>> {
    let digits: String = prefix.chars().filter(|c| *c != '-').collect();
    let end = |fill: &str| {
        let padding = fill.repeat(32usize.checked_sub(digits.len())?);
        Uuid::try_parse(&format!("{digits}{padding}")).ok().map(Id::from)
    };
    Some(end("0")?..=end("f")?)
}

/// A job's identity, which outlives its versions.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct JobKey {
    pub namespace: Name,
    pub id: Name,
}

impl JobKey {
    pub fn new(namespace: &str, id: &str) -> Self {
        Self { namespace: namespace.into(), id: id.into() }
    }
}

impl fmt::Display for JobKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &*self.namespace {
            DEFAULT_NAMESPACE => write!(f, "{}", self.id),
            namespace => write!(f, "{namespace}/{}", self.id),
        }
    }
}

/// Fresh IDs drawn from a seed, so that a run can be repeated exactly.
#[derive(Clone, Debug)]
pub struct IdSource {
    seed: u128,
    drawn: u64,
}

impl IdSource {
    pub fn new(seed: u128) -> Self {
        Self { seed, drawn: 0 }
    }

    pub fn fresh<Id: From<Uuid>>(&mut self) -> Id {
        self.drawn += 1;
        id_from(Sha256::new().chain_update(self.seed.to_le_bytes()).chain_update(self.drawn.to_le_bytes()))
    }

    /// A second source that shares no IDs with this one.
    pub fn fork(&mut self) -> Self {
        Self::new(self.fresh::<Uuid>().as_u128())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_covers_exactly_the_ids_that_start_with_it() {
        let id: NodeId = "307991ef-8ca3-4511-9c7b-ab8091f4235d".parse().unwrap();
        let covers = |prefix| ids_starting_with::<NodeId>(prefix).is_some_and(|range| range.contains(&id));
        for prefix in ["", "3", "3079", "307991EF-8", "307991ef8c", "307991ef-8ca3-4511-9c7b-ab8091f4235d"] {
            assert!(covers(prefix), "{prefix}");
        }
        for prefix in ["31", "3078", "node", "é", "307991ef-8ca3-4511-9c7b-ab8091f4235d0"] {
            assert!(!covers(prefix), "{prefix}");
        }
    }
}
