//! Who is told what a runtime's tables say.

use ptally_process::{Address, Census, How, Remedy};
use std::ops::Range;

/// A row with its label on the map, by the number that the [`Sink`] gave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Owner(pub u32);

/// Why a runtime adds more to RSS than its objects take.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overhead {
    /// Resident parts of its heap hold no objects.
    FreeHeap,
}

/// Memory for small objects, which goes back to the system only when it holds none.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Arena {
    /// Its addresses.
    pub range: Range<Address>,
    /// The resident bytes of its live blocks.
    pub used: u64,
    /// The resident bytes that are free.
    pub free: u64,
}

/// Takes a runtime's areas. They may come in any order and may nest.
pub trait Sink {
    /// The owner whose bytes go to the row `path`, and whose addresses the map calls `label`.
    fn owner(&mut self, path: &str, label: &str, how: How) -> Owner;

    /// The dynamic loader as an owner. It yields to every other.
    fn loader(&mut self) -> Owner;

    /// Gives `range` to `owner`. Only its resident bytes count, so it may be a whole reservation.
    fn claim(&mut self, range: Range<Address>, owner: Owner);

    /// Claims one range that is known from its owner's own structures.
    fn counted(&mut self, range: Range<Address>, path: &str, label: &str) {
        let owner = self.owner(path, label, How::Counted);
        self.claim(range, owner);
    }

    /// Moves `bytes` of the resident bytes that `from` wins to the row `path`. This splits an area
    /// by its owner's counts (used and free) with no claim per block. At most what is there moves.
    fn carve(&mut self, from: Owner, path: &str, bytes: u64, how: How);

    /// Takes an arena, to blame its free bytes on the objects in it. Arenas come in ascending order.
    fn arena(&mut self, _arena: Arena) {}

    /// Takes a count of the live objects of the ledger's `row`, in any order.
    fn census(&mut self, row: &'static str, census: Census);

    /// Takes a finding, however small: "`bytes` `text`. `remedy`". Its bytes lie in `rows`.
    fn finding(&mut self, kind: Overhead, bytes: u64, rows: &[&str], text: &str, remedy: Remedy);

    /// Takes what limits the reading, such as a version that is not known.
    fn note(&mut self, text: &str);

    /// Takes what was not found. That matters only if much of RSS ends up unexplained: a runtime
    /// that has not started, or has shut down, has nothing to find.
    fn note_if_unexplained(&mut self, text: &str);
}
