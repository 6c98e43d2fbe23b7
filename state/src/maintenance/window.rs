//! When a maintenance window is open.
//!
//! A window opens when the local clock first reaches `from` on one of its days, and closes when it first reaches `to`.
//! So a time that daylight saving skips takes effect at the moment of the jump, and one that it repeats, the first time.

use jiff::{
    ToSpan,
    civil::{Date, DateTime, Time, Weekday},
    tz::{AmbiguousOffset, TimeZone},
};

use crate::model::TimeOfDay;

/// A weekly window that daylight saving skips once opens within this many days.
const DAYS_AHEAD: usize = 16;

const DAYS: [(&str, Weekday); 7] = [
    ("monday", Weekday::Monday),
    ("tuesday", Weekday::Tuesday),
    ("wednesday", Weekday::Wednesday),
    ("thursday", Weekday::Thursday),
    ("friday", Weekday::Friday),
    ("saturday", Weekday::Saturday),
    ("sunday", Weekday::Sunday),
];

/// A window as it is written.
pub struct WindowSpec<'a> {
    /// Such as `sat` or `mon-thu`. `None` means every day.
    pub days: Option<&'a [String]>,
    pub from: &'a str,
    pub to: &'a str,
    pub time_zone: TimeZone,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Window {
    /// The days on which it opens. It may close on the next.
    days: Vec<Weekday>,
    from: Time,
    to: Time,
    time_zone: TimeZone,
}

/// One time that a window is open.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Opening {
    pub opens: TimeOfDay,
    pub closes: TimeOfDay,
}

impl Window {
    /// An error has the key that is wrong, and what is wrong with it.
    pub fn new(spec: WindowSpec<'_>) -> Result<Self, (&'static str, String)> {
        let days = match spec.days {
            None => DAYS.map(|(_, day)| day).into(),
            Some([]) => return Err(("days", "is empty, so the window never opens; name a day".into())),
            Some(names) => parse_days(names).map_err(|problem| ("days", problem))?,
        };
        let from = parse_time(spec.from).map_err(|problem| ("from", problem))?;
        let is_until_midnight = spec.to.trim() == "24:00";
        let to = if is_until_midnight { Ok(Time::midnight()) } else { parse_time(spec.to) };
        let to = to.map_err(|problem| ("to", problem))?;
        if from == to && !is_until_midnight {
            let problem =
                "equals `from`, so the window never opens; for whole days use \"00:00\" and \"24:00\"";
            return Err(("to", problem.into()));
        }
        Ok(Self { days, from, to, time_zone: spec.time_zone })
    }

    /// The opening that holds `now`, or else the next. `None` only at the ends of the calendar.
    pub fn opening_from(&self, now: TimeOfDay) -> Option<Opening> {
        let instant = jiff::Timestamp::from_nanosecond(now.0.into()).ok()?;
        let yesterday = self.time_zone.to_datetime(instant).date().yesterday().ok()?;
        let dates = yesterday.series(1.day()).take(DAYS_AHEAD);
        dates.filter_map(|date| self.opening_on(date)).find(|opening| now < opening.closes)
    }

    fn opening_on(&self, date: Date) -> Option<Opening> {
        if !self.days.contains(&date.weekday()) {
            return None;
        }
        let closing_date = if self.to <= self.from { date.tomorrow().ok()? } else { date };
        let opens = self.first_reached(date.to_datetime(self.from))?;
        let closes = self.first_reached(closing_date.to_datetime(self.to))?;
        (opens < closes).then_some(Opening { opens, closes })
    }

    fn first_reached(&self, local: DateTime) -> Option<TimeOfDay> {
        let ambiguous = self.time_zone.to_ambiguous_timestamp(local);
        let mut instant = ambiguous.earlier().ok()?;
        if matches!(ambiguous.offset(), AmbiguousOffset::Gap { .. }) {
            instant = self.time_zone.following(instant).next()?.timestamp();
        }
        Some(TimeOfDay(instant.as_nanosecond().try_into().ok()?))
    }
}

