//! Puts the frames that were read with a sample into its native stack.

use super::{Code, Cursor, End, Memory, Unwinder, Walk};
use ptally_os::Registers;
use ptally_runtimes::frames::MachineFrame;
use ptally_runtimes::python::Stack;
use ptally_runtimes::v8::SampledStack;

impl Unwinder {
    /// Walks the stack of an interrupted thread, and keeps its machine frames.
    fn unwind_natives(&mut self, registers: &Registers, memory: &mut impl Memory, code: Code) {
        let leaf = Cursor {
            registers: *registers,
            interrupted: true,
            innermost: true,
            knows_sp: true,
        };
        self.walk.places.clear();
        self.walk.names.clear();
        self.machine_frames.clear();
        self.climb(leaf, memory, code, |unwinder, frame, _| {
            unwinder.machine_frames.push(MachineFrame {
                pc: frame.registers.pc(),
                sp: frame.registers.sp(),
                fp: frame.registers.fp(),
                is_interrupted: frame.interrupted,
                is_generated: code.locate(frame.address()).is_none(),
                ..MachineFrame::default()
            });
            None
        });
        self.machine_frames.truncate(self.walk.places.len());
    }

    /// As [`Self::unwind`] for an interrupted thread.
    pub(crate) fn unwind_v8(
        &mut self,
        registers: &Registers,
        memory: &mut impl Memory,
        code: Code,
        sampled: &SampledStack,
    ) -> &Walk {
        self.unwind_natives(registers, memory, code);
        sampled.insert(&self.machine_frames, &mut self.walk.names);
        &self.walk
    }

    /// As [`Self::unwind`] for an interrupted thread. If `python` was read after the thread had
    /// moved on, the native frames that lie wholly below `changed_below` are left out.
    pub(crate) fn unwind_python(
        &mut self,
        registers: &Registers,
        memory: &mut impl Memory,
        code: Code,
        python: &Stack,
        changed_below: Option<u64>,
    ) -> &Walk {
        self.unwind_natives(registers, memory, code);
        let Walk { places, names, end } = &mut self.walk;
        let callers = self.machine_frames.iter().skip(1);
        let left = callers
            .take_while(|caller| Some(caller.sp) < changed_below)
            .count();
        places.drain(..left);
        let is_truncated = *end != End::Root;
        let is_partial = is_truncated || changed_below.is_some();
        if !python.insert(
            &self.machine_frames[left..],
            is_partial,
            is_truncated,
            names,
        ) {
            *end = End::TooDeep;
        }
        names.sort_by_key(|(index, _)| *index);
        &self.walk
    }
}
