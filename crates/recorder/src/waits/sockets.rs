//! Tells a server that waits for requests from a client that waits for an answer. Their calls and
//! stacks are alike, but the server's set has a socket that listens.

use super::sampler::MILLISECOND;
use ptally_os::linux::{listeners, waits};
use ptally_process::Tid;
use rustc_hash::FxHashMap;

const MOST_REMEMBERED: usize = 1 << 16;
/// The kernel's tables are read for at most this part of the time, beyond a first allowance.
const PARTS: u64 = 500;
const ALLOWANCE: u64 = 50 * MILLISECOND;

#[derive(Default)]
pub(super) struct Sockets {
    /// By inode.
    listens: FxHashMap<u64, bool>,
    /// The time by which the readings so far are paid for.
    paid_by: u64,
}

impl Sockets {
    /// Whether one of `sockets` is known to listen. Each is a descriptor of `tid`, and its inode.
    pub fn any_listens(&mut self, tid: Tid, sockets: impl Iterator<Item = (i32, u64)>) -> bool {
        let mut new = Vec::new();
        for (fd, inode) in sockets {
            match self.listens.get(&inode) {
                Some(true) => return true,
                Some(false) => {}
                None => new.push((fd, inode)),
            }
        }
        let now = ptally_os::now();
        if new.is_empty() || self.paid_by > now + ALLOWANCE * PARTS {
            return false;
        }
        if self.listens.len() >= MOST_REMEMBERED {
            self.listens.clear();
        }
        let before = waits::own_cpu_time();
        let listening = listeners::like(tid, new.iter().map(|&(fd, _)| fd));
        self.paid_by = self.paid_by.max(now) + (waits::own_cpu_time() - before) * PARTS;
        (self.listens).extend(new.iter().map(|&(_, inode)| (inode, false)));
        (self.listens).extend(listening.into_iter().map(|inode| (inode, true)));
        new.iter().any(|(_, inode)| self.listens[inode])
    }
}
