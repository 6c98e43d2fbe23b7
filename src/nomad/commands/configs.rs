//! The configuration of each engine on Nomad: the maintainer's, which acts on its policy, and any other's.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use unmoor_actors::HeartbeatSettings;
use unmoor_state::volume::Release;

use crate::{
    api::Error,
    config::Config,
    nomad::{
        api::Nomad,
        variables::{self, Notes},
    },
};

/// The maintainer's policy, less its commands and secrets.
const OUTLINE: &str = "unmoor/maintenance";
/// Nomad lengthens its TTLs so that it gets at most 50 heartbeats a second.
const NOMADS_TTL_PER_NODE: Duration = Duration::from_millis(20);

/// Nomad has already decided which nodes are lost, and only a fence frees their claims.
pub fn for_engine(mut config: Config) -> Config {
    let settings = &mut config.settings;
    settings.heartbeat = spread_of_losses(&settings.heartbeat);
    settings.brake.enabled = false;
    settings.volumes.lost.release = Release::Manual;
    settings.attach = settings.attach.for_nomad();
    config
}

/// Nomad gives each node a TTL of up to twice the least one. So nodes that are cut off together can go down that far
/// apart, and a fence waits that long.
fn spread_of_losses(nomads: &HeartbeatSettings) -> HeartbeatSettings {
    let is_default = nomads.ttl_per_node == HeartbeatSettings::default().ttl_per_node;
    let ttl_per_node = if is_default { NOMADS_TTL_PER_NODE } else { nomads.ttl_per_node };
    HeartbeatSettings {
        min_ttl: nomads.min_ttl * 2,
        ttl_per_node: ttl_per_node * 2,
        grace: Duration::ZERO,
        ..*nomads
    }
}

/// Lets other processes explain what the maintainer's fleet drains, rules and fences wait for.
pub async fn publish_outline(nomad: &Nomad, config: &Config) -> Result<(), Error> {
    let HeartbeatSettings { min_ttl, ttl_per_node, .. } = config.settings.heartbeat;
    let text = format!(
        "[heartbeat]\nmin_ttl = '{}'\nttl_per_node = '{}'\n{}",
        humantime::format_duration(min_ttl),
        humantime::format_duration(ttl_per_node),
        config.maintenance_outline
    );
    variables::put(nomad, OUTLINE, BTreeMap::from([("toml".into(), text)])).await
}

/// For a reader, or a leader that is not the maintainer. It has its own policy, or else that of a live maintainer.
pub async fn for_bystander(nomad: &Nomad, own: &Config, notes: &Notes) -> Result<Config, Error> {
    let mut config = own.clone();
    if !own.settings.maintenance.is_in_use()
        && notes.has_live_maintainer()
        && let Some(outline) = read_outline(nomad).await?
    {
        config.settings.maintenance = outline.settings.maintenance;
        config.settings.heartbeat = outline.settings.heartbeat;
    }
    Ok(run_elsewhere(config))
}

pub fn run_elsewhere(config: Config) -> Config {
    let mut config = for_engine(config);
    Arc::make_mut(&mut config.settings.maintenance).is_run_elsewhere = true;
    config
}

/// `None` also if it cannot be parsed, as when this machine lacks one of its time zones.
async fn read_outline(nomad: &Nomad) -> Result<Option<Config>, Error> {
    let variable = variables::read(nomad, OUTLINE).await?;
    Ok(variable.and_then(|variable| variable.items.get("toml")?.parse().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fence_waits_for_the_longest_ttl_that_nomad_gives() {
        for (text, nodes, seconds) in
            [("", 3, 20), ("", 500, 20), ("", 5000, 200), ("[heartbeat]\nmin_ttl = '1s'", 3, 2)]
        {
            let heartbeat = for_engine(text.parse().unwrap()).settings.heartbeat;
            assert_eq!(heartbeat.ttl(nodes), Duration::from_secs(seconds), "{text} {nodes}");
        }
    }
}
