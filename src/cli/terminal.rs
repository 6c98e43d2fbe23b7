//! Redraws a whole screen in place. The terminal gets its old contents back at the end.
//!
//! No mode of the terminal is changed and the cursor stays visible, so even `kill -9` leaves a usable shell.

use std::{
    env,
    io::{self, IsTerminal, Write},
};

use super::{findings::Line, output::has_colour};

const ENTER_ALTERNATE_SCREEN: &str = "\x1b[?1049h";
const LEAVE_ALTERNATE_SCREEN: &str = "\x1b[?1049l";
const HOME: &str = "\x1b[H";
const CLEAR_REST_OF_LINE: &str = "\x1b[K";
const CLEAR_REST_OF_SCREEN: &str = "\x1b[J";

pub fn can_redraw() -> bool {
    io::stdout().is_terminal() && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

pub struct Terminal {
    has_colour: bool,
}

impl Terminal {
    pub fn enter() -> Self {
        // The first draw fails too, and says so.
        let _ = write(ENTER_ALTERNATE_SCREEN);
        Self { has_colour: has_colour(&io::stdout()) }
    }

    /// The columns and rows that may be used. Writing to the last column or ending the last row would scroll.
    pub fn size(&self) -> (usize, usize) {
        let (rows, columns) = console::Term::stdout().size();
        (usize::from(columns).saturating_sub(1), usize::from(rows).saturating_sub(1))
    }

    /// Overwrites the old lines instead of clearing them first, which would flicker.
    pub fn draw(&self, lines: &[Line]) -> io::Result<()> {
        let mut frame = String::from(HOME);
        for line in lines {
            frame += &format!("{}{CLEAR_REST_OF_LINE}\n", line.styled(self.has_colour));
        }
        write(&(frame + CLEAR_REST_OF_SCREEN))
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        // The terminal may have been closed.
        let _ = write(LEAVE_ALTERNATE_SCREEN);
    }
}

fn write(text: &str) -> io::Result<()> {
    let mut out = io::stdout().lock();
    out.write_all(text.as_bytes())?;
    out.flush()
}
