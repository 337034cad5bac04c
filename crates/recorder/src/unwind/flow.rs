//! Works out the rule for x86-64 code that no table describes, by following its instructions.
//!
//! The way from an instruction to its function's `ret` shows where the return address is. So does
//! the way from the function's start, for a function that never returns.

use super::rule::{Cfa, Row, Saved};
use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, OpKind, Register};
use ptally_os::Registers;
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
use std::ops::Range;

const MOST_INSTRUCTIONS: usize = 4096;
const CHUNK_BYTES: u64 = 1024;
const LONGEST_INSTRUCTION: u64 = 15;

/// A function's code.
pub(super) struct Flow<Read> {
    /// Gives up to that many bytes from an address.
    read: Read,
    /// The function's addresses; empty if they are not known.
    extent: Range<u64>,
    chunks: FxHashMap<u64, Vec<u8>>,
}

/// The registers at one point of a way. Places on the stack count from `rsp` at the way's start.
#[derive(Clone, Copy)]
struct State {
    at: u64,
    sp: Option<i64>,
    fp: FramePointer,
    /// Where the original frame pointer was pushed.
    fp_saved_at: Option<i64>,
    /// The return address cannot be lower, since the way pushed something or made a call there.
    floor: i64,
}

#[derive(Clone, Copy, PartialEq)]
enum FramePointer {
    Original,
    PointsAt(i64),
    LoadedFrom(i64),
    Unknown,
}

/// What follows an instruction.
enum Next {
    Instruction,
    /// A call with this return address.
    Call(u64),
    Jump(u64),
    Branch(u64),
    /// A `ret`, or a jump to another module's function.
    Return,
    /// `rsp` is restored from the original frame pointer, which so points at the frame's record.
    Unframe,
    Unknown,
}

impl<Read: Fn(u64, u64) -> Option<Vec<u8>>> Flow<Read> {
    pub fn new(read: Read, extent: Range<u64>) -> Self {
        let chunks = FxHashMap::default();
        Self {
            read,
            extent,
            chunks,
        }
    }

    /// The rule at `pc`, from the way to a return. `in_call` if `pc` is a return address.
    pub fn until_return(&mut self, pc: u64, in_call: bool) -> Option<Row> {
        let mut start = State::new(pc, 0);
        if in_call {
            self.come_back(pc.wrapping_sub(1), &mut start)?;
        }
        self.search(start, |state, next| match (next, state.fp) {
            (Next::Unframe, _) => Some(by_frame_record()),
            (Next::Return, FramePointer::Original) => row(state.return_slot()?, None),
            (Next::Return, FramePointer::LoadedFrom(slot)) => row(state.return_slot()?, Some(slot)),
            _ => None,
        })
    }

    /// The rule at `pc`, from the way there from the function's start.
    pub fn since_start(&mut self, pc: u64, in_call: bool) -> Option<Row> {
        let start = (!self.extent.is_empty()).then(|| State::new(self.extent.start, i64::MIN))?;
        self.search(start, |state, next| match (state.fp, state.fp_saved_at) {
            // Code that has taken its return address off the stack may put it anywhere.
            _ if !state.is_at(pc, in_call, next) || state.floor > 0 => None,
            (FramePointer::PointsAt(-8), Some(-8)) => Some(by_frame_record()),
            (FramePointer::Original, _) => row(-state.sp?, None),
            (_, saved_at) => row(-state.sp?, Some(saved_at? - state.sp?)),
        })
    }

    /// How far above `rsp` the frame pointer points at `pc`. Where only a jump through a table
    /// leads there, the frame is taken to be as at that jump.
    pub fn frame_record(&mut self, pc: u64, in_call: bool) -> Option<u64> {
        let start = (!self.extent.is_empty()).then(|| State::new(self.extent.start, i64::MIN))?;
        let distance = |state: &State| match state.fp {
            FramePointer::PointsAt(place) => u64::try_from(place - state.sp?).ok(),
            _ => None,
        };
        let there = self.search(start, |state, next| {
            state.is_at(pc, in_call, next).then(|| distance(state))
        });
        there.unwrap_or_else(|| {
            self.search(start, |state, next| {
                distance(state).filter(|_| matches!(next, Next::Unknown))
            })
        })
    }

    /// Takes every way from `start`, those with the fewest calls first, until `judge` has a rule.
    /// It is shown the state before each instruction, and what follows that instruction.
    fn search<T>(&mut self, start: State, judge: impl Fn(&State, &Next) -> Option<T>) -> Option<T> {
        let (mut ways, mut seen) = (VecDeque::from([start]), FxHashSet::default());
        while let Some(before) = ways.pop_front().filter(|_| seen.len() < MOST_INSTRUCTIONS) {
            let Some(instruction) = seen
                .insert(before.at)
                .then(|| self.decode(before.at))
                .flatten()
            else {
                continue;
            };
            let mut state = before;
            let next = state.run(&instruction);
            if let Some(row) = judge(&before, &next) {
                return Some(row);
            }
            match next {
                Next::Instruction => ways.push_front(state),
                Next::Call(_) => ways.extend(self.come_back(before.at, &mut state).map(|()| state)),
                Next::Jump(at) => ways.push_front(State { at, ..state }),
                Next::Branch(at) => {
                    ways.push_front(State { at, ..state });
                    ways.push_front(state);
                }
                Next::Return | Next::Unframe | Next::Unknown => {}
            }
        }
        None
    }

