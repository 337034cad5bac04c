//! What a few bytes of code tell an unwinder that has no table for them.
//!
//! The agent's unwinder and the recorder's both judge their guesses by these.

const X86_64: bool = cfg!(target_arch = "x86_64");

/// The most bytes that a call instruction takes, less its prefixes.
pub const LONGEST_CALL: usize = 7;
/// How far back [`frame_setup_in`] is worth asking. V8's built-in functions get this long.
pub const LONGEST_FUNCTION: usize = 64 << 10;
/// After this many frame records in a row, each above the last, they are no coincidence.
pub const CONVINCING_CHAIN: usize = 8;

/// `push rbp; mov rbp, rsp`.
const FRAME_SETUP: [u8; 4] = [0x55, 0x48, 0x89, 0xe5];
const ENDBR64: [u8; 4] = [0xf3, 0x0f, 0x1e, 0xfa];

/// A call instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// It calls the code this far from its return address.
    Direct(isize),
    /// It calls through a register or memory.
    Indirect,
}

/// The call that `code` ends with. Every true return address follows one.
pub fn call_ending(code: &[u8]) -> Option<Call> {
    if X86_64 {
        if let [.., 0xe8, a, b, c, d] = *code {
            return Some(Call::Direct(i32::from_le_bytes([a, b, c, d]) as isize));
        }
        // `call r/m64`, whose form tells its length.
        let has_length = |length: usize| match code.get(code.len().wrapping_sub(length)..) {
            Some(&[0xff, form, ref rest @ ..]) if form >> 3 & 7 == 2 => {
                let has_index = form < 0xc0 && form & 7 == 4;
                let base = if has_index {
                    rest.first().unwrap_or(&0)
                } else {
                    &form
                } & 7;
                let displacement = [if base == 5 { 4 } else { 0 }, 1, 4, 0][usize::from(form >> 6)];
                rest.len() == usize::from(has_index) + displacement
            }
            _ => false,
        };
        (2..=LONGEST_CALL).any(has_length).then_some(Call::Indirect)
    } else {
        // `bl`, or `blr` with or without pointer authentication.
        match u32::from_le_bytes(*code.last_chunk()?) {
            word if word >> 26 == 0b10_0101 => {
                Some(Call::Direct(((word << 6) as i32 >> 4) as isize - 4))
            }
            word => (word & 0xfeff_0000 == 0xd63f_0000).then_some(Call::Indirect),
        }
    }
}

/// How far from its start `code` jumps, if that is all that it does.
pub fn only_jump(code: &[u8]) -> Option<isize> {
    if !X86_64 {
        let word = u32::from_le_bytes(*code.first_chunk()?);
        return (word >> 26 == 0b00_0101).then_some(((word << 6) as i32 >> 4) as isize);
    }
    let rest = code.strip_prefix(&ENDBR64).unwrap_or(code);
    let [0xe9, a, b, c, d, ..] = *rest else {
        return None;
    };
    Some((code.len() - rest.len() + 5) as isize + i32::from_le_bytes([a, b, c, d]) as isize)
}

/// Whether `code` begins with a linker's stub, which only jumps to a function elsewhere.
pub fn is_stub(code: &[u8]) -> bool {
    if X86_64 {
        let code = code.strip_prefix(&ENDBR64).unwrap_or(code);
        matches!(code, [0xff, 0x25, ..] | [0xf2, 0xff, 0x25, ..])
    } else {
        const BR_X17: [u8; 4] = 0xd61f_0220_u32.to_le_bytes();
        code.as_chunks()
            .0
            .iter()
            .take(5)
            .any(|word| *word == BR_X17)
    }
}

/// Whether a function that is about to run `code` has nothing on the stack.
pub fn has_no_frame(code: &[u8]) -> bool {
    const RETURN: u8 = 0xc3;
    is_stub(code) || (X86_64 && (code.starts_with(&[RETURN]) || code.starts_with(&FRAME_SETUP)))
}

/// Whether `code` may hold an instruction that makes room for local variables on x86-64.
pub fn may_reserve_stack(code: &[u8]) -> bool {
    // `sub` and `add` on `rsp`.
    (code.windows(3)).any(|bytes| matches!(bytes, [0x48, 0x81 | 0x83, 0xec | 0xc4]))
}

/// Where in `code` the frame pointer was set that is still in force at its end.
///
/// On x86-64 that is the last such setup, unless a compiler's end of a function follows it. V8
/// returns from the middle of its functions, and in another way. Code for aarch64 nearly always
/// keeps a frame pointer.
pub fn frame_setup_in(code: &[u8]) -> Option<usize> {
    if !X86_64 {
        return code.len().checked_sub(1);
    }
    let decides = |bytes: &[u8; 4]| match bytes {
        &FRAME_SETUP => true,
        // `mov rsp, rbp; pop rbp; ret`.
        [0x8b, 0xe5, 0x5d, 0xc3] => false,
        // `pop rbp; ret` and `leave; ret`.
        [_, _, 0x5d | 0xc9, 0xc3] => true,
        _ => false,
    };
    let last = (code.windows(4)).rposition(|bytes| bytes.first_chunk().is_some_and(decides))?;
    code[last..].starts_with(&FRAME_SETUP).then_some(last)
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use super::*;

    #[test]
    fn a_call_must_end_where_the_code_does() {
        assert_eq!(
            call_ending(&[0xe8, 0xfb, 0xff, 0xff, 0xff]),
            Some(Call::Direct(-5))
        );
        for call in [
            &[0xff, 0xd0][..],
            &[0xff, 0x14, 0x24],
            &[0xff, 0x55, 0x08],
            &[0xff, 0x15, 1, 2, 3, 4],
            &[0xff, 0x14, 0xc5, 1, 2, 3, 4],
            &[0xff, 0x94, 0x24, 1, 2, 3, 4],
        ] {
            assert_eq!(call_ending(call), Some(Call::Indirect), "{call:x?}");
            assert_eq!(call_ending(&[call, &[0x90]].concat()), None, "{call:x?}");
        }
    }

    #[test]
    fn an_earlier_functions_frame_does_not_count() {
        let after = |rest: &[u8]| frame_setup_in(&[&[0x90], &FRAME_SETUP[..], rest].concat());
        assert_eq!(after(&[0x48, 0x8b, 0xe5, 0x5d, 0xc3, 0x90]), Some(1));
        assert_eq!(after(&[0xc9, 0xc3, 0x90]), None);
    }
}
