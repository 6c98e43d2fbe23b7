//! The directory of a network file system that a volume's context names.
//!
//! The NFS and SMB drivers mount what the context says and ignore the volume's external ID, so volumes
//! with one external ID can be different storage.

use crate::model::Labels;

/// A directory on a file server, with the differences of spelling removed.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Share {
    server: Option<String>,
    path: Vec<String>,
}

impl Share {
    /// Reads NFS's `server` and `share`, or SMB's `source`, and the `subdir` of both.
    pub fn named_by(context: &Labels) -> Option<Self> {
        let subdir = value_of(context, "subdir").unwrap_or_default();
        if let Some(share) = value_of(context, "share") {
            let server = value_of(context, "server").map(|host| host.trim_end_matches('.').to_lowercase());
            return Some(Self { server, path: components(&format!("{share}/{subdir}")) });
        }
        // SMB ignores letter case, takes either slash, and has the server as the start of the path.
        let source = value_of(context, "source")?;
        let path = format!("{source}/{subdir}").to_lowercase().replace('\\', "/");
        path.starts_with("//").then(|| Self { server: None, path: components(&path) })
    }

    /// Whether a file could be in both: they are the same directory, or one contains the other.
    pub fn overlaps(&self, other: &Self) -> bool {
        if let (Some(ours), Some(theirs)) = (&self.server, &other.server)
            && ours != theirs
        {
            return false;
        }
        self.path.starts_with(&other.path) || other.path.starts_with(&self.path)
    }
}

/// The drivers ignore the letter case of these keys.
fn value_of<'c>(context: &'c Labels, wanted: &str) -> Option<&'c str> {
    let (_, value) = context.iter().find(|(key, _)| key.eq_ignore_ascii_case(wanted))?;
    (!value.is_empty()).then_some(value)
}

fn components(path: &str) -> Vec<String> {
    let mut components = Vec::new();
    for component in path.split('/') {
        match component {
            "" | "." => {}
            ".." => drop(components.pop()),
            name => components.push(name.to_owned()),
        }
    }
    components
}
