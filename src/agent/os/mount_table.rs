//! What the kernel has mounted, whatever a plugin says.

use std::{
    ffi::OsString,
    fs, io,
    os::unix::ffi::OsStringExt,
    path::{Path, PathBuf},
};

use super::disk;

/// The mount points at or below `path`, the latest first.
pub fn mounts_under(path: &Path) -> io::Result<Vec<PathBuf>> {
    let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Ok(Vec::new()) };
    // Only the parent is resolved: a look at a dead mount may hang. A mount point's parent cannot be deleted.
    let Some(parent) = disk::if_present(parent.canonicalize())? else { return Ok(Vec::new()) };
    Ok(find(&fs::read("/proc/self/mountinfo")?, &parent.join(name)))
}

fn find(table: &[u8], path: &Path) -> Vec<PathBuf> {
    let points =
        table.rsplit(|byte| *byte == b'\n').filter_map(|line| line.split(|byte| *byte == b' ').nth(4));
    points.map(unescape).filter(|point| point.starts_with(path)).collect()
}

/// The kernel writes white space and backslashes as a backslash and three octal digits.
fn unescape(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|byte| *byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8));
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mounts_below_a_path_count_and_those_beside_it_do_not() {
        let table = b"1 0 0:1 / /my\\040data/a rw - tmpfs x rw\n2 1 0:2 / /my\\040data/a/b rw - tmpfs x rw\n\
                      3 0 0:3 / /my\\040data/ab rw - tmpfs x rw\n";
        assert_eq!(find(table, Path::new("/my data/a")), ["/my data/a/b", "/my data/a"].map(PathBuf::from));
    }
}
