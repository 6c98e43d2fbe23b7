//! Restoring into a data directory, whatever it holds.

use tempfile::TempDir;
use unmoor_actors::Backend;

use super::*;
use crate::{engine::Engine, store::released};

struct Machine {
    root: TempDir,
    saved: State,
}

impl Machine {
    fn with_snapshot() -> Self {
        let (index, rows) = released::fixture(3);
        let records = rows.iter().map(|(_, value)| crate::store::codec::decode(value).unwrap());
        let machine = Self { root: tempfile::tempdir().unwrap(), saved: State::load(index, records) };
        fs::write(machine.path("backup"), snapshot::encode(&machine.saved).unwrap()).unwrap();
        machine
    }

    fn path(&self, name: &str) -> PathBuf {
        self.root.path().join(name)
    }

    fn restore(&self, file: &str) -> Result<Outcome, Error> {
        before_start(&Config::default(), &self.path("data"), &self.path(file))
    }

    fn store(&self) -> Redb {
        Redb::claim(&self.path("data"), 1 << 20).unwrap()
    }

    #[track_caller]
    fn assert_restores(&self) {
        assert_eq!(self.restore("backup").unwrap(), Outcome::Restored);
        let (index, records) = self.store().load().unwrap();
        assert!(index > self.saved.index() + INDEX_GAP);
        let restored = State::load(index, records);
        assert_eq!(restored.cluster_id(), self.saved.cluster_id());
        assert!(self.saved.records().all(|record| restored.record(&record.key()).is_some()));
    }
}

#[test]
fn a_flag_that_is_left_in_place_never_fleet_drains_back_again() {
    let machine = Machine::with_snapshot();
    machine.assert_restores();
    let mut store = machine.store();
    let later = store.load().unwrap().0 + 1;
    store.commit(later, &[]).unwrap();
    drop(store);

    fs::write(machine.path("backup"), snapshot::encode(&State::load(7, [])).unwrap()).unwrap();
    assert_eq!(machine.restore("backup").unwrap(), Outcome::AlreadyRestored, "the file was replaced");
    fs::remove_file(machine.path("backup")).unwrap();
    assert_eq!(machine.restore("backup").unwrap(), Outcome::AlreadyRestored, "the file was deleted");
    assert_eq!(machine.store().load().unwrap().0, later);
    fs::write(machine.path("data/state.redb"), "").unwrap();
    assert_eq!(machine.restore("backup").unwrap(), Outcome::AlreadyRestored, "the store was damaged");
}

#[test]
fn a_damaged_store_is_kept_aside_each_time() {
    let machine = Machine::with_snapshot();
    machine.store().load().unwrap();
    for (number, damaged) in [(1, ""), (2, "no database")] {
        fs::write(machine.path("data/state.redb"), damaged).unwrap();
        machine.assert_restores();
        let kept = machine.path(&format!("data/state.redb.kept-{number}"));
        assert_eq!(fs::read_to_string(kept).unwrap(), damaged);
        forget(&StoreConfig::default(), &machine.path("data"));
    }
}

#[test]
fn a_cluster_is_not_overwritten() {
    let machine = Machine::with_snapshot();
    let dir = released::data_dir(2);
    let error = before_start(&Config::default(), dir.path(), &machine.path("backup")).unwrap_err();
    assert!(error.to_string().contains("already holds a cluster"), "{error}");
    let contents = Redb::claim(dir.path(), 1 << 20).unwrap().load().unwrap();
    released::assert_whole(contents, released::fixture(2));
}

#[test]
fn a_new_cluster_that_nobody_has_used_is_replaced() {
    let machine = Machine::with_snapshot();
    drop(Engine::start(Config::default(), machine.path("data")).unwrap());
    machine.assert_restores();
    assert!(machine.path("data/state.redb.kept-1").exists());
}

#[test]
fn a_restore_that_crashed_is_done_again_and_starts_no_new_cluster() {
    for has_receipt in [false, true] {
        let machine = Machine::with_snapshot();
        machine.assert_restores();
        fs::rename(machine.path("data/state.redb"), machine.path("data/state.redb.new")).unwrap();
        if !has_receipt {
            fs::remove_file(machine.path("data").join(RECEIPT)).unwrap();
        }
        assert!(machine.store().load().unwrap_err().0.contains("--restore"));
        machine.assert_restores();
    }
}

#[test]
fn a_bad_request_is_refused_before_the_directory_is_made() {
    let machine = Machine::with_snapshot();
    fs::write(machine.path("cut"), &fs::read(machine.path("backup")).unwrap()[..999]).unwrap();
    File::create(machine.path("large")).unwrap().set_len((1 << 20) + 1).unwrap();
    let cases = [
        ("", "absent", "cannot read"),
        ("", "", "not a regular file"),
        ("", "cut", "truncated or damaged"),
        ("", "large", "not a file that `unmoor snapshot save` wrote"),
        ("[http]\nmax_snapshot_mb = 1", "large", "raise [http] max_snapshot_mb"),
        ("[store]\nkind = 'memory'", "backup", "unmoor snapshot restore"),
    ];
    for (config, file, expected) in cases {
        let error = before_start(&config.parse().unwrap(), &machine.path("data"), &machine.path(file));
        assert!(error.as_ref().is_err_and(|error| error.to_string().contains(expected)), "{error:?}");
        assert!(!machine.path("data").exists());
    }
}
