//! On x86-64 a far jump takes five bytes. A shorter instruction becomes a short jump to a far one in
//! the padding nearby.

use super::{Code, Destination, Place, Stub};
use iced_x86::{ConstantOffsets, Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use ptally_agent::placed::layout::Entry;
use std::ops::Range;

/// How far from its function a stub may be. The rest of a jump's reach is for the module's data.
pub const REACH: u64 = 1 << 30;
const JUMP_BYTES: usize = 5;
/// How many instructions may come before the one that is replaced.
const LONGEST_PROLOGUE: usize = 12;
/// The registers of the six arguments, then those that hold nothing at a function's entry.
const BY_USE: [u8; 9] = [7, 6, 2, 1, 8, 9, 0, 10, 11];
/// This is a NOP whatever its last five bytes are, so they can hold a jump even where it is run.
const HOLLOW_NOP: [u8; 8] = [0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0];
/// What else compilers put before a function.
const PADDING: [&[u8]; 3] = [
    &[0x0f, 0x1f, 0x44, 0, 0],
    &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
    &[0xcc; JUMP_BYTES],
];

type Decoded = (Instruction, ConstantOffsets);

/// A way to lead one function elsewhere.
pub struct Detour {
    code: Code,
    entry: u64,
    /// The instructions from the entry up to the end of what is replaced.
    moved: Vec<Decoded>,
    /// Where the jump goes in.
    site: u64,
    /// Puts the stack and the registers back as they were at the entry.
    undo: Vec<u8>,
    /// The far jump, if the one at the site is short.
    pad: Option<u64>,
}

fn decode(code: &Code, entry: u64) -> Vec<Decoded> {
    let mut decoder = Decoder::with_ip(64, code.from(entry), entry, DecoderOptions::NONE);
    let next = || {
        let instruction = decoder.decode();
        (!instruction.is_invalid())
            .then(|| (instruction, decoder.get_constant_offsets(&instruction)))
    };
    std::iter::from_fn(next).collect()
}

fn target(instruction: &Instruction) -> Option<u64> {
    (instruction.op0_kind() == OpKind::NearBranch64).then(|| instruction.near_branch64())
}

fn never_goes_on(instruction: &Instruction) -> bool {
    matches!(
        instruction.mnemonic(),
        Mnemonic::Ret | Mnemonic::Jmp | Mnemonic::Ud2
    )
}

/// The number that instructions know a 32-bit or 64-bit register by.
fn number(register: Register) -> Option<u8> {
    let from = |first: Register| {
        (register as u8)
            .checked_sub(first as u8)
            .filter(|&n| n < 16)
    };
    from(Register::RAX).or_else(|| from(Register::EAX))
}

/// What undoes `instruction`, which follows those that have left the `spare` registers free to change.
fn undoing(instruction: &Instruction, spare: &mut Vec<u8>) -> Option<Vec<u8>> {
    let register = number(instruction.op0_register());
    match instruction.mnemonic() {
        Mnemonic::Endbr64 | Mnemonic::Nop | Mnemonic::Test | Mnemonic::Cmp => Some(Vec::new()),
        Mnemonic::Push => {
            spare.push(register?);
            Some(match register? {
                low @ ..8 => vec![0x58 + low],
                high => vec![0x41, 0x50 + high],
            })
        }
        Mnemonic::Sub if instruction.op0_register() == Register::RSP => {
            let bytes = i32::try_from(instruction.try_immediate(1).ok()?).ok()?;
            Some([&[0x48, 0x81, 0xc4][..], &bytes.to_le_bytes()].concat())
        }
        Mnemonic::Imul if instruction.op_count() == 1 => None,
        Mnemonic::Mov
        | Mnemonic::Movsxd
        | Mnemonic::Lea
        | Mnemonic::Xor
        | Mnemonic::And
        | Mnemonic::Or
        | Mnemonic::Neg
        | Mnemonic::Add
        | Mnemonic::Sub
        | Mnemonic::Imul
        | Mnemonic::Shl
        | Mnemonic::Shr => spare.contains(&register?).then(Vec::new),
        _ => None,
    }
}

/// The places for a far jump that no thread runs as one.
fn pads(code: &Code, entry: u64, all: &[Decoded], targets: &[u64]) -> Vec<u64> {
    let pad_before = |end: u64| end - JUMP_BYTES as u64;
    let hollow = (code.start + 8..).zip(code.bytes.windows(8).take(512));
    let mut pads: Vec<_> = hollow
        .filter(|&(_, bytes)| bytes == HOLLOW_NOP)
        .map(|(end, _)| pad_before(end))
        .collect();
    let before = &code.bytes[..(entry - code.start) as usize];
    if entry.is_multiple_of(16) && PADDING.iter().any(|bytes| before.ends_with(bytes)) {
        pads.push(pad_before(entry));
    }
    let mut dead_from = None;
    for (instruction, _) in all.iter().take(64) {
        let is_filler = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
            && !targets.contains(&instruction.ip());
        let end = instruction.next_ip();
        match dead_from.filter(|_| is_filler) {
            Some(start) if end.is_multiple_of(8) => {
                pads.extend((pad_before(end) >= start).then(|| pad_before(end)));
                // NOPs that follow may be the start of a function.
                dead_from = dead_from.filter(|_| !end.is_multiple_of(16));
            }
            Some(_) => {}
            None => dead_from = Some(end).filter(|end| never_goes_on(instruction) && end % 16 != 0),
        }
    }
    pads
}

/// The distance that an instruction which ends at `end` needs to refer to `to`.
fn distance(end: u64, to: u64) -> Option<[u8; 4]> {
    Some(
        i32::try_from(to.wrapping_sub(end) as i64)
            .ok()?
            .to_le_bytes(),
    )
}

/// Code that is being written for an address, and whether that is far from the function.
struct Assembler(u64, Vec<u8>, bool);

impl Assembler {
    fn here(&self) -> u64 {
        self.0 + self.1.len() as u64
    }

    /// Adds `opcode` and the distance to `to`.
    fn refer(&mut self, opcode: &[u8], to: u64) -> Option<()> {
        self.1.extend(opcode);
        let distance = distance(self.here() + 4, to)?;
        self.1.extend(distance);
        Some(())
    }

    fn jump(&mut self, to: u64) -> Option<()> {
        if !self.2 {
            return self.refer(&[0xe9], to);
        }
        self.1.extend([0xff, 0x25, 0, 0, 0, 0]);
        self.1.extend(to.to_le_bytes());
        Some(())
    }

    /// Adds what does here what `instruction` does in its place.
    fn copy(&mut self, code: &Code, (instruction, offsets): &Decoded) -> Option<()> {
        let bytes = code.from(instruction.ip()).get(..instruction.len())?;
        match (target(instruction), bytes) {
            // Its return address would lie in a stub, which no unwinder knows.
            _ if instruction.mnemonic() == Mnemonic::Call => None,
            (Some(to), [0xe9 | 0xeb, ..]) => self.jump(to),
            (Some(to), [condition @ 0x70..=0x7f, _] | [0x0f, condition @ 0x80..=0x8f, ..]) => {
                if !self.2 {
                    return self.refer(&[0x0f, 0x80 | condition & 15], to);
                }
                // The opposite condition skips the jump.
                self.1
                    .extend([(0x70 | condition & 15) ^ 1, super::VENEER_BYTES as u8]);
                self.jump(to)
            }
            (Some(_), _) => None,
            (None, _) => {
                let start = self.1.len();
                self.1.extend(bytes);
                if instruction.is_ip_rel_memory_operand() {
                    let distance = distance(self.here(), instruction.ip_rel_memory_address())?;
                    self.1[start + offsets.displacement_offset()..][..4].copy_from_slice(&distance);
                }
                Some(())
            }
        }
    }
}

impl Detour {
    /// Finds a way for the function at `entry` that leaves the `taken` bytes alone. If no thread
    /// can be running the code, `is_at_rest`, several instructions may be replaced.
    pub fn plan(
        code: Code,
        entry: u64,
        arguments: u8,
        taken: &[Range<u64>],
        is_at_rest: bool,
    ) -> Option<Self> {
        let all = decode(&code, entry);
        let targets: Vec<_> = all.iter().filter_map(|(it, _)| target(it)).collect();
        let first = all
            .iter()
            .find(|(it, _)| it.mnemonic() != Mnemonic::Endbr64)?
            .0
            .ip();
        let is_entered = |within: Range<u64>| targets.iter().any(|to| within.contains(to));
        let is_free = |at: u64, bytes: usize| {
            (taken.iter()).all(|used| used.end <= at || at + bytes as u64 <= used.start)
        };
        let fits = |at: u64, bytes: usize| {
            let patch = code.patch(at, &[0; JUMP_BYTES][..bytes], false);
            is_free(at, bytes) && patch.is_some_and(|patch| patch.word().is_some())
        };
        let can_move = |count: usize| {
            let mut copy = Assembler(entry, Vec::new(), false);
            all[..count]
                .iter()
                .all(|one| copy.copy(&code, one).is_some())
        };
        let pads = pads(&code, entry, &all, &targets);
        let mut spare = BY_USE[usize::from(arguments.min(6))..].to_vec();
        let (mut undo, mut found) = (Vec::new(), None);
        for (count, (instruction, _)) in (1..=LONGEST_PROLOGUE).zip(&all) {
            let site = instruction.ip();
            if is_entered(first + 1..site + 1) || !can_move(count) {
                break;
            }
            let is_near = |&&pad: &&u64| {
                i8::try_from(pad.wrapping_sub(site + 2) as i64).is_ok()
                    && !(entry..instruction.next_ip()).contains(&pad)
                    && fits(pad, JUMP_BYTES)
            };
            found = match instruction.len() {
                _ if site < first => None,
                JUMP_BYTES.. if fits(site, JUMP_BYTES) => Some((count, site, None)),
                2.. if fits(site, 2) => {
                    (pads.iter().find(is_near)).map(|&pad| (count, site, Some(pad)))
                }
                _ => None,
            };
            match undoing(instruction, &mut spare).filter(|_| found.is_none()) {
                Some(bytes) => _ = undo.splice(..0, bytes),
                None => break,
            }
        }
        if found.is_none() && is_at_rest {
            let end = first + JUMP_BYTES as u64;
            let count = all.iter().position(|(it, _)| it.next_ip() >= end)? + 1;
            let is_whole = !all[..count - 1].iter().any(|(it, _)| never_goes_on(it));
            let may = is_whole && !is_entered(first + 1..end) && is_free(first, JUMP_BYTES);
            (found, undo) = (
                (may && can_move(count)).then_some((count, first, None)),
                Vec::new(),
            );
        }
        let (count, site, pad) = found?;
        Some(Self {
            moved: all[..count].to_vec(),
            code,
            entry,
            site,
            undo,
            pad,
        })
    }

    /// The bytes that no other detour may change.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> + use<> {
        let pad = self.pad.map(|pad| pad..pad + JUMP_BYTES as u64);
        pad.into_iter()
            .chain(std::iter::once(self.entry..self.rest()))
    }

    fn rest(&self) -> u64 {
        (self.moved.last()).map_or(self.entry, |(instruction, _)| instruction.next_ip())
    }

    /// The stub for `place`, if what it refers to is near enough. Its size depends only on whether
    /// it has a veneer.
    pub fn stub(&self, place: Place, destination: Destination) -> Option<Stub> {
        const LEA_RCX: [u8; 3] = [0x48, 0x8d, 0x0d];
        const LEA_RDX: [u8; 3] = [0x48, 0x8d, 0x15];
        const MOV_R10: [u8; 2] = [0x49, 0xba];
        const LEA_R11: [u8; 3] = [0x4c, 0x8d, 0x1d];
        let (Destination::Bootstrap(to) | Destination::Hook(_, to, _)) = destination;
        let address = place.address;
        let mut stub = Assembler(address, to.to_le_bytes().to_vec(), place.veneer.is_some());
        let description = stub.here();
        let original = description + destination.description(0).len() as u64;
        stub.1.extend(destination.description(original));
        (self.moved.iter()).try_for_each(|one| stub.copy(&self.code, one))?;
        stub.jump(self.rest())?;
        let start = stub.here();
        stub.1.extend(&self.undo);
        match destination {
            Destination::Bootstrap(_) => {
                stub.1
                    .extend(MOV_R10.into_iter().chain(self.entry.to_le_bytes()));
                stub.refer(&LEA_R11, original)
            }
            Destination::Hook(Entry::General, ..) => stub.refer(&LEA_R11, description),
            Destination::Hook(Entry::Free, ..) => stub.refer(&LEA_RCX, original),
            Destination::Hook(..) => stub.refer(&LEA_RDX, description),
        }?;
        match distance(stub.here() + JUMP_BYTES as u64, to) {
            Some(near) => stub.1.extend([&[0xe9][..], &near, &[0xcc]].concat()),
            None => stub.refer(&[0xff, 0x25], address)?,
        }

        let mut code = vec![(address, stub.1)];
        if let Some(veneer) = place.veneer {
            let mut onward = Assembler(veneer, Vec::new(), true);
            onward.jump(start)?;
            code.push((veneer, onward.1));
        }
        let mut jump = Assembler(self.pad.unwrap_or(self.site), Vec::new(), false);
        jump.jump(place.veneer.unwrap_or(start))?;
        let mut patches = vec![self.code.patch(jump.0, &jump.1, self.pad.is_some())?];
        if let Some(pad) = self.pad {
            let short = [0xeb, pad.wrapping_sub(self.site + 2) as u8];
            patches.push(self.code.patch(self.site, &short, false)?);
        }
        Some(Stub {
            place,
            code,
            patches,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: u64 = 0x1080;

    /// The address and length of each patch for a function that comes after `before`.
    fn patches(before: &[u8], function: &[u8], is_at_rest: bool) -> Option<Vec<(u64, u32)>> {
        let code = Code {
            start: ENTRY - before.len() as u64,
            bytes: [before, function, &[0x55; 16]].concat(),
        };
        let stub = Detour::plan(code, ENTRY, 2, &[], is_at_rest)?
            .stub(0x8000.into(), Destination::Bootstrap(1))?;
        Some(
            stub.patches
                .iter()
                .map(|it| (it.address, it.length))
                .collect(),
        )
    }

    #[test]
    fn one_instruction_is_replaced_and_never_one_that_is_jumped_past() {
        // push r12; push rbx; mov rbx, rdi; sub rsp, 0x100
        let prologue = [
            0x41, 0x54, 0x53, 0x48, 0x89, 0xfb, 0x48, 0x81, 0xec, 0, 1, 0, 0,
        ];
        assert_eq!(patches(&[], &prologue, false), Some(vec![(ENTRY + 6, 5)]));
        assert_eq!(
            patches(&HOLLOW_NOP, &prologue, false),
            Some(vec![(ENTRY - 5, 5), (ENTRY, 2)])
        );
        let looping = [&prologue[..], &[0xeb, -12_i8 as u8]].concat();
        assert_eq!(patches(&[], &looping, false), None);
        assert_eq!(patches(&[], &looping, true), None);
    }

    #[test]
    fn short_instructions_without_padding_need_a_program_at_rest() {
        // mov rdi, rsi; mov rsi, rdx; a NOP that is run
        let function = [
            0x48, 0x89, 0xf7, 0x48, 0x89, 0xd6, 0x90, 0x90, 0x0f, 0x1f, 0, 0x0f, 0x1f, 0x44, 0, 0,
        ];
        assert_eq!(patches(&[], &function, false), None);
        assert_eq!(patches(&[], &function, true), Some(vec![(ENTRY, 5)]));
    }

    #[test]
    fn fuzz_functions() {
        ptally_fuzz::run(300, |random| {
            let mut function = [
                0x41, 0x54, 0x53, 0x48, 0x8b, 0x05, 1, 0, 0, 0, 0x74, 2, 0xc3,
            ]
            .repeat(4);
            random.damage(&mut function);
            patches(&HOLLOW_NOP, &function, random.one_in(2));
        });
    }
}