    /// Goes on after the call at `address`. That may never return, and another function follow it.
    fn come_back(&self, address: u64, state: &mut State) -> Option<()> {
        if self.extent.contains(&address) {
            return self.extent.contains(&state.at).then_some(());
        }
        // The next function would find its return address on top, where a caller's seldom is.
        if let Some(sp) = state.sp {
            state.floor = state.floor.max(sp + 8);
        }
        Some(())
    }

    fn decode(&mut self, address: u64) -> Option<Instruction> {
        let (start, length) = (
            address - address % CHUNK_BYTES,
            CHUNK_BYTES + LONGEST_INSTRUCTION,
        );
        let chunk = (self.chunks.entry(start))
            .or_insert_with(|| (self.read)(start, length).unwrap_or_default());
        let alone;
        let bytes = match chunk
            .get((address - start) as usize..)
            .filter(|bytes| !bytes.is_empty())
        {
            Some(bytes) => bytes,
            // The segment begins within the chunk.
            None => {
                alone = (self.read)(address, LONGEST_INSTRUCTION)?;
                &alone
            }
        };
        Some(Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode())
    }
}

impl State {
    fn new(at: u64, floor: i64) -> Self {
        Self {
            at,
            sp: Some(0),
            fp: FramePointer::Original,
            fp_saved_at: None,
            floor,
        }
    }

    /// Whether this is the instruction at `pc`, or the call that returns there.
    fn is_at(&self, pc: u64, in_call: bool, next: &Next) -> bool {
        match next {
            Next::Call(return_address) if in_call => *return_address == pc,
            _ => !in_call && self.at == pc,
        }
    }

    fn return_slot(&self) -> Option<i64> {
        self.sp.filter(|&sp| sp >= self.floor)
    }

    fn move_sp(&mut self, bytes: i64) {
        self.sp = self.sp.map(|sp| sp + bytes);
    }

    fn load_fp(&mut self, slot: Option<i64>) {
        self.fp = match slot {
            None => FramePointer::Unknown,
            Some(_) if slot == self.fp_saved_at => FramePointer::Original,
            Some(slot) => FramePointer::LoadedFrom(slot),
        };
    }

    /// Sets `rsp` to `rbp` plus `offset`.
    fn restore_sp(&mut self, offset: i64) -> Next {
        match self.fp {
            FramePointer::Original => return Next::Unframe,
            FramePointer::PointsAt(place) => self.sp = Some(place + offset),
            _ => self.sp = None,
        }
        Next::Instruction
    }

    fn run(&mut self, instruction: &Instruction) -> Next {
        use Mnemonic::*;
        use Register::{BP, BPL, EBP, RBP, RSP};
        self.at = instruction.next_ip();
        let register = |operand| match instruction.op_kind(operand) {
            OpKind::Register => instruction.op_register(operand),
            _ => Register::None,
        };
        let is_plain_memory = instruction.op1_kind() == OpKind::Memory
            && instruction.memory_index() == Register::None;
        let base = is_plain_memory.then(|| instruction.memory_base());
        let offset = i64::from(instruction.memory_displacement32() as i32);
        let constant = || Some(i64::from(instruction.try_immediate(1).ok()? as i32));
        let is_direct = instruction.op0_kind() == OpKind::NearBranch64;
        match (instruction.mnemonic(), register(0)) {
            (Ret, _) => return Next::Return,
            (Call, _) => return Next::Call(self.at),
            (Jmp, _) if is_direct => return Next::Jump(instruction.near_branch64()),
            (Jmp, _) if instruction.is_ip_rel_memory_operand() => return Next::Return,
            (INVALID | Jmp | Hlt | Int3 | Ud1 | Ud2 | Retf | Enter, _) => return Next::Unknown,
            _ if is_direct => return Next::Branch(instruction.near_branch64()),
            (Push | Pushfq, pushed) => {
                self.floor = self.floor.max(self.sp.unwrap_or(i64::MIN));
                self.move_sp(-8);
                if pushed == RBP && self.fp == FramePointer::Original {
                    self.fp_saved_at = self.fp_saved_at.or(self.sp);
                }
            }
            (Pop, RBP) => self.pop_fp(),
            (Pop | Popfq, popped) if popped != RSP => self.move_sp(8),
            (Leave, _) => {
                let next = self.restore_sp(0);
                self.pop_fp();
                return next;
            }
            (Cmp | Test | Bt, _) => {}
            (Add, RSP) => self.sp = self.sp.zip(constant()).map(|(sp, bytes)| sp + bytes),
            (Sub, RSP) => self.sp = self.sp.zip(constant()).map(|(sp, bytes)| sp - bytes),
            (Lea, RSP) if base == Some(RSP) => self.move_sp(offset),
            (Lea, RSP) if base == Some(RBP) => return self.restore_sp(offset),
            (Mov, RSP) if register(1) == RBP => return self.restore_sp(0),
            (_, RSP) => self.sp = None,
            (Mov, RBP) if register(1) == RSP => {
                self.fp = self
                    .sp
                    .map_or(FramePointer::Unknown, FramePointer::PointsAt);
            }
            (Mov, RBP) if base == Some(RSP) => self.load_fp(self.sp.map(|sp| sp + offset)),
            // V8's bytecode handlers leave their frames so, and then jump to the next handler.
            (Mov, RBP) if base == Some(RBP) && offset == 0 => match self.fp {
                FramePointer::Original => return Next::Unframe,
                FramePointer::PointsAt(place) => self.load_fp(Some(place)),
                _ => self.load_fp(None),
            },
            (_, RBP | EBP | BP | BPL) => self.fp = FramePointer::Unknown,
            _ => {}
        }
        Next::Instruction
    }