fn parse_time(text: &str) -> Result<Time, String> {
    let parsed = || {
        let (hour, minute) = text.trim().split_once(':').filter(|(_, minute)| minute.len() == 2)?;
        Time::new(hour.parse().ok()?, minute.parse().ok()?, 0, 0).ok()
    };
    parsed().ok_or_else(|| format!("is {text:?}, and must be a time on the 24-hour clock, such as \"22:30\""))
}

fn parse_days(names: &[String]) -> Result<Vec<Weekday>, String> {
    let mut days = Vec::new();
    for name in names {
        let (first, last) = name.split_once('-').unwrap_or((name, name));
        let first = parse_day(first)?;
        let count = parse_day(last)?.since(first).unsigned_abs() + 1;
        days.extend(first.cycle_forward().take(count.into()));
    }
    Ok(days)
}

fn parse_day(name: &str) -> Result<Weekday, String> {
    let typed = name.trim().to_lowercase();
    let day = DAYS.iter().find(|(full, _)| typed.len() >= 3 && full.starts_with(&typed));
    day.map(|(_, day)| *day)
        .ok_or_else(|| format!("has {name:?}, which is no day; write days as \"sat\" or \"mon-thu\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// In 2027 its clocks jump from 02:00 to 03:00 on 28 March, and back from 03:00 to 02:00 on 31 October.
    const BERLIN: &str = "CET-1CEST,M3.5.0,M10.5.0/3";

    fn window(days: &str, from: &str, to: &str) -> Result<Window, (&'static str, String)> {
        let days: Vec<String> = days.split_whitespace().map(String::from).collect();
        Window::new(WindowSpec { days: Some(&days), from, to, time_zone: TimeZone::posix(BERLIN).unwrap() })
    }

    fn utc(text: &str) -> TimeOfDay {
        humantime::parse_rfc3339(&format!("2027-{text}:00Z")).unwrap().into()
    }

    #[test]
    fn it_follows_the_local_clock_through_daylight_saving() {
        let cases = [
            ("before it", "mon-fri", "22:00", "05:00", "01-04T12:00", "01-04T21:00", "01-05T04:00"),
            (
                "past its last day's midnight",
                "fri",
                "22:00",
                "05:00",
                "01-09T03:59",
                "01-08T21:00",
                "01-09T04:00",
            ),
            ("at its close", "fri", "22:00", "05:00", "01-09T04:00", "01-15T21:00", "01-16T04:00"),
            (
                "days around Sunday",
                "SAT-Monday",
                "0:00",
                "24:00",
                "01-11T22:59",
                "01-10T23:00",
                "01-11T23:00",
            ),
            ("a short night", "sat", "22:00", "05:00", "03-27T12:00", "03-27T21:00", "03-28T03:00"),
            ("a long night", "sat", "22:00", "05:00", "10-30T12:00", "10-30T20:00", "10-31T04:00"),
            ("opens in the gap", "sun", "02:30", "04:00", "03-27T12:00", "03-28T01:00", "03-28T02:00"),
            ("closes in the gap", "sun", "01:00", "02:30", "03-27T12:00", "03-28T00:00", "03-28T01:00"),
            ("all in the gap", "sun", "02:00", "03:00", "03-21T02:00", "04-04T00:00", "04-04T01:00"),
            ("opens in the repeat", "sun", "02:30", "04:00", "10-30T12:00", "10-31T00:30", "10-31T03:00"),
            ("does not open twice", "sun", "02:10", "02:20", "10-31T00:20", "11-07T01:10", "11-07T01:20"),
        ];
        for (name, days, from, to, now, opens, closes) in cases {
            let opening = window(days, from, to).unwrap().opening_from(utc(now));
            assert_eq!(opening, Some(Opening { opens: utc(opens), closes: utc(closes) }), "{name}");
        }
    }

    #[test]
    fn a_mistake_names_its_key() {
        let cases = [
            ("", "22:00", "05:00", "days"),
            ("mo", "22:00", "05:00", "days"),
            ("mon-", "22:00", "05:00", "days"),
            ("mon", "10pm", "05:00", "from"),
            ("mon", "24:00", "05:00", "from"),
            ("mon", "22:00", "5:0", "to"),
            ("mon", "22:00", "22:00", "to"),
        ];
        for (days, from, to, key) in cases {
            assert_eq!(window(days, from, to).unwrap_err().0, key, "{days} {from} {to}");
        }
    }
}
