//! Exit statuses. 0 is success, 1 an error, and 2 a wrong command line.

use std::process::ExitCode;

/// The command ran, and found something stuck or unsafe.
pub const CHECK_FAILED: u8 = 3;
/// `doctor` found nothing, but could not see everything.
pub const INCOMPLETE: u8 = 4;
pub const INTERRUPTED: u8 = 130;

pub fn verdict(is_good: bool) -> ExitCode {
    if is_good { ExitCode::SUCCESS } else { CHECK_FAILED.into() }
}
