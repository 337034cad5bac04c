//! Finds the frame pointer of a blocked thread, whose registers the kernel does not tell.
//!
//! Most walks pass a function that saved it before any needs it. Otherwise, the way from a
//! function's start to where it stands shows how far the stack pointer has moved since the frame
//! pointer was set. Where that is not a constant, as after `alloca`, the stack is cut.

use super::guess::Landing;
use super::{Code, Cursor, Memory, Unwinder};
use ptally_os::Registers;

impl Unwinder {
    /// Sets the frame pointer of `frame`, if that is unknown and needed, and can be proved.
    pub(super) fn recover_frame_pointer(
        &mut self,
        frame: &mut Cursor,
        memory: &mut impl Memory,
        code: Code,
    ) -> Option<()> {
        (frame.registers.fp() == 0).then_some(())?;
        let (id, address) = code.locate(frame.address())?;
        let above_sp = *self.frame_records.entry((id, address)).or_insert_with(|| {
            let (tables, module) = (self.tables.entry(id).or_default(), code.module(id)?);
            tables.frame_record(module, address, !frame.interrupted, !frame.innermost)
        });
        let record = frame.registers.sp().checked_add(above_sp?)?;
        let caller = frame.caller(memory.word(record.checked_add(8)?)?, record);
        // Generated code may be the caller, and its runtime judges that.
        (self.landing(&caller, code) != Some(Landing::Nothing)).then_some(())?;
        frame.registers.set(Registers::FRAME_POINTER, record);
        Some(())
    }
}
