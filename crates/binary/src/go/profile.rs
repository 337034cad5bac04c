//! What a Go program's file tells about the heap profile that its runtime keeps.

use crate::disasm::{Disassembler, Syntax};
use crate::{Architecture, Module, SourceFrame};

/// Where the runtime keeps its heap profile, as the file's own addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GoProfileVariables {
    /// `runtime.mbuckets`, the head of the list of records.
    pub buckets: u64,
    /// `runtime.MemProfileRate`.
    pub rate: u64,
}

impl Module {
    /// Stripping removes the variables' names, so they are found in code that is known to read them.
    pub fn go_profile_variables(&self) -> Option<GoProfileVariables> {
        Some(GoProfileVariables {
            buckets: self.first_variable_of("runtime.mProf_FlushLocked", "runtime.mProf_Flush")?,
            rate: self.first_variable_of("runtime.nextSample", "runtime.profilealloc")?,
        })
    }

    /// The first variable that `function` uses. It may exist only as inlined into `caller`.
    fn first_variable_of(&self, function: &str, caller: &str) -> Option<u64> {
        const LONGEST: u64 = 16 << 10;
        let (table, file) = (self.go_table()?, self.file());
        let code = (table.record_named(function))
            .or_else(|| table.record_named(caller))?
            .code;
        let bytes = file.bytes_at(code.start, code.end.checked_sub(code.start)?.min(LONGEST))?;
        let mut decoder = Disassembler::new(file.architecture, Syntax::default())?;
        let is_data = |&at: &u64| (file.sections.iter()).any(|part| !part.code && part.holds(at));
        let mut offset = 0;
        while let Some(rest) = bytes.get(offset..).filter(|rest| !rest.is_empty()) {
            let address = code.start + offset as u64;
            let instruction = decoder.decode(rest, address);
            let target = match file.architecture {
                Architecture::Aarch64 => (instruction.target.zip(offset_in_page(rest)))
                    .map(|(page, offset)| page.wrapping_add(offset)),
                _ => instruction.target,
            };
            if let Some(variable) = target.filter(is_data)
                && (self.go_frames(address)?.iter()).any(|frame| name_of(frame) == function)
            {
                return Some(variable);
            }
            offset += instruction.size;
        }
        None
    }

    /// The calls of a stack of the heap profile, leaf first, from its return addresses.
    ///
    /// The runtime lists an inlined call once more for each function around it, where we keep one
    /// address for them all. Its own functions at the leaf end are left out, as `pprof` does.
    pub fn go_profile_stack(&self, return_addresses: &[u64]) -> Vec<u64> {
        let calls = return_addresses.iter().map(|pc| pc.wrapping_sub(1));
        let is_runtime = |&call: &u64| {
            let frames = self.go_frames(call).unwrap_or_default();
            let name = frames.first().map_or("", name_of);
            name.starts_with("runtime.") || name.starts_with("internal/runtime/")
        };
        let first = calls.clone().position(|call| !is_runtime(&call));
        let (mut stack, mut around) = (Vec::new(), Vec::new());
        for call in calls.skip(first.unwrap_or(0)) {
            match around.iter().position(|&outer| outer == call) {
                Some(index) => drop(around.drain(..=index)),
                None => {
                    let table = self.go_table();
                    around = table.map_or_else(Vec::new, |go| go.calls_around(self.file(), call));
                    stack.push(call);
                }
            }
        }
        stack
    }
}

fn name_of(frame: &SourceFrame) -> &str {
    (frame.function.as_ref())
        .and_then(|function| function.name.as_deref())
        .unwrap_or_default()
}

/// If `code` starts with an `adrp`: what the `add` or the `ldr` after it adds to that page.
fn offset_in_page(code: &[u8]) -> Option<u64> {
    let [first, second, ..] = *code.as_chunks().0 else {
        return None;
    };
    let (first, second) = (u32::from_le_bytes(first), u32::from_le_bytes(second));
    let immediate = u64::from(second >> 10 & 0xfff);
    match second >> 22 {
        _ if first & 0x9f00_0000 != 0x9000_0000 => None,
        0x244 => Some(immediate),
        0x3e5 => Some(immediate * 8),
        _ => None,
    }
}
