//! The instructions of x86-64.

use super::Effect::{Align, Load, Set, Store};
use super::{Flow, Instruction, Machine};
use iced_x86::{Decoder, DecoderOptions, Mnemonic, OpKind, Register};

pub(in super::super) const RAX: u8 = 0;
pub(in super::super) const RBX: u8 = 3;
pub(in super::super) const R13: u8 = 13;
const FP: u8 = 6;
const SP: u8 = 7;

pub(in super::super) const MACHINE: Machine = Machine {
    decode,
    sp: SP,
    fp: FP,
    link: None,
    bytecode: R13,
    bytecode_slot: 8,
};

fn number(register: Register) -> Option<u8> {
    const BY_ENCODING: [u8; 16] = [0, 2, 1, 3, 7, 6, 4, 5, 8, 9, 10, 11, 12, 13, 14, 15];
    let encoding = (register as usize).checked_sub(Register::RAX as usize)?;
    BY_ENCODING.get(encoding).copied()
}

fn decode(code: &[u8], address: u64) -> Option<Instruction> {
    let it = Decoder::try_with_ip(64, code, address, DecoderOptions::NONE)
        .ok()?
        .decode();
    (!it.is_invalid()).then_some(())?;
    let [to, from] = [it.op0_register(), it.op1_register()].map(number);
    let base = number(it.memory_base()).filter(|_| it.memory_index() == Register::None);
    let (distance, constant) = (it.memory_displacement64() as i64, it.try_immediate(1).ok());
    let target = (it.op0_kind() == OpKind::NearBranch64).then(|| it.near_branch64());
    let (mut flow, mut effects) = (Flow::Next, Vec::new());
    match (it.mnemonic(), to, from, base, constant) {
        (Mnemonic::Ret, ..) => flow = Flow::Return,
        (Mnemonic::Call, ..) => flow = Flow::Call,
        (Mnemonic::Jmp, ..) => flow = target.map_or(Flow::IndirectJump, Flow::Jump),
        (Mnemonic::Hlt | Mnemonic::Int3 | Mnemonic::Ud2, ..) => flow = Flow::Stop,
        (Mnemonic::Push | Mnemonic::Pushfq, ..) => {
            effects.push(Set(SP, SP, -8));
            effects.extend(to.map(|register| Store(register, 0)));
        }
        (Mnemonic::Pop, Some(SP), ..) => effects.push(Load(SP, 0)),
        (Mnemonic::Pop | Mnemonic::Popfq, ..) => {
            effects.extend(to.map(|register| Load(register, 0)));
            effects.push(Set(SP, SP, 8));
        }
        (Mnemonic::Leave, ..) => effects = vec![Set(SP, FP, 8), Load(FP, -8)],
        (Mnemonic::Add, Some(SP), _, _, Some(bytes)) => effects.push(Set(SP, SP, bytes as i64)),
        (Mnemonic::Sub, Some(SP), _, _, Some(bytes)) => {
            effects.push(Set(SP, SP, (bytes as i64).wrapping_neg()));
        }
        (Mnemonic::And, Some(SP), _, _, Some(bits)) => effects.push(Align(bits)),
        (Mnemonic::Mov, Some(to), Some(from), ..) if to == SP || from == SP => {
            effects.push(Set(to, from, 0));
        }
        (Mnemonic::Lea, Some(to), _, Some(base), _) if to == SP || base == SP => {
            effects.push(Set(to, base, distance));
        }
        (Mnemonic::Mov, Some(to), _, Some(SP), _) => effects.push(Load(to, distance)),
        (Mnemonic::Mov, _, Some(from), Some(SP), _) => effects.push(Store(from, distance)),
        (Mnemonic::Cmp | Mnemonic::Test, ..) => {}
        (_, Some(SP), ..) => flow = Flow::Stop,
        _ => flow = target.map_or(Flow::Next, Flow::Branch),
    }
    Some(Instruction {
        length: it.len() as u64,
        flow,
        effects,
    })
}
