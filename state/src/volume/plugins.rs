//! The records of storage plugins, built from what nodes and the host report.

use std::{collections::BTreeSet, sync::Arc};

use super::claims;
use crate::model::{Applied, AttachmentKey, Capability, Name, NodeId, Plugin, PluginInstance, Refusal, Txn};

fn plugin_to_edit(txn: &Txn<'_>, id: &Name) -> Plugin {
    txn.plugin(id).map(|plugin| Plugin::clone(plugin)).unwrap_or_else(|| Plugin {
        id: id.clone(),
        provider: String::new(),
        version: String::new(),
        controller_required: false,
        capabilities: BTreeSet::new(),
        hosted: false,
        created_at: txn.now,
        modified_at: txn.now,
        create_index: txn.index,
        modify_index: txn.index,
    })
}

/// The plugin's record, with what one of its instances reports.
fn updated_plugin(txn: &Txn<'_>, instance: &PluginInstance) -> Plugin {
    let mut plugin = plugin_to_edit(txn, &instance.id);
    if !instance.provider.is_empty() {
        plugin.provider = instance.provider.clone();
        plugin.version = instance.version.clone();
    }
    if instance.controller_required {
        plugin.controller_required = true;
    }
    if instance.kind.controls() {
        plugin.controller_required = true;
        plugin.capabilities =
            instance.capabilities.iter().copied().filter(|can| *can != Capability::Stage).collect();
    }
    plugin
}

/// Records the plugins that a node has just reported. Calls that failed there may now work.
pub(crate) fn record_instances(
    txn: &mut Txn<'_>,
    node: NodeId,
    old: &[PluginInstance],
    new: &[PluginInstance],
) {
    for instance in new {
        if !instance.healthy || old.contains(instance) {
            continue;
        }
        let plugin = updated_plugin(txn, instance);
        txn.set_plugin(&instance.id, Some(plugin));
        let affected: Vec<AttachmentKey> = if instance.kind.controls() {
            txn.failing_attachments()
                .filter(|attachment| attachment.plugin == instance.id)
                .map(|attachment| attachment.key())
                .collect()
        } else {
            txn.attachments_on(node).map(|attachment| attachment.key()).collect()
        };
        claims::retry(txn, &affected);
    }
}

/// Replaces the list of controllers that the host reaches by itself.
pub(super) fn host_controllers(txn: &mut Txn<'_>, controllers: &[PluginInstance]) -> Applied {
    Refusal::unless_empty(controllers.iter().flat_map(PluginInstance::problems).collect())?;
    let hosted: Vec<Arc<Plugin>> = txn.plugins().filter(|plugin| plugin.hosted).cloned().collect();
    for plugin in hosted {
        if !controllers.iter().any(|controller| controller.id == plugin.id) {
            txn.set_plugin(&plugin.id, Some(Plugin { hosted: false, ..Plugin::clone(&plugin) }));
        }
    }
    for controller in controllers {
        let plugin = Plugin { hosted: true, ..updated_plugin(txn, controller) };
        txn.set_plugin(&controller.id, Some(plugin));
    }
    Ok(Vec::new())
}

pub(super) fn delete(txn: &mut Txn<'_>, id: &Name) -> Applied {
    let plugin = txn.plugin(id).ok_or_else(|| Refusal::NoSuchPlugin(id.clone()))?;
    let tally = txn.plugin_tally(id);
    if plugin.hosted || !tally.is_empty() {
        let only_controllers = tally.controllers.iter().filter(|node| !tally.nodes.contains(node));
        let instances = tally.nodes.len() + only_controllers.count();
        return Err(Refusal::Conflict(format!(
            "plugin in use: {id} has {} volumes, {} jobs and {} instances; remove those first",
            tally.volumes.len(),
            tally.jobs.len(),
            instances + usize::from(plugin.hosted)
        )));
    }
    txn.set_plugin(id, None);
    Ok(Vec::new())
}
