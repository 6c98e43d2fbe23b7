//! Counts the records that are looked at, so that tests can hold work flat with no stopwatch.

#[cfg(feature = "testing")]
thread_local! {
    static VISITS: std::cell::Cell<u64> = const { std::cell::Cell::new(0) };
}

/// Outside of tests it does nothing.
#[inline]
pub(super) fn visit<T>(record: T) -> T {
    #[cfg(feature = "testing")]
    VISITS.set(VISITS.get() + 1);
    record
}

/// How many nodes, jobs, allocations, evaluations and attachments this thread has looked at.
#[cfg(feature = "testing")]
pub fn visits() -> u64 {
    VISITS.get()
}
