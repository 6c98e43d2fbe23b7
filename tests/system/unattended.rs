//! Hooks that the server runs as programs, and the webhook.

use crate::{support::*, webhook::Webhook};

/// A hook that notes each run in the file `runs`, and then runs `script`. It starts in the cluster's directory.
pub fn hook(name: &str, script: &str) -> String {
    let script = format!("echo \"{name} $UNMOOR_NODE_NAME\" >> runs; {script}");
    format!("[hooks.{name}]\ncommand = ['sh', '-c', {script:?}]\n")
}

pub fn runs(cluster: &Cluster) -> Vec<String> {
    fs::read_to_string(cluster.path("runs")).unwrap_or_default().lines().map(String::from).collect()
}

fn until_fleet(cluster: &Cluster, status: &str) -> String {
    eventually(status, || {
        let fleet = &cluster.get("/v1/unmoor/fleet")[0];
        (fleet["Status"] == status).then(|| fleet["ID"].as_str().unwrap()[..8].to_owned())
    })
}

fn with_two_nodes(config: &str) -> Cluster {
    let cluster = Cluster::start(&format!("[heartbeat]\nmin_ttl = '10m'\n{config}"));
    cluster.fake_node("a0000000-0000-4000-8000-000000000001", "a");
    cluster.fake_node("b0000000-0000-4000-8000-000000000001", "b;$(touch pwned)<!here>");
    cluster
}

#[test]
fn a_failed_hook_pauses_shows_its_output_and_tells_the_webhook() {
    let webhook = Webhook::start();
    let reboot = hook(
        "reboot",
        "printf 'kernel\\033[2J\\n'; test $UNMOOR_NODE_ID '<' b 2>/dev/null || { echo no route >&2; exit 7; }",
    );
    let cluster = with_two_nodes(&format!("{reboot}{}", webhook.config()));
    let everything =
        ["drain", "--selector", "name=*", "--whole-datacenter", "--hook", "reboot", "--reason", "CVE-1"];
    let text = cluster.expect(&everything, 3, "hook reboot failed: exit status 7: no route");
    assert!(text.contains("  | kernel\\u{1b}[2J") && text.contains("--skip-failed"), "{text}");
    let message = webhook.until_told("fleet-paused");
    assert!(
        message["text"].as_str().unwrap().contains("node b;$(touch pwned)&lt;!here&gt;: hook reboot failed")
    );

    let id = until_fleet(&cluster, "paused");
    cluster.expect(&["status"], 3, &format!("unmoor fleet resume {id}"));
    cluster.expect(&["fleet", "resume", &id, "--exec", "true"], 1, "leave out --exec");
    cluster.expect(&["fleet", "resume", &id, "--skip-failed", "--reason", "done by hand"], 0, "is complete");
    webhook.until_told("fleet-complete");
    assert_eq!(runs(&cluster).len(), 2);
    assert!(!cluster.path("pwned").exists());
    let history = cluster.expect(&["history"], 0, "CVE-1");
    assert!(history.contains("done by hand"), "{history}");
    cluster.expect(&["history", "--node", "a"], 0, "Hook reboot for a succeeded");
}

#[test]
fn a_message_outlasts_a_failing_receiver_and_a_killed_server() {
    let webhook = Webhook::start();
    webhook.answer(500);
    let mut cluster = with_two_nodes(&webhook.config());
    cluster.expect(&["fence", "a", "--reason", "smoke"], 0, "");
    until("the warning", || printed(&cluster.unmoor(&["status"])).contains("it answered 500"));
    cluster.restart_server();
    webhook.answer(200);
    assert_eq!(webhook.until_told("node-fenced")["Entries"][0]["Reason"], "smoke");
    until("the warning to end", || !printed(&cluster.unmoor(&["status"])).contains("webhook"));
    assert!(!cluster.log("server").contains(Webhook::SECRET_PATH));
}

