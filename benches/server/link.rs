//! How a synthetic node talks to each server: Nomad's RPC, or unmoor's node protocol.

use std::{
    cell::RefCell,
    collections::HashMap,
    io::{Cursor, ErrorKind},
    time::Duration,
};

use anyhow::{Result, bail, ensure};
use reqwest::{Method, RequestBuilder};
use serde::{Deserialize, de::DeserializeOwned, de::IgnoredAny};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use uuid::Uuid;

use crate::{
    api::{Api, index_of, send},
    nomad_rpc,
    server::{Kind, Server},
};

/// The same in both protocols.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub struct Assignment {
    #[serde(rename = "ID")]
    pub id: String,
    #[serde(rename = "JobID")]
    pub job: String,
    pub desired_status: String,
}

#[derive(Deserialize)]
struct Heartbeat {
    #[serde(rename = "HeartbeatTTL")]
    ttl_nanos: u64,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NomadHead {
    error: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct NomadAllocs<T> {
    allocs: Option<T>,
    index: u64,
}

pub struct Link {
    pub id: String,
    pub name: String,
    kind: Kind,
    api: Api,
    idle_connections: RefCell<Vec<TcpStream>>,
    /// The index at which Nomad last changed each of the node's allocations.
    seen: RefCell<HashMap<String, u64>>,
}

/// The length of the first MessagePack value, or `None` if some of it has yet to arrive.
fn value_length(bytes: &[u8]) -> Result<Option<usize>> {
    let mut rest = bytes;
    match rmpv::decode::read_value_ref(&mut rest) {
        Ok(_) => Ok(Some(bytes.len() - rest.len())),
        Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(None),
        Err(error) => Err(error.into()),
    }
}

impl Link {
    pub fn new(server: &Server, name: String) -> Self {
        let mut bytes = Uuid::new_v4().into_bytes();
        // `nomad_rpc::secret` needs this part.
        bytes[8..10].copy_from_slice(&[0x80, 0]);
        Self {
            id: Uuid::from_bytes(bytes).to_string(),
            name,
            kind: server.kind,
            api: server.api.clone(),
            idle_connections: RefCell::default(),
            seen: RefCell::default(),
        }
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.api.request(method, &format!("unmoor/node/{}{path}", self.id));
        request.header("X-Nomad-Token", nomad_rpc::secret(&self.id))
    }

    async fn put<T: DeserializeOwned>(&self, path: &str, body: Value) -> Result<T> {
        Ok(send(self.request(Method::PUT, path).json(&body)).await?.json().await?)
    }

    async fn connect(&self) -> Result<TcpStream> {
        if let Some(stream) = self.idle_connections.borrow_mut().pop() {
            return Ok(stream);
        }
        let mut stream = TcpStream::connect((&*self.api.host, nomad_rpc::PORT)).await?;
        stream.set_nodelay(true)?;
        stream.write_u8(nomad_rpc::PROTOCOL).await?;
        Ok(stream)
    }

    async fn rpc<T: DeserializeOwned>(&self, method: &str, fields: Value) -> Result<T> {
        let mut stream = self.connect().await?;
        stream.write_all(&nomad_rpc::call(&self.id, method, fields)?).await?;
        let mut reply = Vec::with_capacity(4096);
        let head_length = loop {
            ensure!(stream.read_buf(&mut reply).await? > 0, "Nomad has closed the connection");
            if let Some(head_length) = value_length(&reply)?
                && value_length(&reply[head_length..])?.is_some()
            {
                break head_length;
            }
        };
        self.idle_connections.borrow_mut().push(stream);
        let head: NomadHead = rmp_serde::from_slice(&reply)?;
        if !head.error.is_empty() {
            bail!("{method}: {}", head.error);
        }
        Ok(rmp_serde::from_read(Cursor::new(&reply[head_length..]))?)
    }

    pub async fn register(&self, max_allocs: u64, meta: Value) -> Result<()> {
        let _: IgnoredAny = match self.kind {
            Kind::Nomad => {
                let mut registration = nomad_rpc::registration(&self.id, &self.name, max_allocs);
                registration["Node"]["Meta"] = meta;
                self.rpc("Node.Register", registration).await?
            }
            Kind::Unmoor => {
                let size = max_allocs * 100;
                self.put("", json!({ "Name": self.name, "CPU": size, "MemoryMB": size, "Meta": meta }))
                    .await?
            }
        };
        Ok(())
    }

    /// Returns the time within which the next one is due.
    pub async fn heartbeat(&self) -> Result<Duration> {
        let reply: Heartbeat = match self.kind {
            Kind::Nomad => self.rpc("Node.UpdateStatus", json!({ "Status": "ready" })).await?,
            Kind::Unmoor => self.put("/heartbeat", json!({})).await?,
        };
        Ok(Duration::from_nanos(reply.ttl_nanos))
    }

    /// Waits for a change after `index`. Returns at least the allocations that have changed, and the new index.
    pub async fn assignments(&self, index: u64) -> Result<(Vec<Assignment>, u64)> {
        if self.kind == Kind::Nomad {
            return self.changed_on_nomad(index).await;
        }
        let reply = send(self.request(Method::GET, &format!("/allocations?index={index}"))).await?;
        let index = index_of(&reply);
        Ok((reply.json().await?, index))
    }

    async fn changed_on_nomad(&self, index: u64) -> Result<(Vec<Assignment>, u64)> {
        let query = json!({ "SecretID": nomad_rpc::secret(&self.id), "MinQueryIndex": index });
        let listing: NomadAllocs<HashMap<String, u64>> = self.rpc("Node.GetClientAllocs", query).await?;
        let current = listing.allocs.unwrap_or_default();
        let before = self.seen.replace(current.clone());
        let changed: Vec<&String> = current.keys().filter(|id| before.get(*id) != current.get(*id)).collect();
        if changed.is_empty() {
            return Ok((Vec::new(), listing.index));
        }
        let whole: NomadAllocs<Vec<Assignment>> =
            self.rpc("Alloc.GetAllocs", json!({ "AllocIDs": changed })).await?;
        Ok((whole.allocs.unwrap_or_default(), listing.index))
    }

    /// In one request, which only unmoor takes.
    pub async fn report_all_healthy(&self) -> Result<()> {
        let (allocs, _) = self.assignments(0).await?;
        let healthy =
            |alloc: &Assignment| json!({ "ID": alloc.id, "ClientStatus": "running", "Healthy": true });
        self.put::<IgnoredAny>("/allocations", allocs.iter().map(healthy).collect()).await.map(drop)
    }

    pub async fn report(&self, alloc: &str, status: &str, healthy: Option<bool>) -> Result<()> {
        let _: IgnoredAny = match self.kind {
            Kind::Nomad => {
                self.rpc("Node.UpdateAlloc", nomad_rpc::report(&self.id, alloc, status, healthy)).await?
            }
            Kind::Unmoor => {
                let update = json!({ "ID": alloc, "ClientStatus": status, "Healthy": healthy });
                self.put("/allocations", json!([update])).await?
            }
        };
        Ok(())
    }
}
