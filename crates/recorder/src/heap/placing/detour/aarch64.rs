//! On aarch64 every instruction can become a branch. A landing pad for BTI stays where it is.

use super::{Code, Destination, Place, Stub};
use ptally_agent::placed::layout::Entry;
use std::ops::Range;

/// How far from its function a stub may be. The rest of a branch's reach is for the module's code.
pub const REACH: u64 = 64 << 20;
const BTI_C: u32 = 0xd503_245f;
const BTI_JC: u32 = 0xd503_24df;
const PACIASP: u32 = 0xd503_233f;
const PACIBSP: u32 = 0xd503_237f;
const AUTIASP: u32 = 0xd503_23bf;

/// A way to lead one function elsewhere.
pub struct Detour {
    code: Code,
    entry: u64,
    site: u64,
    /// The function has signed its return address by then.
    has_signed: bool,
    replaced: u32,
}

/// The signed field of `word` that has `bits` from bit `low`.
fn signed(word: u32, low: u32, bits: u32) -> i64 {
    i64::from((word << (32 - low - bits)) as i32 >> (32 - bits))
}

/// The width of the distance in a conditional branch.
fn conditional_bits(word: u32) -> Option<u32> {
    match word >> 24 {
        0x54 | 0x34 | 0x35 | 0xb4 | 0xb5 => Some(19),
        0x36 | 0x37 | 0xb6 | 0xb7 => Some(14),
        _ => None,
    }
}

fn branch(from: u64, to: u64) -> Option<u32> {
    let words = to.wrapping_sub(from) as i64 / 4;
    (words.abs() < 1 << 25).then_some(0x1400_0000 | words as u32 & 0x03ff_ffff)
}

/// Code that is being written for an address.
struct Assembler(u64, Vec<u32>);

impl Assembler {
    fn here(&self) -> u64 {
        self.0 + 4 * self.1.len() as u64
    }

    fn branch(&mut self, to: u64) -> Option<()> {
        self.1.push(branch(self.here(), to)?);
        Some(())
    }

    /// `movz` and `movk`.
    fn load(&mut self, register: u32, value: u64) {
        let part = |at: u32| at << 21 | u32::from((value >> (16 * at)) as u16) << 5 | register;
        self.1.push(0xd280_0000 | part(0));
        self.1.extend((1..4).map(|at| 0xf280_0000 | part(at)));
    }

    /// Adds what does here what `word` does at `address`.
    fn copy(&mut self, word: u32, address: u64) -> Option<()> {
        let away = |low, bits| address.wrapping_add_signed(4 * signed(word, low, bits));
        let is_call = word >> 26 == 0b10_0101 || word & 0xfeff_0000 == 0xd63f_0000;
        let loads_literal = word & 0x3b00_0000 == 0x1800_0000;
        // A probe or a debugger has hidden the instruction, and would not know the copy for its own.
        let is_breakpoint = word & 0xffe0_001f == 0xd420_0000;
        if is_call || loads_literal || is_breakpoint {
            return None;
        } else if word >> 26 == 0b00_0101 {
            return self.branch(away(0, 26));
        } else if let Some(bits) = conditional_bits(word) {
            // Taken, it skips the branch that skips the branch to its target.
            self.1.push(word & !(((1 << bits) - 1) << 5) | 2 << 5);
            self.branch(self.here() + 8)?;
            return self.branch(away(5, bits));
        } else if word & 0x1f00_0000 == 0x1000_0000 {
            let offset = signed(word, 5, 19) << 2 | i64::from(word >> 29 & 3);
            let value = match word >> 31 {
                0 => address.wrapping_add_signed(offset),
                _ => (address & !0xfff).wrapping_add_signed(offset << 12),
            };
            self.load(word & 31, value);
        } else {
            self.1.push(word);
        }
        Some(())
    }
}

