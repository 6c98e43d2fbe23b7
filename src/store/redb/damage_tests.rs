//! A store that was changed behind the server's back is refused, or reads exactly as before.

use std::path::PathBuf;

use proptest::{
    prelude::Rng,
    test_runner::{RngAlgorithm, TestRng},
};
use tempfile::TempDir;

use super::*;
use crate::store::released;

const PAGE: usize = 4096;
/// redb's flags, its layout, and its two commit slots.
const HEADER_BYTES: usize = 320;

/// A store's files as they were at one moment, and what they held.
struct Original {
    dir: TempDir,
    file: Vec<u8>,
    contents: (Index, Vec<Record>),
}

fn open(dir: &Path) -> Redb {
    Redb::claim(dir, 1 << 20).unwrap()
}

impl Original {
    /// As 0.2.0 left it.
    fn released() -> Self {
        let dir = released::data_dir(2);
        let file = fs::read(dir.path().join("state.redb")).unwrap();
        let contents = open(dir.path()).load().unwrap();
        Self { dir, file, contents }
    }

    /// One commit for each record, so that the file also holds outdated pages. Returns it still open.
    fn write_by_commits(dir: &Path) -> (Redb, (Index, Vec<Record>)) {
        let mut store = open(dir);
        store.load().unwrap();
        let records = Self::released().contents.1;
        for (index, record) in (1..).zip(&records) {
            store.commit(index, &[(record.key(), Some(record.clone()))]).unwrap();
        }
        (store, (records.len() as Index, records))
    }

    fn stopped() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (store, contents) = Self::write_by_commits(dir.path());
        drop(store);
        Self { file: fs::read(dir.path().join("state.redb")).unwrap(), dir, contents }
    }

    fn killed() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let (_store, contents) = Self::write_by_commits(dir.path());
        Self { file: fs::read(dir.path().join("state.redb")).unwrap(), dir, contents }
    }

    fn path(&self) -> PathBuf {
        self.dir.path().join("state.redb")
    }

    fn pages_in_use(&self) -> Vec<usize> {
        let pages = self.file.chunks(PAGE).enumerate();
        pages.filter(|(_, page)| page.iter().any(|byte| *byte != 0)).map(|(number, _)| number).collect()
    }

    /// Opens the file after `damage`, with no net for panics. If it is accepted, it must be whole and writable.
    fn is_refused_after(&self, what: &str, damage: impl FnOnce(&mut Vec<u8>)) -> bool {
        let mut file = self.file.clone();
        damage(&mut file);
        fs::write(self.path(), file).unwrap();
        let mut store = open(self.dir.path());
        match store.open_and_read() {
            Err(OpenError::Damaged(_)) => true,
            Err(other) => panic!("{what}: {other}"),
            Ok(contents) => {
                assert!(contents == self.contents, "{what}: served as different data");
                store.commit(contents.0, &[]).unwrap();
                false
            }
        }
    }

    fn is_refused_after_flip(&self, bit: usize) -> bool {
        self.is_refused_after(&format!("bit {bit}"), |file| file[bit / 8] ^= 1 << (bit % 8))
    }
}

/// `UNMOOR_FLIPS` asks for a longer run, which also tries every bit of the header.
#[test]
fn a_flipped_bit_is_refused_or_harmless() {
    let asked: Option<usize> = std::env::var("UNMOOR_FLIPS").ok().map(|count| count.parse().unwrap());
    let flips = asked.unwrap_or(100);
    let mut random = TestRng::deterministic_rng(RngAlgorithm::ChaCha);
    for original in [Original::released(), Original::stopped(), Original::killed()] {
        let pages = original.pages_in_use();
        let mut refused = 0;
        for _ in 0..flips {
            let page = pages[random.next_u32() as usize % pages.len()];
            let bit = page * PAGE * 8 + random.next_u32() as usize % (PAGE * 8);
            refused += usize::from(original.is_refused_after_flip(bit));
        }
        assert!(refused > 0, "no flip hit a page that matters");
        println!("{refused} of {flips} flips were refused");

        // No checksum covers the byte of flags, one of which picks the commit slot.
        let header = if asked.is_some() { 0..HEADER_BYTES * 8 } else { 9 * 8..10 * 8 };
        for bit in header {
            original.is_refused_after_flip(bit);
        }
    }
}

