//! Storage plugins whose counts disagree with what the nodes say.

use unmoor_state::model::shell_operand;

use super::survey::Survey;
use crate::{
    nomad::seen,
    wire::finding::{Finding, Severity},
};

type Instances = fn(&seen::Node) -> &seen::Map<seen::Instance>;

pub fn miscounted(survey: &Survey) -> Vec<Finding> {
    let mut troubles = Vec::new();
    for plugin in survey.plugins.iter().filter(|_| survey.nodes.is_some()) {
        let (id, status) =
            (&plugin.id, format!("nomad plugin status -type=csi -verbose {}", shell_operand(&plugin.id)));
        let parts: [(&str, Instances, usize, usize); 2] = [
            (
                "controllers",
                |node| &node.controllers,
                plugin.controllers_healthy,
                plugin.controllers_expected,
            ),
            ("node plugins", |node| &node.mounters, plugin.nodes_healthy, plugin.nodes_expected),
        ];
        for (part, instances, said_healthy, said_expected) in parts {
            let found: Vec<_> =
                survey.nodes().filter_map(|node| Some((node, instances(node).as_ref()?.get(id)?))).collect();
            let healthy = found.iter().filter(|(node, instance)| node.is_ready() && instance.healthy).count();
            // A host that embeds our engine may reach one controller with no node.
            let hosted = usize::from(survey.is_ours && part == "controllers" && said_healthy == healthy + 1);
            let present = found.iter().filter(|(node, _)| !node.is_down()).count() + hosted;
            let (text, fix) = if said_healthy != healthy + hosted {
                let is_stale = found.iter().any(|(node, instance)| node.is_down() && instance.healthy);
                let cause =
                    if is_stale { "; it counts nodes that are down, until they are collected" } else { "" };
                let fix = if is_stale { "nomad system gc".into() } else { status.clone() };
                (
                    format!("counts {said_healthy} healthy {part}, and ready nodes report {healthy}{cause}"),
                    fix,
                )
            } else if said_expected > present {
                (
                    format!("expects {said_expected} {part}, and the nodes that are not down have {present}"),
                    status.clone(),
                )
            } else {
                continue;
            };
            troubles.push(
                Finding::new(Severity::Stuck, "plugin-count", format!("plugin {id} {text}")).fixed_by(fix),
            );
        }
        if plugin.controller_required && plugin.controllers_healthy == 0 {
            let text = format!("plugin {id} has no healthy controller, so none of its volumes can move");
            troubles.push(Finding::new(Severity::Stuck, "plugin-no-controller", text).shown_by(status));
        }
    }
    troubles
}
