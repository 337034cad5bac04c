//! The table after optimised code, which has a row for each of its calls.

use super::bytes::Bytes;
use super::code::{Code, Compiler};
use super::heap::Heap;
use crate::Memory;

/// One call.
pub(super) struct Safepoint {
    /// The offset that it returns to, for as long as its code is not given up.
    pub returns_to: u32,
    /// Its entry of the deoptimization data, if it has one.
    pub entry: Option<u64>,
}

impl<M: Memory> Heap<'_, M> {
    /// The call that returns to `offset`. Once its code is given up, that is the offset of its exit.
    pub(super) fn safepoint(&self, code: &Code, offset: u32) -> Option<Safepoint> {
        let length_at = self.layout.deoptimization.safepoints_length;
        let (header_bytes, padding) = match code.compiler {
            Compiler::Maglev => (16, 1),
            _ => (length_at as u64 + 8, 0),
        };
        let header = self.record::<12>(code.start + u64::from(code.size))?;
        let length = header.u32(length_at).min(code.size);
        let format = header.u32(length_at + 4);
        (format & 1 == 1).then_some(())?;
        let [registers, pc, index] = [1, 4, 7].map(|shift| format >> shift & 7);
        let start = header.address + header_bytes;
        let size = u64::from(length) * u64::from(2 * pc + index + padding + registers);
        let mut rows = Bytes::new(self.memory, start..start + size);
        while !rows.is_at_end() {
            let [returns_to, entry, exit] = [pc, index, pc].map(|size| rows.fixed(size));
            rows.fixed(padding + registers)?;
            // The entry and the exit are stored plus one.
            if returns_to? == offset.into() || exit? == u64::from(offset) + 1 {
                return Some(Safepoint {
                    returns_to: u32::try_from(returns_to?).ok()?,
                    entry: entry?.checked_sub(1),
                });
            }
        }
        None
    }
}
