//! Describes a panic that was caught.

use std::any::Any;

pub fn panic_text(payload: Box<dyn Any + Send>) -> String {
    let formatted = payload.downcast_ref::<String>().map(String::as_str);
    let literal = payload.downcast_ref::<&str>().copied();
    format!("panicked: {}", formatted.or(literal).unwrap_or("no message"))
}
