use fastrand::Rng;

use super::*;
use crate::{config::TomlFile, server::access::policy, sim::Scenario};

fn odd_value(rng: &mut Rng) -> Value {
    let values = [
        json!(null),
        json!(true),
        json!(0),
        json!(-1),
        json!(1),
        json!(u32::MAX),
        json!(i64::MAX),
        json!(i64::MIN),
        json!(u64::MAX),
        json!(1e308),
        json!(""),
        json!("\0"),
        json!("../é\u{1b}[2J"),
        json!("${"),
        json!("(a*)*{99999}"),
        json!("é".repeat(700)),
        json!([]),
        json!([null, [1]]),
        json!({}),
        json!({ "": { "": "" } }),
    ];
    rng.choice(values).unwrap()
}

/// Replaces, doubles or drops one value, most likely a leaf.
fn mutate(value: &mut Value, rng: &mut Rng) {
    match value {
        Value::Object(fields) if !fields.is_empty() && rng.u8(..12) > 0 => {
            let key = rng.choice(fields.keys()).unwrap().clone();
            let is_leaf = !fields[&key].is_object() && !fields[&key].is_array();
            if is_leaf && rng.u8(..6) == 0 {
                drop(fields.remove(&key))
            } else {
                mutate(&mut fields[&key], rng)
            }
        }
        Value::Array(items) if !items.is_empty() && rng.u8(..12) > 0 => {
            let at = rng.usize(..items.len());
            if rng.u8(..12) == 0 { items.push(items[at].clone()) } else { mutate(&mut items[at], rng) }
        }
        other => *other = odd_value(rng),
    }
}

fn garble(text: &str, rng: &mut Rng) -> String {
    let mut chars: Vec<char> = text.chars().collect();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..chars.len());
        let piece = rng
            .choice([
                "",
                "\"",
                "{",
                "}",
                "[",
                "]",
                "=",
                ",",
                "\n",
                "\r",
                "\\",
                "/*",
                "#",
                "é",
                "\0",
                "-",
                ".",
                "0",
                "99999999999999999999",
                "years",
            ])
            .unwrap();
        chars.splice(at..(at + rng.usize(..3)).min(chars.len()), piece.chars());
    }
    chars.into_iter().collect()
}

#[tokio::test]
async fn no_mutated_request_gives_a_500_or_fails_an_actor() {
    let server = Server::start("");
    let mut rng = Rng::with_seed(1);
    let node = format!("/v1/unmoor/node/{NODE}");
    server.ok(Method::PUT, &node, "", registration("own")).await;
    server.ok(Method::PUT, "/v1/volume/csi/data", "", volumes("data")).await;
    let mut rich = job("web");
    let group = &mut rich["Job"]["TaskGroups"][0];
    group["Constraints"] = json!([{ "LTarget": "${attr.version}", "Operand": "version", "RTarget": ">= 1.0" }, { "LTarget": "${node.unique.name}", "Operand": "regexp", "RTarget": "o" }]);
    group["Volumes"] = json!({ "v": { "Type": "csi", "Source": "data", "AccessMode": "single-node-writer", "AttachmentMode": "file-system" } });
    group["Disconnect"] = json!({ "StopOnClientAfter": 1 });
    server.ok(Method::PUT, "/v1/jobs", "", rich).await;
    // What the server shows has every field.
    let full = json!({ "Job": server.ok(Method::GET, "/v1/job/web", "", json!({})).await });

    let mut statuses = std::collections::BTreeSet::new();
    for round in 0..3000 {
        let state = server.engine.leader_state.context().store.snapshot();
        let alloc = rng.choice(state.allocs(..).map(|alloc| alloc.id).collect::<Vec<_>>());
        let task = json!({ "State": "running", "Restarts": 1, "StartTime": 1, "Events": [{ "Type": "Started", "Time": 1, "DisplayMessage": "a" }] });
        let (path, mut body) = match round % 8 {
            0 => (node.clone(), registration("own")),
            1 => (
                format!("{node}/allocations"),
                json!([{ "ID": alloc, "ClientStatus": rng.choice(["running", "failed"]), "Healthy": true, "TaskStates": { "main": task } }]),
            ),
            2 => (format!("{node}/claims?wait=1ms"), json!({ "AllocID": alloc, "VolumeID": "data" })),
            3 => ("/v1/volume/csi/data".into(), volumes("data")),
            4 if round % 80 == 4 => (
                format!("/v1/node/{NODE}/drain"),
                json!({ "DrainSpec": { "Deadline": 1 }, "Meta": { "a": "b" } }),
            ),
            4 => (format!("/v1/node/{NODE}/drain"), json!({ "MarkEligible": true })),
            _ => ("/v1/jobs".into(), full.clone()),
        };
        let target =
            if path == "/v1/jobs" && round % 3 > 0 { &mut body["Job"]["TaskGroups"] } else { &mut body };
        mutate(target, &mut rng);
        let text =
            if round % 17 == 0 { garble(&format!("{body}      "), &mut rng) } else { body.to_string() };
        let (status, reply) = server.send(&Method::PUT, &path, "own", text.clone()).await;
        assert!(status < 500, "{path} {text}: {reply}");
        statuses.insert(status);
        if round % 100 == 0 {
            for path in [
                "jobs".into(),
                "job/web".into(),
                "deployments".into(),
                "metrics".into(),
                format!("node/{NODE}/allocations"),
                format!("unmoor/explain/node/{NODE}"),
            ] {
                assert_eq!(
                    server.send(&Method::GET, &format!("/v1/{path}"), "", "").await.0,
                    200,
                    "{path} after round {round}"
                );
            }
        }
    }
    let health = server.engine.leader_state.context().health();
    assert!(
        health.actors.values().all(|actor| actor.restarts == 0 && actor.set_aside.is_empty()),
        "{health:?}"
    );
    assert!(
        statuses.contains(&200)
            && statuses.contains(&400)
            && server.engine.leader_state.context().store.snapshot().indexes_are_sound()
    );
}

#[test]
fn no_garbled_file_panics_a_parser() {
    let rules = "# a\nnamespace \"a-*\" { policy = \"read\", capabilities = [\"read-fs\"] }\n/* b */ node { policy = \"write\" }";
    let bare = |text: &str| text.lines().filter(|line| !line.starts_with('#')).collect::<Vec<_>>().join("\n");
    let config = bare(include_str!("../../../config/unmoor.toml"));
    let scenario = bare(include_str!("../../../config/scenarios/storm.toml"));
    let mut rng = Rng::with_seed(2);
    let mut accepted = [0; 3];
    for _ in 0..1000 {
        accepted[0] += usize::from(policy::read(&garble(rules, &mut rng)).is_ok());
        accepted[1] += usize::from(garble(&config, &mut rng).parse::<Config>().is_ok());
        accepted[2] +=
            usize::from(Scenario::from_file(&TomlFile::new("s", &garble(&scenario, &mut rng))).is_ok());
    }
    assert!(accepted.iter().all(|count| (1..1000).contains(count)), "{accepted:?}");
}
