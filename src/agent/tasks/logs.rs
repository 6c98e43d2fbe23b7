//! A task's output, in files named `TASK.stdout.N` and `TASK.stderr.N`, of which the highest is the newest.

use std::{
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    process::Child,
    thread::{self, JoinHandle},
};

use crate::wire::protocol::LogRule;

/// Copies the child's output into files until it is closed.
pub fn collect(child: &mut Child, start: &Path, rule: LogRule) -> Vec<JoinHandle<()>> {
    let spawn_collector = |name: &str, mut stream: Box<dyn Read + Send>| {
        let mut files = Rotation::resume(start.with_added_extension(name), rule);
        thread::spawn(move || {
            // On a full disk, output is lost rather than the task blocked.
            while io::copy(&mut stream, &mut files).is_err() {}
        })
    };
    let stdout = child.stdout.take().map(|stream| spawn_collector("stdout", Box::new(stream)));
    stdout
        .into_iter()
        .chain(child.stderr.take().map(|stream| spawn_collector("stderr", Box::new(stream))))
        .collect()
}

struct Rotation {
    stem: PathBuf,
    rule: LogRule,
    number: u64,
    /// The current file and its size.
    open: Option<(File, u64)>,
}

impl Rotation {
    /// Goes on in the newest file that an earlier run left.
    fn resume(stem: PathBuf, rule: LogRule) -> Self {
        let siblings = stem
            .parent()
            .and_then(|dir| fs::read_dir(dir).ok())
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path());
        let numbers = siblings
            .filter(|path| path.with_extension("") == stem)
            .filter_map(|path| path.extension()?.to_str()?.parse().ok());
        let mut rotation = Self { number: numbers.max().unwrap_or(0), stem, rule, open: None };
        rotation.open = rotation.open_current().ok();
        rotation
    }

    fn path(&self, number: u64) -> PathBuf {
        self.stem.with_added_extension(number.to_string())
    }

    fn open_current(&self) -> io::Result<(File, u64)> {
        let file = File::options().create(true).append(true).open(self.path(self.number))?;
        file.metadata().map(|metadata| (file, metadata.len()))
    }
}

impl Write for Rotation {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let limit = self.rule.max_file_bytes.max(1);
        let (mut file, mut size) = self.open.take().map_or_else(|| self.open_current(), Ok)?;
        if size >= limit {
            self.number = self.number.saturating_add(1);
            if let Some(oldest) = self.number.checked_sub(self.rule.max_files.max(1).into()) {
                let _ = fs::remove_file(self.path(oldest));
            }
            (file, size) = self.open_current()?;
        }
        let space_left = usize::try_from(limit.saturating_sub(size)).unwrap_or(usize::MAX);
        let written = file.write(&bytes[..bytes.len().min(space_left)])?;
        self.open = Some((file, size + written as u64));
        Ok(written)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_fill_in_turn_across_runs_and_the_oldest_go() {
        let dir = tempfile::tempdir().unwrap();
        for text in ["abcdef", "ghijk"] {
            let rule = LogRule { max_files: 2, max_file_bytes: 4 };
            Rotation::resume(dir.path().join("a.b.stdout"), rule).write_all(text.as_bytes()).unwrap();
        }
        let read = |number| fs::read_to_string(dir.path().join(format!("a.b.stdout.{number}"))).ok();
        assert_eq!([0, 1, 2].map(read), [None, Some("efgh".into()), Some("ijk".into())]);
    }
}