impl Detour {
    /// Finds a way for the function at `entry` that leaves the `taken` bytes alone.
    pub fn plan(
        code: Code,
        entry: u64,
        _arguments: u8,
        taken: &[Range<u64>],
        _is_at_rest: bool,
    ) -> Option<Self> {
        let words = code.from(entry).as_chunks().0.iter();
        let words: Vec<_> = words.map(|&word| u32::from_le_bytes(word)).collect();
        // That is a landing pad too, and stubs know only the other key.
        let first = *words.first().filter(|&&first| first != PACIBSP)?;
        let skipped = usize::from([BTI_C, BTI_JC, PACIASP].contains(&first));
        let (site, replaced) = (entry + 4 * skipped as u64, *words.get(skipped)?);
        Assembler(entry, Vec::new()).copy(replaced, site)?;
        (!taken.iter().any(|used| used.contains(&site))).then_some(Self {
            code,
            entry,
            site,
            has_signed: first == PACIASP,
            replaced,
        })
    }

    /// The bytes that no other detour may change.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        std::iter::once(self.entry..self.site + 4)
    }

    /// The stub for `place`, if that is near enough. BTI would refuse a far way back.
    pub fn stub(&self, place: Place, destination: Destination) -> Option<Stub> {
        let address = place.veneer.is_none().then_some(place.address)?;
        const BR_X16: u32 = 0xd61f_0200;
        let original = address + destination.description(0).len() as u64;
        let mut stub = Assembler(original, vec![BTI_JC]);
        stub.1.extend(self.has_signed.then_some(PACIASP));
        stub.copy(self.replaced, self.site)?;
        stub.branch(self.site + 4)?;
        let jump = branch(self.site, stub.here())?;
        stub.1.extend(self.has_signed.then_some(AUTIASP));
        match destination {
            Destination::Bootstrap(_) => {
                stub.load(9, self.entry);
                stub.load(17, original);
            }
            Destination::Hook(Entry::General, ..) => stub.load(17, address),
            Destination::Hook(Entry::Free, ..) => stub.load(3, original),
            Destination::Hook(..) => stub.load(2, address),
        }
        let (Destination::Bootstrap(to) | Destination::Hook(_, to, _)) = destination;
        stub.load(16, to);
        stub.1.push(BR_X16);
        let mut bytes = destination.description(original);
        bytes.extend(stub.1.iter().flat_map(|word| word.to_le_bytes()));
        Some(Stub {
            place,
            code: vec![(address, bytes)],
            patches: vec![self.code.patch(self.site, &jump.to_le_bytes(), false)?],
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn copied(word: u32) -> Option<Vec<u32>> {
        let mut copy = Assembler(0x2000, Vec::new());
        copy.copy(word, 0x1000).map(|()| copy.1)
    }

    #[test]
    fn instructions_that_know_their_address_keep_their_meaning() {
        // cbz x0, 0x1010
        assert_eq!(
            copied(0xb400_0080),
            Some(vec![0xb400_0040, 0x1400_0002, 0x17ff_fc02])
        );
        // adrp x2, 0x6000
        assert_eq!(copied(0xb000_0022).unwrap()[0], 0xd28c_0002);
        // bl
        assert_eq!(copied(0x9400_0004), None);
    }

    #[test]
    fn probes_and_landing_pads_are_never_replaced() {
        const NOP: u32 = 0xd503_201f;
        const UPROBE: u32 = 0xd420_00a0;
        let site = |words: [u32; 2]| {
            let bytes = words.map(u32::to_le_bytes).concat();
            Detour::plan(Code { start: 0, bytes }, 0, 1, &[], false).map(|it| it.site)
        };
        assert_eq!(site([NOP, NOP]), Some(0));
        assert_eq!(site([BTI_C, NOP]), Some(4));
        assert_eq!(site([PACIASP, NOP]), Some(4));
        assert_eq!(site([PACIBSP, NOP]), None);
        assert_eq!(site([UPROBE, NOP]), None);
        assert_eq!(site([BTI_C, UPROBE]), None);
    }
}
