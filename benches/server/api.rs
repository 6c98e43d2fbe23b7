//! The HTTP API that Nomad and unmoor share.

use std::time::Duration;

use anyhow::{Result, bail};
use reqwest::{Client, Method, RequestBuilder, Response};
use serde_json::{Value, json};

#[derive(Clone)]
pub struct Api {
    http: Client,
    pub host: String,
}

/// A job with one group, `main`, whose allocations each need 100 MHz and 100 MiB.
pub fn job(id: &str, kind: &str, count: usize) -> Value {
    let task = json!({
        "Name": "main", "Driver": "raw_exec", "Config": { "command": "sleep", "args": ["86400"] },
        "Resources": { "CPU": 100, "MemoryMB": 100 },
    });
    let mut group = json!({ "Name": "main", "Count": count, "Tasks": [task] });
    if kind == "service" {
        group["Migrate"] = json!({ "MaxParallel": 1, "MinHealthyTime": 0 });
        group["Update"] = json!({ "MaxParallel": 0 });
    }
    json!({ "ID": id, "Name": id, "Type": kind, "Datacenters": ["dc1"], "TaskGroups": [group] })
}

/// Each rule is an attribute, an operator and a value.
pub fn constrained(mut job: Value, rules: &[[&str; 3]]) -> Value {
    let constraint = |[left, operator, right]: &[&str; 3]| json!({ "LTarget": left, "Operand": operator, "RTarget": right });
    job["Constraints"] = rules.iter().map(constraint).collect();
    job
}

pub async fn send(request: RequestBuilder) -> Result<Response> {
    let reply = request.send().await?;
    if !reply.status().is_success() {
        bail!("{} gave {}: {}", reply.url().clone(), reply.status(), reply.text().await?);
    }
    Ok(reply)
}

pub fn index_of(reply: &Response) -> u64 {
    let header = reply.headers().get("x-nomad-index");
    header.and_then(|index| index.to_str().ok()?.parse().ok()).unwrap_or(0)
}

impl Api {
    pub fn new(host: String) -> Result<Self> {
        Ok(Self { http: Client::builder().no_proxy().build()?, host })
    }

    pub fn url(&self) -> String {
        format!("http://{}:4646", self.host)
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}/v1/{path}", self.url()))
    }

    pub async fn get(&self, path: &str) -> Result<Value> {
        Ok(send(self.request(Method::GET, path)).await?.json().await?)
    }

    pub async fn put(&self, path: &str, body: &Value) -> Result<Value> {
        Ok(send(self.request(Method::PUT, path).json(body)).await?.json().await?)
    }

    /// Reads a reply and keeps none of it. Returns its size.
    pub async fn download(&self, path: &str) -> Result<usize> {
        let mut reply = send(self.request(Method::GET, path)).await?;
        let mut size = 0;
        while let Some(chunk) = reply.chunk().await? {
            size += chunk.len();
        }
        Ok(size)
    }

    /// Follows a record with blocking queries until it passes the test.
    pub async fn until(&self, path: &str, holds: impl Fn(&Value) -> bool) -> Result<()> {
        let mut index = 0;
        loop {
            let reply = send(self.request(Method::GET, &format!("{path}?index={index}"))).await?;
            index = index_of(&reply);
            if holds(&reply.json().await?) {
                return Ok(());
            }
        }
    }

    /// Returns the ID of the job's evaluation.
    pub async fn submit(&self, job: &Value) -> Result<String> {
        let reply = self.put("jobs", &json!({ "Job": job })).await?;
        Ok(reply["EvalID"].as_str().unwrap_or_default().to_owned())
    }

    /// Submits a job and waits for the scheduler. Returns whether all of the job found a node.
    pub async fn schedule(&self, job: &Value) -> Result<bool> {
        let eval = format!("evaluation/{}", self.submit(job).await?);
        self.until(&eval, |eval| eval["Status"] == "complete").await?;
        let blocked = self.get(&eval).await?["BlockedEval"].take();
        Ok(blocked.as_str().is_none_or(str::is_empty))
    }

    pub async fn place(&self, job: &Value) -> Result<()> {
        if !self.schedule(job).await? {
            bail!("job {} does not fit", job["ID"]);
        }
        Ok(())
    }

    pub async fn drain(&self, node: &str, deadline: Duration) -> Result<()> {
        let spec = json!({ "DrainSpec": { "Deadline": deadline.as_nanos() as u64 } });
        self.put(&format!("node/{node}/drain"), &spec).await.map(drop)
    }
}