    fn pop_fp(&mut self) {
        self.load_fp(self.sp);
        self.move_sp(8);
    }
}

/// The rule for a return address, and perhaps a saved frame pointer, at these distances above `rsp`.
fn row(return_slot: i64, fp_slot: Option<i64>) -> Option<Row> {
    let cfa = (return_slot >= 0).then_some(return_slot + 8)?;
    let fp = fp_slot.map(|slot| (Registers::FRAME_POINTER, Saved::AtOffset(slot - cfa)));
    let mut saved = vec![(Registers::RETURN_ADDRESS, Saved::AtOffset(-8))];
    saved.extend(fp);
    Some(Row {
        cfa: Cfa::Register(Registers::STACK_POINTER, cfa),
        saved,
        is_signal_frame: false,
    })
}

fn by_frame_record() -> Row {
    Row {
        cfa: Cfa::Register(Registers::FRAME_POINTER, 16),
        saved: vec![
            (Registers::RETURN_ADDRESS, Saved::AtOffset(-8)),
            (Registers::FRAME_POINTER, Saved::AtOffset(-16)),
        ],
        is_signal_frame: false,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(code: &[u8], extent: Range<u64>) -> Flow<impl Fn(u64, u64) -> Option<Vec<u8>>> {
        Flow::new(|at, _| Some(code.get(at as usize..)?.to_vec()), extent)
    }

    fn frame_bytes(row: Option<Row>) -> Option<i64> {
        match row?.cfa {
            Cfa::Register(Registers::STACK_POINTER, bytes) => Some(bytes),
            _ => None,
        }
    }

    /// `push rbx; sub rsp, 32; call`.
    const START: [u8; 10] = [0x53, 0x48, 0x83, 0xec, 0x20, 0xe8, 0, 1, 0, 0];

    #[test]
    fn both_ways_agree_at_every_instruction() {
        let code = [&START[..], &[0x48, 0x83, 0xc4, 0x20, 0x5b, 0xc3]].concat();
        for (pc, bytes) in [(0, 8), (1, 16), (5, 48), (10, 48), (14, 16), (15, 8)] {
            assert_eq!(
                frame_bytes(flow(&code, 0..0).until_return(pc, pc == 10)),
                Some(bytes)
            );
            assert_eq!(
                frame_bytes(flow(&code, 0..16).since_start(pc, pc == 10)),
                Some(bytes)
            );
        }
    }

    #[test]
    fn the_function_after_a_call_that_never_returns_is_not_taken_for_its_end() {
        let code = [&START[..], &[0x55, 0x5d, 0xc3]].concat();
        for extent in [0..0, 0..10] {
            assert!(flow(&code, extent).until_return(10, true).is_none());
        }
        assert_eq!(
            frame_bytes(flow(&code, 0..10).since_start(10, true)),
            Some(48)
        );
    }

    #[test]
    fn loading_the_frame_pointer_through_itself_shows_a_frame_record() {
        // `mov rbp, [rbp]; add rsp, 64; jmp rcx`.
        let code = [0x48, 0x8b, 0x6d, 0, 0x48, 0x83, 0xc4, 0x40, 0xff, 0xe1];
        let row = flow(&code, 0..0).until_return(0, false).unwrap();
        assert!(matches!(
            row.cfa,
            Cfa::Register(Registers::FRAME_POINTER, 16)
        ));
    }

    #[test]
    fn fuzz_code() {
        ptally_fuzz::run(300, |random| {
            let mut code = [&START[..], &[0x55, 0x48, 0x89, 0xe5, 0x74, 0xf8, 0xc9]]
                .concat()
                .repeat(20);
            random.damage(&mut code);
            let pc = random.below(code.len() as u64);
            flow(&code, 0..300).until_return(pc, true);
            flow(&code, 0..300).since_start(pc, false);
            flow(&code, 0..300).frame_record(pc, true);
        });
    }
}
