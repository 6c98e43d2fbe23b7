//! The rules that a host's store must keep, as a check that the host can run.

use std::collections::BTreeMap;

use super::{Store, StoreError};
use crate::{api::Error, text::clipped};

type Values = BTreeMap<String, Vec<u8>>;
type Writes = BTreeMap<String, Option<Vec<u8>>>;

const LARGE_VALUE_BYTES: usize = 1 << 20;
const LARGE_COMMIT_KEYS: usize = 2000;
/// It does not fit in 32 bits, and sorts before the smaller terms of this check as text.
const LARGE_TERM: u64 = 10_000_000_000;
/// How many times a commit races with a new term's load.
const RACES: u64 = 32;

/// Tests an implementation of [`Store`]. The error names the first rule that it breaks.
///
/// Each call of `connect` must give a new connection to the same storage, as a restarted process would make. The storage
/// must be empty at first, and is left with test data and a high term, so use a scratch one. The largest value has
/// 1 MiB, and the largest commit 2,000 keys. This cannot show that a commit survives a loss of power.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), unmoor::Error> {
/// let store = unmoor::attach::MemoryStore::new();
/// unmoor::attach::check_store(async || store.clone()).await
/// # }
/// ```
pub async fn check_store<S: Store>(mut connect: impl AsyncFnMut() -> S) -> Result<(), Error> {
    let mut check = Check { expected: Values::new(), rule: "a new store is empty" };
    let first = connect().await;
    check.load(&first, 0).await?;
    check.writes(&first).await?;
    drop(first);

    check.rule = "a new connection finds what was committed";
    let old = connect().await;
    check.load(&old, 2).await?;

    check.rule = "a higher term can load";
    let new = connect().await;
    check.load(&new, 3).await?;
    drop(new);

    let new = connect().await;
    check.terms(&old, &new).await?;
    check.races(&old, &new).await
}

struct Check {
    /// What the store should hold.
    expected: Values,
    /// The rule that is being checked.
    rule: &'static str,
}

fn put(key: &str, value: impl Into<Vec<u8>>) -> (String, Option<Vec<u8>>) {
    (key.into(), Some(value.into()))
}

fn delete(key: &str) -> (String, Option<Vec<u8>>) {
    (key.into(), None)
}

async fn yield_times(times: u64) {
    for _ in 0..times {
        tokio::task::yield_now().await;
    }
}

impl Check {
    async fn writes(&mut self, store: &impl Store) -> Result<(), Error> {
        let cases: [(&str, Writes); 7] = [
            ("the same term can commit and load again", [put("a", "1"), put("b", "2"), put("c", "3")].into()),
            ("a commit replaces its own keys and leaves the others", [put("a", "4")].into()),
            ("`None` deletes a key, even one that is not there", [delete("b"), delete("absent")].into()),
            ("values are any bytes", [put("bytes", Vec::from_iter(0..=u8::MAX))].into()),
            ("keys have up to 64 bytes", [put(&"k".repeat(64), "5"), put(&"k".repeat(63), "6")].into()),
            ("a large value is kept whole", [put("large", vec![7; LARGE_VALUE_BYTES])].into()),
            (
                "a load returns every key, however many",
                (0..LARGE_COMMIT_KEYS).map(|number| put(&format!("key-{number}"), "8")).collect(),
            ),
        ];
        for (rule, writes) in cases {
            self.rule = rule;
            self.commit(store, 0, writes).await?;
            self.load(store, 0).await?;
        }
        // The later rules load often, and should not pay for this data each time.
        self.rule = "`None` deletes a key";
        let writes = self.expected.keys().skip(1).map(|key| delete(key)).collect();
        self.commit(store, 0, writes).await?;
        self.load(store, 0).await
    }

