//! An attached server with hooks, for the tests of rolls and automatic fences on a real Nomad server.

use std::process::Output;

use crate::{nomad_fleet::Fleet, support::*};

pub struct Server<'f> {
    fleet: &'f Fleet,
    name: String,
    pub address: String,
    pub daemon: Daemon,
}

impl Fleet {
    /// Writes `NAME.toml`. In `sections`, `DIR` stands for the test's directory.
    pub fn configure(&self, name: &str, sections: &str) {
        let sections = sections.replace("DIR", self.cluster.path("").to_str().unwrap());
        let config = format!("[attach]\nnomad = {:?}\n{sections}", self.cluster.url());
        fs::write(self.cluster.path(&format!("{name}.toml")), config).unwrap();
    }

    pub fn start_server(&self, port: u16, sections: &str) -> Server<'_> {
        let name = format!("attached-{port}");
        let address = format!("{}:{port}", self.cluster.host());
        self.configure(&name, sections);
        let daemon = self
            .cluster
            .background(&name, &["server", "--listen", &address, "--config", &format!("{name}.toml")]);
        self.until_logged(&name, "attached to Nomad");
        Server { fleet: self, name, address, daemon }
    }

    /// The lines of a file that hooks append to.
    pub fn lines(&self, file: &str) -> Vec<String> {
        fs::read_to_string(self.cluster.path(file)).unwrap_or_default().lines().map(String::from).collect()
    }

    pub fn touch(&self, file: &str) {
        fs::write(self.cluster.path(file), "").unwrap();
    }

    /// What `unmoor/state` says of who leads.
    pub fn head(&self) -> Value {
        let (_, text) = self.cluster.send(self.cluster.request("GET", "/v1/var/unmoor/state"));
        let variable: Value = serde_json::from_str(&text).unwrap_or_default();
        serde_json::from_str(variable["Items"]["head"].as_str().unwrap_or("null")).unwrap()
    }

    pub fn until_maintained(&self) {
        until("a maintainer", || {
            let head = self.head();
            head["lead"] == "active" && !head["notes"]["maintainer"].is_null()
        });
    }
}

impl Server<'_> {
    fn ask(&self, args: &[&str]) -> Output {
        self.fleet.cluster.unmoor(&[args, &["--address", &self.address]].concat())
    }

    #[track_caller]
    pub fn expect(&self, args: &[&str], code: i32, expected: &str) -> String {
        self.fleet.cluster.expect(&[args, &["--address", &self.address]].concat(), code, expected)
    }

    #[track_caller]
    pub fn until_said(&self, args: &[&str], expected: &str) -> String {
        self.fleet.until_said(&[args, &["--address", &self.address]].concat(), expected)
    }

    /// Returns the fleet drain's ID.
    #[track_caller]
    pub fn start_roll(&self, args: &[&str]) -> String {
        let output = self.ask(&[&["drain", "--detach", "--json"], args].concat());
        let started: Value =
            serde_json::from_slice(&output.stdout).unwrap_or_else(|_| panic!("{}", printed(&output)));
        started["FleetDrain"].as_str().unwrap().into()
    }

    pub fn reload(&self, sections: &str) {
        self.fleet.configure(&self.name, sections);
        self.daemon.signal(Signal::HUP);
        self.fleet.until_logged(&self.name, "reloaded the configuration");
    }
}
