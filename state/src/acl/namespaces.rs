//! Creating, changing and deleting namespaces.

use crate::model::{Applied, DEFAULT_NAMESPACE, JobStatus, Labels, Name, Namespace, Refusal, Txn, VolumeKey};

pub(super) fn put(txn: &mut Txn<'_>, name: &Name, description: &str, meta: &Labels) -> Applied {
    let namespace = Namespace {
        name: name.clone(),
        description: description.into(),
        meta: meta.clone(),
        create_index: txn.namespace(name).map_or(txn.index, |old| old.create_index),
        modify_index: txn.index,
    };
    Refusal::unless_empty(namespace.problems())?;
    txn.set_namespace(name, Some(namespace));
    Ok(Vec::new())
}

pub(super) fn delete(txn: &mut Txn<'_>, name: &Name) -> Applied {
    txn.namespace(name).ok_or_else(|| Refusal::NoSuchNamespace(name.clone()))?;
    if &**name == DEFAULT_NAMESPACE {
        return Err(Refusal::Conflict("the default namespace cannot be deleted".into()));
    }
    if let Some(job) = txn.jobs_in(name).find(|job| txn.job_status(job) != JobStatus::Dead) {
        return Err(Refusal::Conflict(format!(
            "namespace {name:?} still has the job {:?}; stop its jobs first",
            job.key.id
        )));
    }
    let first_volume = txn.volumes(VolumeKey::new(name, "")..).next();
    if let Some(volume) = first_volume.filter(|volume| volume.key.namespace == *name) {
        return Err(Refusal::Conflict(format!(
            "namespace {name:?} still has the volume {:?}; deregister its volumes first",
            volume.key.id
        )));
    }
    txn.set_namespace(name, None);
    Ok(Vec::new())
}
