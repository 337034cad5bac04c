//! Leaving code that no table describes: JIT code, stubs and some assembly.

use super::{Code, End, Frame, Memory};
use crate::modules::ModuleId;
use ptally_os::Registers;
use std::ops::RangeInclusive;

/// Follows the frame pointer to the saved frame pointer and the return address after it.
pub(super) fn by_frame_pointer(frame: &Frame, memory: &mut impl Memory) -> Result<Frame, End> {
    /// Nothing is mapped this low, so such a word is data.
    const LOWEST_CODE: u64 = 0x1_0000;
    let record = frame.registers.fp();
    if record < frame.registers.sp() || !record.is_multiple_of(8) {
        return Err(End::NoRule);
    }
    let after = record.checked_add(16).ok_or(End::NoRule)?;
    let frame_pointer = memory.word(record).ok_or(End::NoRule)?;
    let return_address = memory.word(record + 8).filter(|&word| word >= LOWEST_CODE);
    let mut caller = frame.caller(return_address.ok_or(End::NoRule)?, after);
    caller
        .registers
        .set(Registers::FRAME_POINTER, frame_pointer);
    caller.knows_sp = cfg!(target_arch = "x86_64");
    Ok(caller)
}

/// Leaves a module's code that has no table entry, such as all of musl. Such code may keep no
/// frame pointer, so a return address is believed only if it follows a call instruction.
///
/// `function` holds the file addresses at which the frame's function may begin.
pub(super) fn without_table(
    frame: &Frame,
    function: &RangeInclusive<u64>,
    memory: &mut impl Memory,
    code: Code,
) -> Result<Frame, End> {
    let follows_call = |caller: &Frame| call_before(caller, code).is_some();
    let framed = by_frame_pointer(frame, memory).ok().filter(follows_call);
    let frameless = frame
        .innermost
        .then(|| as_if_just_called(frame, memory))
        .flatten();
    // The link register still holds the return address after the frame is built.
    let differs = |caller: &Frame| framed.is_none_or(|framed| framed.address() != caller.address());
    if let Some(caller) = frameless.filter(follows_call).filter(differs) {
        return Ok(caller);
    }
    let here = code.locate(frame.address()).map(|(module, _)| module);
    let calls_here = |call: Call| {
        Some(call.module) == here && call.target.is_some_and(|target| function.contains(&target))
    };
    // The frame pointer may be an outer function's, so a caller found below its record wins.
    let limit = framed.map_or(u64::MAX, |_| frame.registers.fp());
    (search(frame, limit, memory, code, calls_here).or(framed))
        .or_else(|| search(frame, limit, memory, code, |call| Some(call.module) != here))
        .ok_or(End::NoRule)
}

/// Looks up the stack, as far as `limit`, for the return address of a call that passes `test`.
fn search(
    frame: &Frame,
    limit: u64,
    memory: &mut impl Memory,
    code: Code,
    test: impl Fn(Call) -> bool,
) -> Option<Frame> {
    /// On aarch64 a return address's place says nothing about the caller's stack pointer.
    const WORDS_SEARCHED: usize = if cfg!(target_arch = "x86_64") { 256 } else { 0 };
    let slots = (frame.registers.sp()..limit)
        .step_by(8)
        .take(WORDS_SEARCHED);
    (slots.map_while(|slot| Some(frame.caller(memory.word(slot)?, slot.checked_add(8)?))))
        .find(|caller| call_before(caller, code).is_some_and(&test))
}

/// A call instruction.
struct Call {
    module: ModuleId,
    /// The file address that it calls, if it names one.
    target: Option<u64>,
}

fn call_before(caller: &Frame, code: Code) -> Option<Call> {
    let (module, address) = code.locate(caller.address())?;
    let Some(object) = code.module(module) else {
        // The system's libraries on macOS are in no file.
        return Some(Call {
            module,
            target: None,
        });
    };
    let end = address.checked_add(1)?;
    let bytes = object
        .file()
        .bytes_at(end.checked_sub(LONGEST_CALL)?, LONGEST_CALL)?;
    let target = match bytes[..] {
        [.., 0xe8, a, b, c, d] => {
            Some(end.wrapping_add_signed(i32::from_le_bytes([a, b, c, d]).into()))
        }
        _ => None,
    };
    ends_in_call(&bytes).then_some(Call { module, target })
}

/// The caller of a function that has not touched the stack, as with stubs and system calls.
fn as_if_just_called(frame: &Frame, memory: &mut impl Memory) -> Option<Frame> {
    let sp = frame.registers.sp();
    if cfg!(target_arch = "x86_64") {
        Some(frame.caller(memory.word(sp)?, sp.checked_add(8)?))
    } else {
        Some(frame.caller(frame.registers.get(Registers::RETURN_ADDRESS)?, sp))
    }
}

const LONGEST_CALL: u64 = 7;

fn ends_in_call(code: &[u8]) -> bool {
    if cfg!(target_arch = "x86_64") {
        // `call rel32`, or `call r/m64` in any of its lengths.
        let from_end = |length: usize| code.get(code.len().wrapping_sub(length)..);
        let indirect =
            |length| matches!(from_end(length), Some([0xff, form, ..]) if form >> 3 & 7 == 2);
        matches!(from_end(5), Some([0xe8, ..])) || [2, 3, 4, 6, 7].into_iter().any(indirect)
    } else {
        // `bl`, or `blr` with or without pointer authentication.
        let instruction = code.last_chunk().copied().map_or(0, u32::from_le_bytes);
        instruction >> 26 == 0b10_0101 || instruction & 0xfeff_0000 == 0xd63f_0000
    }
}
