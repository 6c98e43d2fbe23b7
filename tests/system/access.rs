//! Access control, as the CLI and an agent meet it.

use crate::{nomad_cli::Nomad, support::*};

fn field(text: &str, name: &str) -> String {
    text.lines().find(|line| line.starts_with(name)).unwrap().rsplit("= ").next().unwrap().to_owned()
}

#[test]
fn nomad_cli_sets_up_access_control_and_a_node_joins_with_its_token() {
    let mut cluster = Cluster::start("[acl]\nenabled = true");
    let Some(mut nomad) = Nomad::find(&cluster) else { return };
    nomad.expect("node status", 1, "Permission denied");
    let root = field(&nomad.expect("acl bootstrap", 0, "management"), "Secret ID");
    let again = nomad.expect("acl bootstrap", 1, "ACL bootstrap already done");
    nomad.env = vec![("NOMAD_TOKEN", root.clone())];
    nomad.expect(
        "acl policy apply -description deploys deployer deployer.policy.hcl",
        0,
        "Successfully wrote",
    );
    nomad.expect("acl policy apply broken shop.nomad.hcl", 1, "unknown block \"job\"");
    nomad.expect("acl policy list", 0, "deploys");
    nomad.expect("acl policy info deployer", 0, "may look at nodes");
    let client = nomad.expect("acl token create -name ci -policy deployer -ttl 8h", 0, "client");
    let joiner = field(&nomad.expect("acl token create -name fleet -type node", 0, "node"), "Secret ID");
    assert!(!nomad.expect("acl token list", 0, "fleet").contains(&joiner));
    nomad.expect(&format!("acl token update -name renamed {}", field(&client, "Accessor ID")), 0, "renamed");

    cluster.spawn_agent("a", "");
    assert_eq!(cluster.agents.get_mut("a").unwrap().exit_code(), Some(1));
    assert!(cluster.log("a").contains("joining requires a node token"));
    cluster.env = vec![("NOMAD_TOKEN", joiner.clone())];
    cluster.spawn_agent("a", "");
    until("the node", || printed(&nomad.output("node status")).contains("ready"));
    assert!(
        printed(&cluster.unmoor(&["explain", "node", "a"])).contains("Permission denied"),
        "a node token does nothing else"
    );
    // Once it has joined, its own secret is enough.
    cluster.env.clear();
    cluster.spawn_agent("a", "");

    nomad.env = vec![("NOMAD_TOKEN", field(&client, "Secret ID"))];
    nomad.expect("acl token self", 0, "renamed");
    nomad.expect("job run fragile.nomad.hcl", 0, "Deployment completed successfully");
    nomad.expect("system gc", 1, "management token");
    let client_env = std::mem::replace(&mut nomad.env, vec![("NOMAD_TOKEN", root.clone())]);
    nomad.expect(&format!("acl token delete {}", field(&client, "Accessor ID")), 0, "deleted");
    nomad.expect("acl policy delete deployer", 0, "deleted");
    nomad.env = client_env;
    nomad.expect("job status", 1, "ACL token not found");

    let index: String =
        again.split("reset index: ").nth(1).unwrap().chars().take_while(char::is_ascii_digit).collect();
    cluster.reload(&format!("[acl]\nenabled = true\nbootstrap_reset = {index}"));
    nomad.expect("acl bootstrap", 0, "management");
    nomad.expect("acl bootstrap", 1, "already done");
    let traces = [
        cluster.log("server"),
        cluster.log("a"),
        String::from_utf8_lossy(&fs::read(cluster.path("server/state.redb")).unwrap()).into(),
    ];
    assert!(traces.iter().all(|text| !text.contains(&root) && !text.contains(&joiner)));
}
