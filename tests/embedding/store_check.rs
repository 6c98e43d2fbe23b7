//! The check that a host runs against its own store.

use std::sync::{Arc, Mutex};

use tokio::task::yield_now;
use unmoor::attach::{MemoryStore, Store, StoreError, check_store};

use crate::support::{Fault, FaultyStore, Values, Writes};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    KeepsDeletedKeys,
    KeepsOldValues,
    StoresText,
    TruncatesValues,
    LoadsOnePage,
    LosesDataOnReconnect,
    LosesTermOnReconnect,
    CommitIgnoresTerm,
    LoadIgnoresTerm,
    RefusedLoadLowersTerm,
    RefusesTheSameTerm,
    HidesDeposal,
    WritesBeforeChecking,
    HasSmallTerms,
    ChecksOutsideTransaction,
    WritesKeyByKey,
}

#[derive(Default)]
struct Database {
    term: u64,
    values: Values,
}

struct Connection {
    database: Arc<Mutex<Database>>,
    bug: Option<Bug>,
}

impl Connection {
    fn open(database: &Arc<Mutex<Database>>, bug: Option<Bug>) -> Self {
        match bug {
            Some(Bug::LosesDataOnReconnect) => database.lock().unwrap().values.clear(),
            Some(Bug::LosesTermOnReconnect) => database.lock().unwrap().term = 0,
            _ => {}
        }
        Self { database: database.clone(), bug }
    }

    fn has(&self, bug: Bug) -> bool {
        self.bug == Some(bug)
    }

    fn check(&self, term: u64) -> Result<(), StoreError> {
        if term >= self.database.lock().unwrap().term {
            return Ok(());
        }
        Err(if self.has(Bug::HidesDeposal) { StoreError::failed("no rows") } else { StoreError::Deposed })
    }

    fn write(&self, key: String, value: Option<Vec<u8>>) {
        let values = &mut self.database.lock().unwrap().values;
        match (value, self.bug) {
            (None, Some(Bug::KeepsDeletedKeys)) => None,
            (None, _) => values.remove(&key),
            (Some(_), Some(Bug::KeepsOldValues)) if values.contains_key(&key) => None,
            (Some(value), Some(Bug::StoresText)) => {
                values.insert(key, String::from_utf8_lossy(&value).into_owned().into())
            }
            (Some(value), Some(Bug::TruncatesValues)) => {
                values.insert(key, value.into_iter().take(65_535).collect())
            }
            (Some(value), _) => values.insert(key, value),
        };
    }
}

impl Store for Connection {
    async fn load(&self, term: u64) -> Result<Values, StoreError> {
        let checked = if self.has(Bug::LoadIgnoresTerm) { Ok(()) } else { self.check(term) };
        let mut database = self.database.lock().unwrap();
        if self.has(Bug::RefusesTheSameTerm) && term == database.term && !database.values.is_empty() {
            return Err(StoreError::Deposed);
        }
        if checked.is_ok() || self.has(Bug::RefusedLoadLowersTerm) {
            database.term = if self.has(Bug::HasSmallTerms) { u64::from(term as u32) } else { term };
        }
        checked?;
        let page = if self.has(Bug::LoadsOnePage) { 1000 } else { usize::MAX };
        Ok(database.values.clone().into_iter().take(page).collect())
    }

    async fn commit(&self, term: u64, writes: Writes) -> Result<(), StoreError> {
        if !self.has(Bug::CommitIgnoresTerm) && !self.has(Bug::WritesBeforeChecking) {
            self.check(term)?;
        }
        if self.has(Bug::ChecksOutsideTransaction) {
            yield_now().await;
        }
        for (key, value) in writes {
            self.write(key, value);
            if self.has(Bug::WritesKeyByKey) {
                yield_now().await;
                self.check(term)?;
            }
        }
        if self.has(Bug::WritesBeforeChecking) {
            self.check(term)?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn sound_stores_pass() {
    let memory = MemoryStore::new();
    check_store(async || memory.clone()).await.unwrap();
    let slow = FaultyStore::new(Fault::Sleeps);
    check_store(async || slow.clone()).await.unwrap();
    let database = Arc::default();
    check_store(async || Connection::open(&database, None)).await.unwrap();
}

#[tokio::test]
async fn each_bug_is_named_by_the_rule_that_it_breaks() {
    let cases = [
        (Bug::KeepsDeletedKeys, "`None` deletes a key"),
        (Bug::KeepsOldValues, "replaces its own keys"),
        (Bug::StoresText, "values are any bytes"),
        (Bug::TruncatesValues, "a large value is kept whole"),
        (Bug::LoadsOnePage, "a load returns every key"),
        (Bug::LosesDataOnReconnect, "a new connection finds what was committed"),
        (Bug::LosesTermOnReconnect, "a commit is refused once a higher term has loaded"),
        (Bug::CommitIgnoresTerm, "a commit is refused once a higher term has loaded"),
        (Bug::LoadIgnoresTerm, "a load with a lower term is refused"),
        (Bug::RefusedLoadLowersTerm, "a refused load leaves the term"),
        (Bug::RefusesTheSameTerm, "the same term can commit and load again"),
        (Bug::HidesDeposal, "must be `StoreError::Deposed`"),
        (Bug::WritesBeforeChecking, "a refused commit changes nothing"),
        (Bug::HasSmallTerms, "64-bit numbers"),
        (Bug::ChecksOutsideTransaction, "each one transaction"),
        (Bug::WritesKeyByKey, "each one transaction"),
    ];
    for (bug, rule) in cases {
        let database = Arc::default();
        let outcome = check_store(async || Connection::open(&database, Some(bug))).await;
        assert!(
            outcome.as_ref().is_err_and(|error| error.to_string().contains(rule)),
            "{bug:?}: {outcome:?}"
        );
    }
}
