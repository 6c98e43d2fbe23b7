//! A set of tasks on the simulator's one thread.

use std::cell::RefCell;

use tokio::task::JoinSet;

/// Tasks that end when this is dropped. A panic in one of them is passed on.
#[derive(Default)]
pub struct Tasks(RefCell<JoinSet<()>>);

impl Tasks {
    pub fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.reap();
        self.0.borrow_mut().spawn_local(task);
    }

    /// Frees the memory of those that have ended.
    pub fn reap(&self) {
        while let Some(ended) = self.0.borrow_mut().try_join_next() {
            if let Err(Ok(panic)) = ended.map_err(|error| error.try_into_panic()) {
                std::panic::resume_unwind(panic);
            }
        }
    }

    pub fn abort(&self) {
        self.0.borrow_mut().abort_all();
    }
}