    /// `old` has loaded in term 2, and a connection that is now closed in term 3.
    async fn terms(&mut self, old: &impl Store, new: &impl Store) -> Result<(), Error> {
        let late_writes = || Writes::from([put("late", "9"), delete("a")]);

        self.rule = "a commit is refused once a higher term has loaded";
        self.deposed(old.commit(2, late_writes()).await)?;

        self.rule = "a load with a lower term is refused";
        self.deposed(new.load(2).await)?;

        self.rule = "a refused load leaves the term as it was";
        self.deposed(old.commit(2, late_writes()).await)?;

        self.rule = "a refused commit changes nothing";
        self.load(new, 3).await?;

        self.rule = "terms are compared as 64-bit numbers";
        self.load(new, LARGE_TERM).await?;
        self.deposed(old.load(u64::from(u32::MAX)).await)?;
        self.commit(new, LARGE_TERM, [put("a", "10")].into()).await
    }

    /// A new leader must see all of the old one's last commit, or else that commit must be refused.
    async fn races(&mut self, old: &impl Store, new: &impl Store) -> Result<(), Error> {
        self.rule = "a commit and a load are each one transaction, with the check of the term";
        for race in 0..RACES {
            let term = LARGE_TERM + race;
            self.load(old, term).await?;
            let writes: Writes = (0..8).map(|key| put(&format!("race-{key}"), race.to_string())).collect();
            let (committed, loaded) = tokio::join!(
                biased;
                async {
                    yield_times(race % 4).await;
                    old.commit(term, writes.clone()).await
                },
                async {
                    yield_times(race / 4).await;
                    new.load(term + 1).await
                }
            );
            match (committed, loaded) {
                (Ok(()), Ok(found)) => {
                    self.expect(writes);
                    self.compare(&found)?;
                }
                (Err(StoreError::Deposed), Ok(found)) => self.compare(&found)?,
                // A database may abort either of two transactions that conflict.
                (committed, _) => {
                    let found = new.load(term + 1).await.map_err(|error| self.failed("a load", &error))?;
                    if committed.is_ok() || found != self.expected {
                        self.expect(writes);
                    }
                    self.compare(&found)?;
                }
            }
        }
        self.load(new, LARGE_TERM + RACES).await
    }

    async fn load(&self, store: &impl Store, term: u64) -> Result<(), Error> {
        self.compare(&store.load(term).await.map_err(|error| self.failed("a load", &error))?)
    }

    async fn commit(&mut self, store: &impl Store, term: u64, writes: Writes) -> Result<(), Error> {
        store.commit(term, writes.clone()).await.map_err(|error| self.failed("a commit", &error))?;
        self.expect(writes);
        Ok(())
    }

    fn expect(&mut self, writes: Writes) {
        for (key, value) in writes {
            match value {
                Some(value) => self.expected.insert(key, value),
                None => self.expected.remove(&key),
            };
        }
    }

    fn compare(&self, found: &Values) -> Result<(), Error> {
        for (key, value) in &self.expected {
            match found.get(key) {
                None => return Err(self.broken(&format!("a load lacks the key `{key}`"))),
                Some(found) if found != value => {
                    return Err(self.broken(&format!("a load gave the wrong value for `{key}`")));
                }
                Some(_) => {}
            }
        }
        match found.keys().find(|key| !self.expected.contains_key(*key)) {
            Some(key) => Err(self
                .broken(&format!("a load gave the key `{}`, which should not be there", clipped(key, 128)))),
            None => Ok(()),
        }
    }

    fn deposed<T>(&self, outcome: Result<T, StoreError>) -> Result<(), Error> {
        match outcome {
            Err(StoreError::Deposed) => Ok(()),
            Err(error) => Err(self.broken(&format!("the error must be `StoreError::Deposed`, not: {error}"))),
            Ok(_) => Err(self.broken("a call with the lower term was accepted")),
        }
    }

    fn failed(&self, call: &str, error: &StoreError) -> Error {
        self.broken(&format!("{call} failed: {error}"))
    }

    fn broken(&self, finding: &str) -> Error {
        Error::invalid(format!("the store breaks the rule that {}: {finding}", self.rule))
    }
}
