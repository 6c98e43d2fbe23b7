//! Starting the daemons wrongly, and the demo.

use std::process::Command;

use crate::support::*;

#[test]
fn a_bad_start_names_its_cause_and_creates_nothing() {
    let mut cluster = Cluster::start("");
    cluster.agent("a", "");
    fs::write(cluster.path("typo.toml"), "[drain]\n\nstage_grase = \"1s\"\n").unwrap();
    let server =
        |listen: &str, dir: &str, more: &str| format!("server --listen {listen} --data-dir {dir}{more}");
    let cases = [
        (server(&cluster.address, "new", ""), "Address already in use"),
        (server("0.0.0.0:0", "new", ""), "--insecure"),
        (server("4646", "new", ""), "is not an address"),
        (server("127.0.0.1:0", "server", ""), "locked by another process"),
        (server("127.0.0.1:0", "typo.toml/data", ""), "cannot write to the data directory"),
        (server("127.0.0.1:0", "new", " --config missing.toml"), "cannot read missing.toml"),
        (
            server("127.0.0.1:0", "new", " --config typo.toml"),
            "typo.toml:3: unknown key `stage_grase`; did you mean `stage_grace`?",
        ),
        (format!("agent --server {} --data-dir a", cluster.url()), "locked by another process"),
        ("agent --server ftp://127.0.0.1 --data-dir new".into(), "is not a server's address"),
        ("explain node nobody".into(), "node not found"),
        ("explain node a --address 127.0.0.1:1".into(), "cannot reach the server"),
    ];
    for (line, expected) in cases {
        let output = cluster.unmoor(&line.split(' ').collect::<Vec<_>>());
        assert!(
            output.status.code() == Some(1) && printed(&output).contains(expected),
            "{line}: {}",
            printed(&output)
        );
        assert!(!cluster.path("new").exists(), "{line}");
    }
}

#[test]
fn the_demo_keeps_the_budget_and_cleans_up_even_when_interrupted() {
    for interrupt in [false, true] {
        let scratch = tempfile::tempdir().unwrap();
        let log = tempfile::NamedTempFile::new().unwrap();
        let mut demo =
            Daemon::spawn(Command::new(UNMOOR).arg("demo").env("TMPDIR", scratch.path()), log.path());
        until("the demo's processes", || !processes_under(scratch.path()).is_empty());
        if interrupt {
            demo.signal(Signal::INT);
        }
        let code = demo.exit_code();
        let text = fs::read_to_string(log.path()).unwrap();
        assert_eq!(code, Some(if interrupt { 130 } else { 0 }), "{text}");
        assert_eq!(
            text.contains("Lowest healthy count: 5 of 6") && text.contains("healthy again"),
            !interrupt,
            "{text}"
        );
        assert_eq!((processes_under(scratch.path()), fs::read_dir(&scratch).unwrap().count()), (vec![], 0));
    }
}
