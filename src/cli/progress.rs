//! Live progress of drains: bars on a terminal, and a line for each change in a pipe.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    time::{Duration, Instant},
};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};
use serde::de::DeserializeOwned;

use super::output::{count, note, say, span};
use crate::{
    api::{DrainState, NodeDrain},
    client::{Client, ClientError},
    text::one_line,
};

const MOST_BARS: usize = 15;
/// How long the server may be away, as for a restart, before a command stops following it.
const LONGEST_ABSENCE: Duration = Duration::from_secs(600);
const RETRY: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Row {
    shown: String,
    /// The most that was ever left.
    most: usize,
    bar: Option<ProgressBar>,
}

pub struct Board {
    began: Instant,
    /// Standard output is kept for the result.
    is_json: bool,
    /// All the bars, and the first of them, which counts nodes.
    bars: Option<(MultiProgress, ProgressBar)>,
    rows: BTreeMap<String, Row>,
}

fn new_bar(all: &MultiProgress, prefix: String) -> ProgressBar {
    let style = ProgressStyle::with_template("{prefix:20!} {bar:20} {pos:>3}/{len:3} {wide_msg}");
    all.add(ProgressBar::new(0).with_style(style.unwrap_or(ProgressStyle::default_bar())).with_prefix(prefix))
}

fn describe(node: &NodeDrain) -> String {
    let left = format!("{} and {} left", count(node.allocs, "allocation"), count(node.claims, "claim"));
    let root = node.reason.as_ref().filter(|root| root.code != "in-hand");
    let why = root.map(|root| format!("; {}: {}", root.name, root.text)).unwrap_or_default();
    let is_empty = node.allocs + node.claims == 0;
    match node.state {
        DrainState::Draining => format!("{left}{why}"),
        DrainState::Drained if is_empty => "drained".into(),
        DrainState::Drained => format!("drained, with {left}"),
        DrainState::InStep => "its step is running".into(),
        DrainState::Returning => {
            format!("waiting for it to come back; if it is gone for good, run `unmoor fence {}`", node.id)
        }
        DrainState::Failed if is_empty => "failed".into(),
        DrainState::Failed => format!("NOT drained, with {left}{why}"),
        DrainState::InService => "in service, and NOT drained".into(),
    }
}

impl Board {
    pub fn new(is_json: bool) -> Self {
        let target = Some(ProgressDrawTarget::stdout())
            .filter(|target| !is_json && io::stdout().is_terminal() && !target.is_hidden());
        let bars = target
            .map(MultiProgress::with_draw_target)
            .map(|all| (all.clone(), new_bar(&all, "nodes".into())));
        Self { began: Instant::now(), is_json, bars, rows: BTreeMap::new() }
    }

    /// A line that stays.
    pub fn tell(&self, line: &str) {
        let line = format!("{:>7}  {}", span(self.began.elapsed()), one_line(line));
        match &self.bars {
            Some((all, _)) => all.suspend(|| say(line)),
            None if self.is_json => note(line),
            None => say(line),
        }
    }

    pub fn count(&self, done: usize, of: usize) {
        if let Some((_, total)) = &self.bars {
            total.set_length(of as u64);
            total.set_position(done as u64);
            total.set_message(span(self.began.elapsed()));
        }
    }

    pub fn show(&mut self, node: &NodeDrain) {
        let (text, left) = (describe(node), node.allocs + node.claims);
        let mut row = self.rows.remove(&node.id).unwrap_or_default();
        row.most = row.most.max(left);
        match self.bars.as_ref().filter(|_| node.state == DrainState::Draining) {
            Some((all, _)) => {
                let has_room = || self.rows.values().filter(|row| row.bar.is_some()).count() < MOST_BARS;
                row.bar = row.bar.or_else(|| has_room().then(|| new_bar(all, one_line(&node.name))));
                if let Some(bar) = &row.bar {
                    bar.set_length(row.most as u64);
                    bar.set_position((row.most - left) as u64);
                    bar.set_message(one_line(&text));
                }
            }
            None if text == row.shown => {}
            None => {
                row.bar.take().inspect(ProgressBar::finish_and_clear);
                self.tell(&format!("{}: {text}", node.name));
            }
        }
        self.rows.insert(node.id.clone(), Row { shown: text, ..row });
    }

    /// Takes away the bars of all other nodes.
    pub fn keep(&mut self, nodes: &[NodeDrain]) {
        let gone = self.rows.extract_if(.., |id, _| !nodes.iter().any(|node| node.id == *id));
        gone.filter_map(|(_, row)| row.bar).for_each(|bar| bar.finish_and_clear());
    }

    /// Sends a request that may be repeated, until the server answers it.
    pub async fn insist<T: DeserializeOwned>(
        &self,
        client: &Client,
        request: impl Fn() -> reqwest::RequestBuilder,
    ) -> Result<(T, u64), ClientError> {
        let (mut is_told, began) = (false, Instant::now());
        loop {
            match client.send(request()).await {
                Err(error) if error.is_passing() && began.elapsed() < LONGEST_ABSENCE => {
                    if !std::mem::replace(&mut is_told, true) {
                        self.tell(&format!("waiting for the server: {error}"));
                    }
                    tokio::time::sleep(RETRY).await;
                }
                reply => return reply,
            }
        }
    }
}

impl Drop for Board {
    fn drop(&mut self) {
        self.keep(&[]);
        self.bars.iter().for_each(|(_, total)| total.finish_and_clear());
    }
}
