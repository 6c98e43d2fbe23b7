//! `unmoor status --watch`: keeps asking for the status, and shows it until Ctrl-C.

use std::{
    io::{self, Write},
    pin::pin,
    process::ExitCode,
    time::{Duration, Instant, SystemTime},
};

use tokio::{
    signal::unix::{SignalKind, signal},
    time::{MissedTickBehavior, interval, sleep},
};

use super::{
    exit::INTERRUPTED,
    findings::Ages,
    output::{Format, eprint, has_colour, print_json, time},
    signals::stop_signal,
    status_screen::{Known, Screen},
    terminal::{self, Terminal},
};
use crate::{
    client::{Client, ClientError},
    wire::finding::Overview,
};

const INTERVAL: Duration = Duration::from_secs(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(30);
/// The pause after a reply is this many times as long as the reply took, so that watching never keeps a server busy.
const REST_FACTOR: u32 = 4;
/// A request that takes longer makes the screen stale, and goes on.
const SLOW_REPLY: Duration = Duration::from_secs(5);

enum Display {
    Terminal(Terminal),
    /// With what was printed last.
    Pipe {
        format: Format,
        max_findings: usize,
        printed: Option<Screen>,
    },
}

/// A terminal shows as many findings as fit, and a pipe gets `max_findings`.
pub async fn run(client: &Client, format: Format, max_findings: usize) -> anyhow::Result<ExitCode> {
    let mut stop = pin!(stop_signal()?);
    let mut resizes = signal(SignalKind::window_change())?;
    let mut display = if format == Format::Text && terminal::can_redraw() {
        Display::Terminal(Terminal::enter())
    } else {
        Display::Pipe { format, max_findings, printed: None }
    };
    let mut ticks = interval(INTERVAL);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut known = Known::default();
    let mut asks_at = Instant::now();
    let mut reply = Box::pin(ask_after(client, Duration::ZERO));
    loop {
        tokio::select! {
            () = &mut stop => return Ok(INTERRUPTED.into()),
            _ = resizes.recv() => {}
            _ = ticks.tick() => {
                if asks_at.elapsed() > SLOW_REPLY {
                    known.problem.get_or_insert_with(|| "the server is not answering".into());
                }
            }
            outcome = &mut reply => {
                let pause = if outcome.is_ok() { pause_after(asks_at.elapsed()) } else { INTERVAL };
                take_in(&mut known, outcome)?;
                asks_at = Instant::now() + pause;
                reply = Box::pin(ask_after(client, pause));
            }
        }
        // Whoever was reading has gone.
        if display.show(&known).is_err() {
            return Ok(ExitCode::SUCCESS);
        }
    }
}

async fn ask_after(client: &Client, pause: Duration) -> Result<Overview, ClientError> {
    sleep(pause).await;
    client.get(&["unmoor", "status"]).await
}

fn pause_after(reply_time: Duration) -> Duration {
    (reply_time * REST_FACTOR).clamp(INTERVAL, LONGEST_INTERVAL)
}

/// A refusal of the first request is a mistake in the command, such as a wrong token. Any later one may pass.
fn take_in(known: &mut Known, outcome: Result<Overview, ClientError>) -> Result<(), ClientError> {
    match outcome {
        Ok(overview) => *known = Known { latest: Some((overview, SystemTime::now())), problem: None },
        Err(error) if known.latest.is_none() && !error.is_transient() => return Err(error),
        Err(error) => known.problem = Some(error.to_string()),
    }
    Ok(())
}

impl Display {
    fn show(&mut self, known: &Known) -> io::Result<()> {
        let (format, max_findings, printed) = match self {
            Self::Terminal(terminal) => {
                let (width, height) = terminal.size();
                return terminal.draw(&Screen::of(known, Ages::Shown).fitted(width, height));
            }
            Self::Pipe { format, max_findings, printed } => (*format, *max_findings, printed),
        };
        let screen = Screen::of(known, Ages::Omitted);
        if screen.is_empty() {
            return Ok(());
        }
        let is_still_stale = screen.is_stale() && printed.as_ref().is_some_and(Screen::is_stale);
        let is_unchanged = printed.as_ref().is_some_and(|old| match format {
            Format::Text => old.first(max_findings) == screen.first(max_findings),
            Format::Json => *old == screen,
        });
        if is_still_stale || is_unchanged {
            return Ok(());
        }
        let screen = printed.insert(screen);
        match (format, &known.latest) {
            (Format::Json, Some((overview, _))) if !screen.is_stale() => print_json(overview),
            (Format::Json, _) => eprint(screen.headline().plain()),
            (Format::Text, _) => return print_with_time(screen, max_findings),
        }
        Ok(())
    }
}

fn print_with_time(screen: &Screen, max_findings: usize) -> io::Result<()> {
    let mut lines = screen.first(max_findings);
    if screen.is_stale() {
        // The rest was printed while it was fresh.
        lines.truncate(1);
    }
    let mut out = io::stdout().lock();
    let has_colour = has_colour(&out);
    write!(out, "{}  ", time(SystemTime::now()))?;
    lines.iter().try_for_each(|line| writeln!(out, "{}", line.styled(has_colour)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slow_reply_lengthens_the_pause() {
        for (reply_millis, pause_seconds) in [(5, 1), (250, 1), (2000, 8), (25_000, 30)] {
            assert_eq!(pause_after(Duration::from_millis(reply_millis)), Duration::from_secs(pause_seconds));
        }
    }
}
