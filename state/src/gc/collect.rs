//! Forgetting records.

use super::garbage::{GcThresholds, is_garbage};
use crate::{
    model::{Applied, Key, Txn},
    volume::claims,
};

/// Each record is judged again, since anything may have happened to it after it was picked.
pub(crate) fn collect(txn: &mut Txn<'_>, keys: &[Key], thresholds: &GcThresholds) -> Applied {
    for key in keys {
        if !is_garbage(txn, key, thresholds) {
            continue;
        }
        match key {
            // The job goes first, so that no finished allocation is ever missing from a job that could run it again.
            Key::Job(job) => txn.set_job(job, None),
            Key::Attachment(at) => claims::retry(txn, std::slice::from_ref(at)),
            _ => txn.delete(key),
        }
    }
    Ok(Vec::new())
}
