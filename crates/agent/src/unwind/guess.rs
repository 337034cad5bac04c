//! Judges guesses about a module's code that has no unwind table, such as V8's built-in functions.

use super::dwarf::is_described;
use super::rule::{Base, Landing, Rule};
use crate::elf::Loaded;
use crate::machine_code::{self, Call, LONGEST_CALL, LONGEST_FUNCTION};

/// The table's `rule` for the return address `pc`, with what the code around it adds.
pub fn complete(module: &Loaded, pc: usize, rule: Rule) -> Rule {
    let landing = if rule.base == Base::SignalContext || may_call_undescribed(module, pc) {
        Landing::Proves
    } else {
        Landing::Refutes
    };
    if rule.base == Base::Unknown && keeps_frame_pointer(module, pc) {
        Rule {
            landing,
            ..Rule::GUESS
        }
    } else {
        Rule { landing, ..rule }
    }
}

/// Up to `length` bytes of code that end at `address`.
fn code_before(module: &Loaded, address: usize, length: usize) -> &[u8] {
    let start = address.saturating_sub(length).max(module.code().start);
    let code = module.bytes_from(start).unwrap_or_default();
    code.get(..address.wrapping_sub(start)).unwrap_or_default()
}

/// The call that returns to `pc`.
pub fn call_before(module: &Loaded, pc: usize) -> Option<Call> {
    machine_code::call_ending(code_before(module, pc, LONGEST_CALL))
}

/// If the call was of a function that has a table, the frame record is that function's, and to
/// believe it would leave the function out.
fn may_call_undescribed(module: &Loaded, pc: usize) -> bool {
    match call_before(module, pc) {
        None => false,
        Some(Call::Indirect) => true,
        Some(Call::Direct(distance)) => {
            let target = pc.wrapping_add_signed(distance);
            // V8's collector reaches a function in assembly through one that only jumps there.
            let jump = module.bytes_from(target).and_then(machine_code::only_jump);
            let target = target.wrapping_add_signed(jump.unwrap_or(0));
            module.bytes_from(target).is_none_or(machine_code::is_stub)
                || !is_described(module, target)
        }
    }
}

fn keeps_frame_pointer(module: &Loaded, pc: usize) -> bool {
    let code = code_before(module, pc, LONGEST_FUNCTION);
    !is_described(module, pc - 1)
        && machine_code::frame_setup_in(code)
            .is_some_and(|at| !is_described(module, pc - code.len() + at))
}

/// Whether the function that was interrupted at `pc` has no rule that a walk can use, and no frame.
/// `return_address` gives what its return address is if so.
pub fn is_frameless(module: &Loaded, pc: usize, return_address: impl FnOnce() -> usize) -> bool {
    /// Only so near a function's start is it likely that no other function has begun.
    const SHORT_FUNCTION: usize = 1024;
    if super::dwarf::rule_at(module, pc + 1).base != Base::Unknown {
        return false;
    }
    if module
        .bytes_from(pc)
        .is_some_and(machine_code::has_no_frame)
    {
        return true;
    }
    if cfg!(target_arch = "aarch64") {
        // The table leaves the return address in its register.
        return is_described(module, pc);
    }
    // Among local variables lie the return addresses of calls that are long over.
    let caller = return_address();
    let Some(Call::Direct(distance)) = call_before(module, caller) else {
        return false;
    };
    let run = pc.wrapping_sub(caller.wrapping_add_signed(distance));
    run < SHORT_FUNCTION && !machine_code::may_reserve_stack(code_before(module, pc, run))
}
