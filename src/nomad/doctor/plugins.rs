//! Storage plugins whose counts disagree with what the nodes say.

use super::survey::Survey;
use crate::{
    api::wording::shell::shell_operand,
    nomad::seen,
    wire::finding::{Finding, Severity},
};

/// The two halves of a CSI plugin, which are counted separately.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Component {
    Controller,
    Node,
}

pub fn miscounted(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    if survey.nodes.is_none() {
        return findings;
    }
    for plugin in &survey.plugins {
        findings.extend(wrong_count(survey, plugin, Component::Controller));
        findings.extend(wrong_count(survey, plugin, Component::Node));
        if plugin.controller_required && plugin.controllers_healthy == 0 {
            let text =
                format!("plugin {} has no healthy controller, so none of its volumes can move", plugin.id);
            findings.push(
                Finding::new(Severity::Stuck, "plugin-no-controller", text).shown_by(status_command(plugin)),
            );
        }
    }
    findings
}

fn status_command(plugin: &seen::Plugin) -> String {
    format!("nomad plugin status -type=csi -verbose {}", shell_operand(&plugin.id))
}

fn instance_on<'a>(
    node: &'a seen::Node,
    plugin: &seen::Plugin,
    component: Component,
) -> Option<&'a seen::Instance> {
    let instances = match component {
        Component::Controller => &node.controllers,
        Component::Node => &node.mounters,
    };
    instances.as_ref()?.get(&plugin.id)
}

fn wrong_count(survey: &Survey, plugin: &seen::Plugin, component: Component) -> Option<Finding> {
    let (label, counted, expected) = match component {
        Component::Controller => ("controllers", plugin.controllers_healthy, plugin.controllers_expected),
        Component::Node => ("node plugins", plugin.nodes_healthy, plugin.nodes_expected),
    };
    let finding =
        |text: String| Finding::new(Severity::Stuck, "plugin-count", format!("plugin {} {text}", plugin.id));
    let instances: Vec<_> =
        survey.nodes().filter_map(|node| Some((node, instance_on(node, plugin, component)?))).collect();
    let healthy = instances.iter().filter(|(node, instance)| node.is_ready() && instance.healthy).count();
    // A host that embeds our engine may reach one controller with no node.
    let may_be_hosted = survey.is_unmoor && component == Component::Controller;
    let hosted = usize::from(may_be_hosted && counted == healthy + 1);

    if counted != healthy + hosted {
        let text = format!("counts {counted} healthy {label}, and ready nodes report {healthy}");
        if instances.iter().any(|(node, instance)| node.is_down() && instance.healthy) {
            let text = format!("{text}; it counts nodes that are down, until they are collected");
            return Some(finding(text).fixed_by("nomad system gc".into()));
        }
        return Some(finding(text).fixed_by(status_command(plugin)));
    }
    let present = instances.iter().filter(|(node, _)| !node.is_down()).count() + hosted;
    if expected > present {
        let text = format!("expects {expected} {label}, and the nodes that are not down have {present}");
        return Some(finding(text).fixed_by(status_command(plugin)));
    }
    None
}
