//! The stored format: its version, and keys and records as bytes.

use std::borrow::Borrow;

use unmoor_state::model::{JobKey, Key, Record, Target, VolumeKey};

/// Raised when a release stores something that the one before it would misread or lose.
pub const FORMAT: u64 = 3;

/// A store is marked with the oldest format that holds all it has been given, so that an older
/// version can read it until a newer feature is used.
pub fn format_of(records: impl Iterator<Item = impl Borrow<Record>>) -> u64 {
    records.map(|record| record.borrow().format()).fold(1, u64::max)
}

pub fn check_format(found: u64) -> Result<(), String> {
    if found <= FORMAT {
        return Ok(());
    }
    Err(format!(
        "it has format {found}, and this version of unmoor reads up to {FORMAT}; run the newer version"
    ))
}

/// A letter for the table, then the identity. Names hold no NUL, so one can part them.
pub fn encode_key(key: &Key) -> Vec<u8> {
    let job = |job: &JobKey| [job.namespace.as_bytes(), b"\0", job.id.as_bytes()].concat();
    let volume = |volume: &VolumeKey| [volume.namespace.as_bytes(), b"\0", volume.id.as_bytes()].concat();
    match key {
        Key::Namespace(name) => [b"s", name.as_bytes()].concat(),
        Key::Node(id) => [&b"n"[..], id.0.as_bytes()].concat(),
        Key::Job(key) => [&b"j"[..], &job(key)].concat(),
        Key::JobVersion(key, revision) => [&b"v"[..], &job(key), b"\0", &revision.to_be_bytes()].concat(),
        Key::Alloc(id) => [&b"a"[..], id.0.as_bytes()].concat(),
        Key::Eval(id) => [&b"e"[..], id.0.as_bytes()].concat(),
        Key::Deployment(id) => [&b"r"[..], id.0.as_bytes()].concat(),
        Key::Policy(name) => [b"l", name.as_bytes()].concat(),
        Key::Token(id) => [&b"t"[..], id.0.as_bytes()].concat(),
        Key::FleetDrain(id) => [&b"f"[..], id.0.as_bytes()].concat(),
        Key::Bootstrap => b"b".into(),
        Key::Cluster => b"i".into(),
        Key::HostFeed => b"h".into(),
        Key::Intent(key) => [&b"w"[..], key.node.0.as_bytes(), &encode_target(&key.target)].concat(),
        Key::History(sequence) => [&b"y"[..], &sequence.to_be_bytes()].concat(),
        Key::Outbox => b"o".into(),
        Key::HookRun(node, purpose) => [&b"k"[..], node.0.as_bytes(), purpose.spelling().as_bytes()].concat(),
        Key::FenceAttempt(node) => [&b"x"[..], node.0.as_bytes()].concat(),
        Key::RuleMark(node, rule) => [&b"m"[..], node.0.as_bytes(), rule.as_bytes()].concat(),
        Key::Plugin(id) => [b"p", id.as_bytes()].concat(),
        Key::Volume(key) => [&b"d"[..], &volume(key)].concat(),
        Key::Attachment(key) => [&b"c"[..], &volume(&key.volume), b"\0", key.node.0.as_bytes()].concat(),
    }
}

fn encode_target(target: &Target) -> Vec<u8> {
    match target {
        Target::Eligibility => b"e".into(),
        Target::Power => b"p".into(),
        Target::Volume(volume) => [b"v", volume.as_bytes()].concat(),
        Target::Alloc(id) => [&b"a"[..], id.0.as_bytes()].concat(),
        Target::Emptiness => b"i".into(),
    }
}

pub fn encode(record: &Record) -> Result<Vec<u8>, rmp_serde::encode::Error> {
    record.to_bytes()
}

pub fn decode(bytes: &[u8]) -> Result<Record, String> {
    Record::from_bytes(bytes).map_err(|error| format!("a record cannot be read: {error}"))
}
