//! The instructions of aarch64.

use super::Effect::{Load, Set, Store};
use super::{Flow, Instruction, Machine};

const SP: u8 = 31;

pub(in super::super) const MACHINE: Machine = Machine {
    decode,
    sp: SP,
    fp: 29,
    link: Some(30),
    bytecode: 22,
    bytecode_slot: 9,
};

fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    let word = u32::from_le_bytes(*code.first_chunk()?);
    let bits = |low: u32, count: u32| word >> low & ((1 << count) - 1);
    let signed =
        |low: u32, count: u32| i64::from((word << (32 - low - count)) as i32 >> (32 - count));
    let target = |low, count| address.wrapping_add_signed(4 * signed(low, count));
    let is = |mask: u32, value: u32| word & mask == value;
    let [first, base, second] = [0, 5, 10].map(|low| bits(low, 5) as u8);
    let (mut flow, mut effects) = (Flow::Next, Vec::new());
    // A load or store at the stack pointer. Mode 1 moves that afterwards, and mode 3 before.
    let mut transfer = |registers: &[u8], distance: i64, mode: u32| {
        effects.extend((mode == 3).then_some(Set(SP, SP, distance)));
        let start = if mode & 1 == 1 { 0 } else { distance };
        for (&register, at) in registers.iter().zip([start, start + 8]) {
            let effect = if bits(22, 1) == 1 { Load } else { Store };
            // Here 31 is the register that is always zero.
            effects.extend((register != SP).then(|| effect(register, at)));
        }
        effects.extend((mode == 1).then_some(Set(SP, SP, distance)));
    };
    let (size, is_vector) = (bits(30, 2), bits(26, 1) == 1);
    let is_word = |wanted| usize::from(!is_vector && size == wanted);
    if is(0x3a00_0000, 0x2800_0000) && base == SP {
        // ldp, stp
        let scale = if is_vector { size } else { size / 2 };
        let registers = &[first, second][..2 * is_word(2)];
        transfer(registers, signed(15, 7) * (4 << scale), bits(23, 2));
    } else if is(0x3b20_0400, 0x3800_0400) && base == SP {
        // ldr, str that move the stack pointer
        transfer(&[first][..is_word(3)], signed(12, 9), bits(10, 2));
    } else if is(0xbf80_0000, 0x9100_0000) && (first == SP || base == SP) {
        // add, sub with a constant
        let bytes = i64::from(bits(10, 12)) << (12 * bits(22, 1));
        effects.push(Set(first, base, if size == 3 { -bytes } else { bytes }));
    } else if is(0xfc00_0000, 0x1400_0000) {
        flow = Flow::Jump(target(0, 26));
    } else if is(0xfc00_0000, 0x9400_0000) || is(0xffff_fc1f, 0xd63f_0000) {
        flow = Flow::Call;
    } else if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) {
        // b.cond, cbz, cbnz
        flow = Flow::Branch(target(5, 19));
    } else if is(0x7e00_0000, 0x3600_0000) {
        // tbz, tbnz
        flow = Flow::Branch(target(5, 14));
    } else if is(0xffff_fc1f, 0xd65f_0000) {
        flow = Flow::Return;
    } else if is(0xffff_fc1f, 0xd61f_0000) {
        flow = Flow::IndirectJump;
    } else if is(0xff00_0000, 0xd400_0000)
        // add, sub of a register and logic with a constant, into the stack pointer
        || first == SP && (is(0xbfe0_0000, 0x8b20_0000) || is(0xbf80_0000, 0x9200_0000))
        // vectors that move the stack pointer
        || base == SP && is(0xbe80_0000, 0x0c80_0000)
    {
        flow = Flow::Stop;
    }
    Some(Instruction {
        length: 4,
        flow,
        effects,
    })
}
