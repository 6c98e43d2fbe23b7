//! The server's metrics. `values` gathers them, and `prometheus` renders them.

pub mod prometheus;
pub mod values;