#[test]
fn a_page_that_is_zeroed_or_swapped_is_refused_or_harmless() {
    let original = Original::stopped();
    let mut refused = 0;
    for pair in original.pages_in_use().windows(2) {
        let first = pair[0] * PAGE;
        let second = pair[1] * PAGE;
        let zero = |file: &mut Vec<u8>| file[first..first + PAGE].fill(0);
        let swap = |file: &mut Vec<u8>| {
            for at in 0..PAGE {
                file.swap(first + at, second + at);
            }
        };
        refused += usize::from(original.is_refused_after(&format!("zeroed {pair:?}"), zero));
        refused += usize::from(original.is_refused_after(&format!("swapped {pair:?}"), swap));
    }
    assert!(refused > 2);
}

#[test]
fn a_truncated_file_is_refused() {
    for original in [Original::released(), Original::stopped()] {
        let whole = original.file.len();
        for length in [0, 1, 9, HEADER_BYTES, PAGE, 2 * PAGE, whole / 2, whole - PAGE, whole - 1] {
            assert!(original.is_refused_after(&format!("{length} bytes"), |file| file.truncate(length)));
        }
    }
}

#[test]
fn after_a_crash_truncation_is_refused_unless_it_cut_only_free_space() {
    let original = Original::killed();
    assert!(!original.is_refused_after("nothing", |_| ()));
    for page in original.pages_in_use() {
        original.is_refused_after(&format!("{page} pages"), |file| file.truncate(page * PAGE));
    }
}

#[test]
fn after_a_crash_a_lost_commit_is_refused_until_the_operator_accepts_it() {
    let original = Original::killed();
    let mut file = original.file.clone();
    // A byte in the slot of the last commit.
    let slot = usize::from(file[9] & 1);
    file[64 + slot * 128 + 20] ^= 1;
    fs::write(original.path(), file).unwrap();
    let load = || open(original.dir.path()).load();
    assert!(load().unwrap_err().0.contains("was acknowledged"));
    assert!(load().unwrap_err().0.contains("it is missing"));
    fs::rename(original.dir.path().join("state.redb.kept-1"), original.path()).unwrap();
    assert_eq!(load().unwrap().0, original.contents.0 - 1);
}

#[test]
fn a_record_under_the_wrong_key_is_refused() {
    let original = Original::released();
    let database = Database::open(original.path()).unwrap();
    let write = database.begin_write().unwrap();
    let rows = released::fixture(2).1;
    write.open_table(RECORDS).unwrap().insert(&rows[0].0[..], &rows[1].1[..]).unwrap();
    write.commit().unwrap();
    drop(database);
    assert!(open(original.dir.path()).load().unwrap_err().0.contains("under another's key"));
}

#[test]
fn a_missing_file_is_refused_at_every_start() {
    for dir in [released::data_dir(2), Original::stopped().dir] {
        fs::remove_file(dir.path().join("state.redb")).unwrap();
        for _ in 0..2 {
            let error = open(dir.path()).load().unwrap_err().0;
            assert!(error.contains("it is missing") && error.contains("--restore"), "{error}");
        }
    }
}

#[test]
fn a_first_start_that_was_killed_after_any_step_starts_again() {
    let steps: [fn(&Redb); 4] = [
        |_| (),
        |store| fs::write(store.dir.draft(), "half written").unwrap(),
        |store| store.write_draft(0, &[]).unwrap(),
        |store| store.dir.install_draft().unwrap(),
    ];
    for count in 1..=steps.len() {
        let dir = tempfile::tempdir().unwrap();
        let killed = open(dir.path());
        for step in &steps[..count] {
            step(&killed);
        }
        drop(killed);
        assert_eq!(open(dir.path()).load().unwrap(), (0, Vec::new()), "after {count} steps");
    }
}
