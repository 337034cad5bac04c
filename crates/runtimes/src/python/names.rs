//! The names of classes and slots, unless the program computed them: those may hold its input.
//!
//! The compiler interns each name in the code. A module's code is freed once it has run, so that
//! mark is often all that is left of it.

use super::classes::{BUFFER_METHODS, MADE_AT_RUN_TIME};
use super::objects::{INTERNED, LENGTH, TEXT_STATE};
use super::types::{LONGEST_NAME, TYPE_FLAGS, TYPE_NAME, TYPE_OF_OBJECT};
use ptally_process::{Address, Process};

const COMPUTED_CLASS: &str = "(class named at run time)";
const COMPUTED_SLOT: &str = "(slot named at run time)";
/// From the buffer methods of a class that was made at run time, to its `__name__`.
const NAME_OBJECT: u64 = 16;
/// Where the characters of an ASCII string start: from 3.12, and before.
const ASCII_HEADERS: [u64; 2] = [40, 48];
const IS_TEXT: u64 = 1 << 28;

pub(super) fn of_type(process: &Process, own: Address, flags: u64) -> Option<String> {
    let characters = process.pointer(own + TYPE_NAME)?;
    let name = process.c_string(characters, LONGEST_NAME)?;
    let string = || match name.is_ascii() {
        true => string_around(process, characters, &name),
        false => process.pointer(
            process
                .pointer(own + BUFFER_METHODS)?
                .checked_add(NAME_OBJECT)?,
        ),
    };
    let is_computed =
        flags & MADE_AT_RUN_TIME != 0 && string().is_some_and(|its| !is_interned(process, its));
    Some(match is_computed {
        true => COMPUTED_CLASS.to_owned(),
        false => name,
    })
}

pub(super) fn of_member(process: &Process, characters: Address) -> Option<String> {
    let name = process.c_string(characters, LONGEST_NAME)?;
    // Other characters lie apart from their string, which cannot be found from them.
    let is_computed = !name.is_ascii()
        || string_around(process, characters, &name).is_some_and(|its| !is_interned(process, its));
    Some(match is_computed {
        true => COMPUTED_SLOT.to_owned(),
        false => name,
    })
}

/// The `str` that has these `characters`. A name from C code has none.
fn string_around(process: &Process, characters: Address, name: &str) -> Option<Address> {
    ASCII_HEADERS.into_iter().find_map(|header| {
        let object = characters.checked_sub(header)?;
        let length = process.u64(object + LENGTH)?;
        (length.min(LONGEST_NAME) == name.len() as u64).then_some(())?;
        let class = process.pointer(object + TYPE_OF_OBJECT)?;
        (process.u64(class.checked_add(TYPE_FLAGS)?)? & IS_TEXT != 0).then_some(object)
    })
}

fn is_interned(process: &Process, string: Address) -> bool {
    let state = string
        .checked_add(TEXT_STATE)
        .and_then(|at| process.u32(at));
    state.is_some_and(|state| state & INTERNED != 0)
}
