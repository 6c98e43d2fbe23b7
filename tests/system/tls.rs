//! TLS between the server, its agents and both CLIs.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::{nomad_cli::Nomad, support::*};

pub const CONFIG: &str =
    "[tls]\ncert_file = 'server.pem'\nkey_file = 'server.key'\nca_file = 'ca.pem'\nverify_clients = true\n";

/// Writes a new authority, and certificates of its own for the server and for clients.
pub fn issue(cluster: &mut Cluster) {
    let mut params = CertificateParams::default();
    params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    params.distinguished_name.push(DnType::CommonName, "test authority");
    let authority = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
    fs::write(cluster.path("ca.pem"), authority.pem()).unwrap();
    let host = cluster.address.split(':').next().unwrap().to_owned();
    let etcd_host = crate::etcd_process::Etcd::prepare(0, &[]).host.clone();
    for (name, names) in [
        ("server", vec![host, etcd_host.clone(), "server.global.nomad".into()]),
        ("client", vec!["cli.global.nomad".into()]),
    ] {
        let key = KeyPair::generate().unwrap();
        let cert = CertificateParams::new(names).unwrap().signed_by(&key, &authority).unwrap().pem();
        fs::write(cluster.path(&format!("{name}.pem")), &cert).unwrap();
        fs::write(cluster.path(&format!("{name}.key")), key.serialize_pem()).unwrap();
        let identity = reqwest::Identity::from_pem((cert + &key.serialize_pem()).as_bytes()).unwrap();
        let root = reqwest::Certificate::from_pem(authority.pem().as_bytes()).unwrap();
        cluster.http = reqwest::blocking::Client::builder()
            .no_proxy()
            .tls_certs_only([root])
            .identity(identity)
            .build()
            .unwrap();
    }
}

fn secured() -> Cluster {
    let mut cluster = Cluster::prepare(CONFIG);
    let files =
        [("NOMAD_CACERT", "ca.pem"), ("NOMAD_CLIENT_CERT", "client.pem"), ("NOMAD_CLIENT_KEY", "client.key")];
    cluster.scheme = "https";
    cluster.env = files.map(|(name, file)| (name, cluster.path(file).display().to_string())).into();
    issue(&mut cluster);
    cluster.restart_server();
    cluster
}

#[test]
fn nomad_cli_and_an_agent_work_over_mutual_tls_through_a_change_of_certificates() {
    let mut cluster = secured();
    let Some(nomad) = Nomad::find(&cluster) else { return };
    cluster.agent("a", "");
    nomad.expect("job run fragile.nomad.hcl", 0, "Deployment completed successfully");

    let key = fs::read(cluster.path("server.key")).unwrap();
    fs::copy(cluster.path("client.key"), cluster.path("server.key")).unwrap();
    assert!(cluster.reload(CONFIG).contains("check that they belong together"));
    nomad.expect("node status", 0, "ready");
    fs::write(cluster.path("server.key"), key).unwrap();

    issue(&mut cluster);
    nomad.expect("node status", 1, "certificate");
    assert!(cluster.reload(CONFIG).contains("reloaded"));
    cluster.agents["a"].signal(Signal::HUP);
    until("the agent to reload", || cluster.log("a").contains("reloaded"));
    // A restart breaks the connections that were made with the old certificates.
    cluster.restart_server();
    nomad.expect("job stop fragile", 0, "");
    until("the agent to obey", || cluster.processes("fragile").is_empty());
}

#[test]
fn a_client_is_told_what_is_wrong_with_its_tls() {
    let mut cluster = secured();
    let good = cluster.env.clone();
    let other = cluster.path("client.pem").display().to_string();
    let cases: [(&[(&str, &str)], &str); 8] = [
        (&[], "The brake holds no node"),
        (&[("NOMAD_TLS_SERVER_NAME", "server.global.nomad")], "The brake holds no node"),
        (&[("NOMAD_CACERT", &other), ("NOMAD_SKIP_VERIFY", "true")], "The brake holds no node"),
        (&[("NOMAD_TLS_SERVER_NAME", "elsewhere")], "not valid for name"),
        (&[("NOMAD_CACERT", &other)], "check NOMAD_CACERT"),
        (&[("NOMAD_CACERT", "server.toml")], "holds no certificate"),
        (&[("NOMAD_CLIENT_KEY", "")], "go together"),
        (&[("NOMAD_ADDR", &format!("http://{}", cluster.address))], "use https://"),
    ];
    for (changes, expected) in cases {
        cluster.env = good
            .iter()
            .cloned()
            .chain(changes.iter().map(|(name, value)| (*name, value.to_string())))
            .collect();
        let text = printed(&cluster.unmoor(&["brake"]));
        assert!(text.contains(expected), "{changes:?}: {text}");
    }
    cluster.env = good[..1].into();
    assert!(!cluster.unmoor(&["brake"]).status.success(), "a client with no certificate got in");
}
