//! Logs on standard error, at a level that a reload can change.

use std::io;

use tracing::Level;
use tracing_subscriber::{
    Layer, Registry, filter::Targets, fmt, layer::SubscriberExt, reload, util::SubscriberInitExt,
};

use crate::config::{LogConfig, LogFormat, LogLevel};

pub struct Logging(reload::Handle<Targets, Registry>);

fn filter(config: &LogConfig) -> Targets {
    let level = match config.level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    Targets::new().with_target("unmoor", level).with_default(Level::WARN)
}

impl Logging {
    pub fn start(config: &LogConfig) -> Self {
        let has_colour = super::output::has_colour(&io::stderr());
        let format = fmt::layer().with_writer(io::stderr).with_target(false).log_internal_errors(false);
        let format = match config.format {
            LogFormat::Text => format.with_ansi(has_colour).boxed(),
            LogFormat::Json => format.json().flatten_event(true).with_span_list(false).boxed(),
        };
        let (filter, handle) = reload::Layer::new(filter(config));
        tracing_subscriber::registry().with(filter).with(format).init();
        Self(handle)
    }

    pub fn reload(&self, config: &LogConfig) {
        // It fails only if the subscriber is gone.
        let _ = self.0.reload(filter(config));
    }
}
