//! Live progress of drains: bars on a terminal, and a line for each change in a pipe.

use std::{
    collections::BTreeMap,
    io::{self, IsTerminal},
    time::Instant,
};

use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

use super::output::{Format, count, eprint, print, span};
use crate::{
    api::{DrainState, NodeDrain},
    text::one_line,
};

const MAX_BARS: usize = 15;
#[derive(Default)]
struct Row {
    last_text: String,
    /// The highest number of allocations and claims seen, which is the bar's length.
    peak_left: usize,
    bar: Option<ProgressBar>,
}

struct Bars {
    all: MultiProgress,
    /// The first bar, which counts finished nodes.
    total: ProgressBar,
}

pub struct ProgressDisplay {
    began: Instant,
    /// With JSON, progress goes to standard error, so that standard output holds only the result.
    format: Format,
    /// `None` unless standard output is a terminal.
    bars: Option<Bars>,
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
        DrainState::Returning | DrainState::Soaking
            if let Some(root) = root.filter(|root| root.kind == "node") =>
        {
            root.text.clone()
        }
        DrainState::Soaking => "soaking".into(),
        DrainState::Returning => {
            format!("waiting for it to come back; if it is gone for good, run `unmoor fence {}`", node.id)
        }
        DrainState::Failed if is_empty => "failed".into(),
        DrainState::Failed => format!("NOT drained, with {left}{why}"),
        DrainState::InService => "in service, and NOT drained".into(),
    }
}

impl Bars {
    fn on_terminal() -> Option<Self> {
        let target = ProgressDrawTarget::stdout();
        if !io::stdout().is_terminal() || target.is_hidden() {
            return None;
        }
        let all = MultiProgress::with_draw_target(target);
        let total = new_bar(&all, "nodes".into());
        Some(Self { all, total })
    }
}

impl ProgressDisplay {
    pub fn new(format: Format) -> Self {
        let bars = match format {
            Format::Text => Bars::on_terminal(),
            Format::Json => None,
        };
        Self { began: Instant::now(), format, bars, rows: BTreeMap::new() }
    }

    /// Prints a permanent line above the bars.
    pub fn log(&self, line: &str) {
        let line = format!("{:>7}  {}", span(self.began.elapsed()), one_line(line));
        match &self.bars {
            Some(bars) => bars.all.suspend(|| print(line)),
            None if self.format == Format::Json => eprint(line),
            None => print(line),
        }
    }

    pub fn set_total(&self, done: usize, nodes: usize) {
        if let Some(Bars { total, .. }) = &self.bars {
            total.set_length(nodes as u64);
            total.set_position(done as u64);
            total.set_message(span(self.began.elapsed()));
        }
    }

    pub fn show(&mut self, node: &NodeDrain) {
        let text = describe(node);
        let left = node.allocs + node.claims;
        let mut row = self.rows.remove(&node.id).unwrap_or_default();
        row.peak_left = row.peak_left.max(left);
        if let Some(bars) = &self.bars
            && node.state == DrainState::Draining
        {
            if row.bar.is_none() && self.bar_count() < MAX_BARS {
                row.bar = Some(new_bar(&bars.all, one_line(&node.name)));
            }
            if let Some(bar) = &row.bar {
                bar.set_length(row.peak_left as u64);
                bar.set_position((row.peak_left - left) as u64);
                bar.set_message(one_line(&text));
            }
        } else if text != row.last_text {
            if let Some(bar) = row.bar.take() {
                bar.finish_and_clear();
            }
            self.log(&format!("{}: {text}", node.name));
        }
        self.rows.insert(node.id.clone(), Row { last_text: text, ..row });
    }

    fn bar_count(&self) -> usize {
        self.rows.values().filter(|row| row.bar.is_some()).count()
    }

    /// Removes the bars of all other nodes.
    pub fn retain(&mut self, nodes: &[NodeDrain]) {
        let removed = self.rows.extract_if(.., |id, _| !nodes.iter().any(|node| node.id == *id));
        for bar in removed.filter_map(|(_, row)| row.bar) {
            bar.finish_and_clear();
        }
    }
}

impl Drop for ProgressDisplay {
    fn drop(&mut self) {
        self.retain(&[]);
        if let Some(bars) = &self.bars {
            bars.total.finish_and_clear();
        }
    }
}
