//! `Config` as a table in the host's own file.

use serde::Deserialize;
use unmoor::Config;

#[derive(Debug, Deserialize)]
struct Host {
    #[serde(default)]
    drains: Config,
}

#[derive(Debug, Deserialize)]
struct Flattened {
    #[serde(flatten)]
    host: Host,
}

#[test]
fn a_table_in_the_hosts_file_reads_like_a_file_of_its_own() {
    let host: Host = toml::from_str("port = 80\n[drains.heartbeat]\ngrace = '3s'").unwrap();
    assert_eq!(host.drains, "[heartbeat]\ngrace = '3s'".parse().unwrap());
    assert_ne!(host.drains, Config::default());
    assert_eq!(toml::from_str::<Flattened>("[drains]").unwrap().host.drains, Config::default());
}

#[test]
fn a_mistake_is_named_by_its_key() {
    let cases = [
        ("[drains.heartbeat]\nmin_ttl = '0s'", "`heartbeat.min_ttl` must be from 100ms"),
        (
            "[drains.heartbeat]\ngrace = 10",
            "`heartbeat.grace`: invalid type: integer `10`, expected a duration, in",
        ),
        ("[drains.heartbeat]\nmin_tll = '1s'", "unknown key `min_tll`; did you mean `min_ttl`?"),
        ("[drains.limiter]\nburst = 0", "`limiter.burst`: invalid value"),
        ("[drains.store]\nkind = 'etcd'", "`store.endpoints` must list"),
        ("drains = 1", "a table of unmoor's settings"),
    ];
    for (text, expected) in cases {
        let errors =
            [toml::from_str::<Host>(text).unwrap_err(), toml::from_str::<Flattened>(text).unwrap_err()];
        for error in errors {
            assert!(error.message().contains(expected), "{text}: {error}");
        }
    }
}
