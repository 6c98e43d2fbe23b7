//! What a faultless engine would know, from all that it has been told.

use std::collections::BTreeMap;

use crate::sim::attached::{
    cluster::{Cluster, Fact, Id, Object},
    event::DrainOrder,
};

#[derive(Clone, Default)]
pub struct Knowledge {
    pub is_synced: bool,
    pub cluster: Cluster,
    pub orders: BTreeMap<Id, DrainOrder>,
}

/// Tells news from old reports.
#[derive(Default)]
pub struct Versions {
    /// The last listing covers every change up to this one.
    listed: u64,
    /// The newest report of each object that is later than that listing.
    latest: BTreeMap<Object, (u64, Fact)>,
}

impl Versions {
    /// Also remembers the report, if it is news.
    pub fn is_news(&mut self, version: u64, fact: &Fact) -> bool {
        let known = self.latest.get(&fact.object()).map_or(self.listed, |(known, _)| *known);
        if version <= known {
            return false;
        }
        self.latest.insert(fact.object(), (version, fact.clone()));
        true
    }

    /// The listing, with the reports that have overtaken it.
    pub fn sync(&mut self, version: u64, listing: &Cluster) -> Cluster {
        self.listed = version;
        self.latest.retain(|_, (known, _)| *known > version);
        let mut cluster = listing.clone();
        for (_, fact) in self.latest.values() {
            cluster.apply(fact.clone());
        }
        cluster
    }
}
