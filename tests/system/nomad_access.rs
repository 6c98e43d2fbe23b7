//! Nomad's tokens: for a command that runs alone, and for the callers of an attached server.

use std::process::Output;

use crate::{nomad_fleet::Fleet, support::*};

/// The policy that the manual gives.
fn documented_policy() -> &'static str {
    let manual = include_str!("../../docs/on-nomad.md");
    manual
        .split_once("```hcl\nnode {")
        .map(|(before, _)| &manual[before.len() + 7..])
        .unwrap()
        .split("```")
        .next()
        .unwrap()
}

fn token_with(fleet: &Fleet, rules: &str) -> String {
    let name = uuid::Uuid::new_v4().to_string();
    let policy = fleet.cluster.request("PUT", &format!("/v1/acl/policy/{name}"));
    assert_eq!(fleet.cluster.send(policy.json(&json!({ "Name": name, "Rules": rules }))).0, 200);
    let token = fleet.cluster.put("/v1/acl/token", json!({ "Type": "client", "Policies": [name] }));
    token["SecretID"].as_str().unwrap().into()
}

#[track_caller]
fn check(output: Output, code: i32, expected: &str) {
    assert!(
        output.status.code() == Some(code) && printed(&output).contains(expected),
        "{}",
        printed(&output)
    );
}

#[test]
fn the_documented_policy_is_enough_and_a_missing_right_is_named_by_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let a = fleet.add_node("a", 2);
    fleet.run("web", "service", 1, json!({ "Meta": { "unmoor.migrate": "start-first" } }));
    fleet.run_database("db", json!({}));
    let b = fleet.add_node("b", 4);
    let run = |fleet: &Fleet, token: &str, args: &[&str]| {
        fleet.cluster.command(args).env("NOMAD_TOKEN", token).output().unwrap()
    };
    let policy = documented_policy();
    let hides_a_namespace = format!("{policy}\nnamespace \"secret\" {{ policy = \"deny\" }}");
    let cases = [
        (policy.replace("\"write\" }", "\"read\" }"), "node { policy = \"write\" }"),
        (policy.replace("\"alloc-lifecycle\",", ""), "alloc-lifecycle in namespace \"default\""),
        (policy.replace("\"submit-job\",", ""), "submit-job"),
        (policy.replace("\"read-job\",", ""), "read-job"),
        (policy.replace("\"write\", ", ""), "write for the variables"),
        (policy.replace("\"*\"", "\"web\""), "in namespace \"*\""),
        (hides_a_namespace, "in namespace \"secret\""),
    ];
    for (rules, lacking) in cases {
        check(run(&fleet, &token_with(&fleet, &rules), &["drain", "a"]), 1, lacking);
    }
    check(run(&fleet, "", &["drain", "a"]), 1, "Permission denied");
    check(run(&fleet, "11111111-0000-4000-8000-000000000000", &["status"]), 1, "does not accept the token");
    assert_eq!(fleet.node(&a)["SchedulingEligibility"], "eligible");
    assert_eq!(fleet.cluster.get("/v1/vars"), json!([]));

    let token = token_with(&fleet, policy);
    check(run(&fleet, &token, &["drain", "a"]), 0, "safe to power off a");
    fleet.cluster.until_healthy("db", 1);
    let c = fleet.add_node("c", 4);
    fleet.power_off(&b, "down");
    check(run(&fleet, &token, &["fence", "b"]), 0, "is down");
    until("the database", || fleet.machines().on(&c) == ["db", "web"]);
    check(run(&fleet, &token, &["doctor", "--json"]), 3, "\"Unseen\": []");
}

#[test]
fn an_attached_server_outlives_commands_and_holds_callers_to_their_tokens_of_a_nomad_cli_server() {
    let Some(mut fleet) = Fleet::start() else { return };
    let [a, b] = ["a", "b"].map(|name| fleet.add_node(name, 2));
    fleet.run("web", "service", 4, json!({}));
    let address = format!("{}:4700", fleet.cluster.host());
    fs::write(fleet.cluster.path("attached.toml"), format!("[attach]\nnomad = {:?}", fleet.cluster.url()))
        .unwrap();
    let mut server =
        fleet.cluster.background("attached", &["server", "--listen", &address, "--config", "attached.toml"]);
    fleet.until_logged("attached", "attached to Nomad");
    let ask = |token: &str, args: &[&str]| {
        fleet.cluster.command(args).env("UNMOOR_ADDR", &address).env("NOMAD_TOKEN", token).output().unwrap()
    };

    let reader = token_with(&fleet, "node { policy = \"read\" }\nnamespace \"*\" { policy = \"read\" }");
    let nodes_only = token_with(&fleet, "node { policy = \"write\" }");
    check(ask("", &["status"]), 1, "Permission denied");
    check(ask(&nodes_only, &["explain", "node", "a"]), 1, "list-jobs");
    check(ask(&reader, &["status"]), 0, "2 nodes (2 ready), 1 job");
    for change in
        [&["drain", "a"][..], &["drain", "a", "--cancel"], &["fence", "a"], &["fleet", "pause", "0"]]
    {
        check(ask(&reader, change), 1, "node { policy = \"write\" }");
    }
    let job = fleet.cluster.http.put(format!("http://{address}/v1/jobs")).json(&sleeper("other", json!({})));
    assert_eq!(fleet.cluster.send(job).0, 404);
    let from_a_page =
        fleet.cluster.http.get(format!("http://{address}/v1/unmoor/status")).header("Origin", "http://x");
    assert_eq!(fleet.cluster.send(from_a_page).0, 403);

    check(ask(&token_with(&fleet, documented_policy()), &["drain", "a", "--detach"]), 0, "Draining 1 node");
    // This command takes the lead, and the server takes it back.
    fleet.cluster.expect(&["drain", "b", "--detach"], 0, "Draining 1 node");
    fleet.add_node("c", 4);
    until("both drains", || {
        [&a, &b].iter().all(|node| fleet.node(node)["LastDrain"]["Status"] == "complete")
    });
    assert_eq!(fleet.machines().fewest_healthy["web"], 3);
    server.signal(Signal::TERM);
    assert_eq!(server.exit_code(), Some(0));
}