#[test]
fn a_gate_that_stays_closed_is_reported_once_with_its_cause() {
    let webhook = Webhook::start();
    let hooks = hook("healthy", "test -e open || { echo HEALTH_WARN; exit 1; }");
    let cluster = with_two_nodes(&format!(
        "{hooks}{}stuck_after = '1s'\n[maintenance]\nmax_gate_retry = '200ms'",
        webhook.config()
    ));
    cluster.expect(&["drain", "a", "--gate", "healthy", "--detach"], 0, "has begun");
    let text = webhook.until_told("stuck")["text"].clone();
    assert!(text.as_str().unwrap().contains("gate healthy is closed: exit status 1: HEALTH_WARN"), "{text}");
    cluster.expect(&["explain", "node", "a"], 0, "gate healthy is closed");
    let before = runs(&cluster).len();
    until("more runs of the gate", || runs(&cluster).len() > before + 8);
    fs::write(cluster.path("open"), "").unwrap();
    webhook.until_told("fleet-complete");
    assert_eq!(webhook.codes(), ["stuck", "fleet-complete"]);
}

#[test]
fn a_hook_is_not_run_again_after_its_server_was_killed_or_stopped() {
    for signal in [Signal::KILL, Signal::TERM] {
        let mut cluster = with_two_nodes(&hook("reboot", "while test -e runs; do sleep 0.1; done"));
        cluster.expect(&["drain", "a", "--hook", "reboot", "--detach"], 0, "has begun");
        until("the hook", || !runs(&cluster).is_empty());
        let server = cluster.server.as_mut().unwrap();
        server.signal(signal);
        server.exit_code();
        cluster.restart_server();
        let id = until_fleet(&cluster, "paused");
        cluster.expect(&["fleet", "status", &id], 0, "the outcome of hook reboot is unknown");
        assert_eq!(runs(&cluster), ["reboot a"]);
    }
}

#[test]
fn a_node_asks_for_its_own_reboot_and_is_back_only_with_a_new_boot() {
    let rule = "[rules.patch]\nselector = 'meta.reboot_required=true'\nhook = 'reboot'\nexpect_reboot = true";
    let mut cluster = Cluster::start(&format!("{}{rule}", hook("reboot", "true")));
    let file = cluster.path("reboot-required");
    let config = |boot: &str| {
        format!("meta = {{ boot_id = '{boot}' }}\nmeta_if_exists = {{ reboot_required = {file:?} }}")
    };
    cluster.agent("a", &config("first"));
    fs::write(&file, "").unwrap();
    cluster.until_explained("node", "a", "has not reported a new boot");
    fs::remove_file(&file).unwrap();
    cluster.agent("a", &config("second"));
    until_fleet(&cluster, "complete");
    fs::write(&file, "").unwrap();
    cluster.until_explained("node", "a", "whose cooldown lasts until");
    cluster.expect(&["history"], 0, "rule patch");
    assert_eq!(runs(&cluster), ["reboot a"]);
}

#[test]
fn a_missing_program_or_file_is_refused_by_the_check_the_start_and_a_reload() {
    let cluster = Cluster::start("");
    let cases = [
        (
            "[hooks.a]\ncommand = ['/nowhere/reboot']",
            "[hooks.a] cannot be run: there is no executable program",
        ),
        ("[hooks.a]\ncommand = ['ssh host reboot']", "separate items"),
        ("[hooks.a]", "it has no `command`"),
        ("[hooks.a]\ncommand = ['true']\ninput_files = { password = '/nowhere' }", "cannot read /nowhere"),
        ("[notify]\nurl = 'hooks.example.com/hunter2'", "must be a whole one"),
    ];
    for (config, expected) in cases {
        let logged = cluster.reload(config);
        let checked = cluster.expect(&["config", "check", "server.toml"], 1, expected);
        assert!(logged.contains(expected) && !(logged + &checked).contains("hunter2"), "{config}");
        cluster.expect(
            &["server", "--listen", "127.0.0.1:0", "--data-dir", "other", "--config", "server.toml"],
            1,
            expected,
        );
    }
}
