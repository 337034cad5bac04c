//! What follows when an agent says that it cannot do all its work.

use super::Heap;
use crate::model::Model;
use ptally_wire::Limitation;
use rustc_hash::FxHashSet;
use std::time::Duration;

/// How often to poll for the messages of an agent that cannot wake us: while they come, and else.
const BUSY_SLEEP: Duration = Duration::from_millis(1);
const CALM_SLEEP: Duration = Duration::from_millis(10);

#[derive(Default)]
pub(super) struct Limitations {
    /// The images that cannot wake us.
    mute: FxHashSet<u32>,
    /// The count of messages when we last slept.
    received: u64,
    /// What has been noted, once for each program's name.
    noted: FxHashSet<(u8, String)>,
}

fn consequence(limitation: Limitation) -> Option<&'static str> {
    match limitation {
        Limitation::CannotWake => None,
        Limitation::UnseenFilter => Some(
            "it has code that can install a seccomp filter without the C library, so the hooks make no system call: \
             its threads have no names, and stacks on coroutines are cut short",
        ),
        Limitation::TimersForbidden => Some(
            "CPU samples are missing: a seccomp filter may forbid a system call that its threads' timers need",
        ),
        Limitation::UnknownPython => Some(ptally_runtimes::python::UNKNOWN),
        Limitation::UnknownV8 => Some(ptally_runtimes::v8::UNKNOWN),
        Limitation::SmallObjectsUnseen => Some(
            "Python objects of up to 512 bytes have no stacks, as other hooks or PYTHONMALLOCSTATS are in use: \
             their arenas count as `mapped`",
        ),
        Limitation::NoRoomForTimer => Some(
            "CPU samples are missing: there was no address space for some of its threads' timers",
        ),
    }
}

impl Heap {
    pub(super) fn note_limitation(
        &mut self,
        image: u32,
        limitation: Limitation,
        model: &mut Model,
    ) -> Option<()> {
        let upid = self.images.get(&image)?.upid;
        if limitation == Limitation::CannotWake {
            self.limitations.mute.insert(image);
        }
        let (text, name) = (
            consequence(limitation)?,
            model.processes.get(upid).row.name.clone(),
        );
        if self.limitations.noted.insert((limitation as u8, name)) {
            model.note(self.now, Some(upid), text.to_owned());
        }
        Some(())
    }

    /// The longest that the ring may go unread, where an agent cannot say that it is filling.
    pub fn longest_sleep(&mut self) -> Duration {
        let now_received = self.received();
        let Limitations { mute, received, .. } = &mut self.limitations;
        mute.retain(|image| self.images.contains_key(image));
        match (
            mute.is_empty(),
            std::mem::replace(received, now_received) == now_received,
        ) {
            (true, _) => Duration::MAX,
            (false, true) => CALM_SLEEP,
            (false, false) => BUSY_SLEEP,
        }
    }
}
