//! The interface between a session and the sources of events that it polls.

use crate::model::Model;

/// Something that turns events into figures, such as a CPU sampler.
///
/// The session calls it on one thread, every 20 ms and whenever its [`crate::Waker`] is used.
pub trait Source {
    /// Adds to `model` what has happened since the last call. It must not block.
    fn poll(&mut self, model: &mut Model);

    /// Whether its events come so slowly that it may go 100 ms without a call.
    fn can_wait(&self) -> bool {
        false
    }

    /// Adds the rest, and lets go of the processes, which may run on.
    fn finish(&mut self, model: &mut Model);
}
