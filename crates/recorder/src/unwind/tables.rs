//! Everything in one module that tells how to unwind, each part read when first needed.

use super::cfi::CallFrames;
use super::go;
use super::guess::{self, Landing};
use super::rule::{Rule, SIGNAL_RETURN_CODE};
use ptally_agent::machine_code::{self, Call, LONGEST_FUNCTION};
use ptally_binary::Module;
use std::cell::OnceCell;

/// How far the code at an entry point reaches, when no table describes it.
const ENTRY_CODE_BYTES: u64 = 64;
/// How far from its function's end the code that ends a signal handler may be.
const LAST_CODE_BYTES: u64 = 32;
/// How far a function without a symbol is taken to reach, either way.
const USUAL_FUNCTION_BYTES: u64 = 1024;

#[derive(Default)]
pub(super) struct Tables {
    eh_frame: OnceCell<Option<CallFrames>>,
    debug_frame: OnceCell<Option<CallFrames>>,
}

impl Tables {
    /// The rule for the file's `address`. That is the last byte of the frame's instruction if it
    /// `is_over`, and otherwise the first.
    pub fn rule(&self, module: &Module, address: u64, is_over: bool) -> Rule {
        (self.described(module, address))
            .unwrap_or_else(|| self.undescribed(module, address, is_over))
    }

    /// How far above the stack pointer the frame pointer points, if the [`Self::rule`] needs it.
    #[cfg(target_arch = "x86_64")]
    pub fn frame_record(
        &self,
        module: &Module,
        address: u64,
        is_over: bool,
        in_call: bool,
    ) -> Option<u64> {
        use super::rule::Cfa;
        let (Rule::Row(row) | Rule::Inferred(row)) = self.rule(module, address, is_over) else {
            return None;
        };
        matches!(
            row.cfa,
            Cfa::Register(ptally_os::Registers::FRAME_POINTER, 16)
        )
        .then_some(())?;
        let named = || {
            let symbols = module.symbols_at(address);
            let symbol = &symbols.first()?.symbol;
            Some(symbol.address..symbol.address.saturating_add(symbol.size))
        };
        let described = self
            .eh_frame
            .get()
            .and_then(|table| table.as_ref()?.function(module, address));
        let read = |at, length| module.file().bytes_at(at, length);
        let mut flow = super::flow::Flow::new(read, described.or_else(named)?);
        flow.frame_record(address.wrapping_add(is_over.into()), in_call)
    }

    /// Its tables go by the stack pointer nearly everywhere.
    #[cfg(not(target_arch = "x86_64"))]
    pub fn frame_record(&self, _: &Module, _: u64, _: bool, _: bool) -> Option<u64> {
        None
    }

    /// What comes before `return_address`.
    pub fn landing(&self, module: &Module, return_address: u64) -> Landing {
        match guess::call_before(module, return_address) {
            _ if returns_from_signal(module, return_address) => Landing::Call,
            None => Landing::Nothing,
            Some(Call::Indirect) => Landing::Call,
            Some(Call::Direct(distance)) => {
                let target = return_address.wrapping_add_signed(distance as i64);
                match self.described(module, target) {
                    Some(Rule::Row(_)) if !guess::is_stub(module, target) => Landing::DescribedCall,
                    _ => Landing::Call,
                }
            }
        }
    }

    fn described(&self, module: &Module, address: u64) -> Option<Rule> {
        let eh_frame = self.eh_frame.get_or_init(|| CallFrames::eh_frame(module));
        let found = (eh_frame.as_ref()).and_then(|table| table.rule(module, address));
        // The tables for this code are missing on aarch64 and in musl, and wrong in Go. Since it
        // never returns, it is not in the midst of a function.
        let is_within = |&(_, end): &(Rule, u64)| end.saturating_sub(address) > LAST_CODE_BYTES;
        if !found.as_ref().is_some_and(is_within) && returns_from_signal(module, address) {
            return Some(Rule::SignalReturn);
        }
        let debug_frame = || {
            self.debug_frame
                .get_or_init(|| CallFrames::debug_frame(module))
        };
        (found.map(|(rule, _)| rule))
            .or_else(|| go::rule(module, address))
            .or_else(|| Some(debug_frame().as_ref()?.rule(module, address)?.0))
    }

    fn undescribed(&self, module: &Module, address: u64, is_over: bool) -> Rule {
        let at_entry = |start: u64| module.entry() != 0 && start == module.entry();
        let symbols = module.symbols_at(address);
        let extent = symbols.first().map(|named| {
            let start = named.symbol.address;
            start..start.saturating_add(named.symbol.size)
        });
        let is_first_code = match &extent {
            Some(extent) if !extent.is_empty() => at_entry(extent.start),
            _ => (address.saturating_sub(ENTRY_CODE_BYTES)..=address).any(at_entry),
        };
        if is_first_code || extent.as_ref().is_some_and(|extent| at_entry(extent.start)) {
            return Rule::Root;
        }
        let extent = extent.filter(|extent| extent.contains(&address));
        #[cfg(target_arch = "x86_64")]
        {
            let read = |at, length| module.file().bytes_at(at, length);
            let mut flow = super::flow::Flow::new(read, extent.clone().unwrap_or_default());
            let pc = address.wrapping_add(is_over.into());
            let in_call = is_over && guess::call_before(module, pc).is_some();
            // The seldom run part of a function is entered with the function's frame in place.
            let is_whole = !symbols.iter().any(|named| named.name.contains(".cold"));
            let row = (flow.until_return(pc, in_call))
                .or_else(|| is_whole.then(|| flow.since_start(pc, in_call))?);
            if let Some(row) = row {
                return Rule::Inferred(row);
            }
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = is_over;
        let around = address.saturating_sub(USUAL_FUNCTION_BYTES)
            ..address.saturating_add(USUAL_FUNCTION_BYTES);
        match self.frame_setup_before(module, address) {
            Some(setup) if self.described(module, setup).is_none() => {
                Rule::Guess(extent.unwrap_or(around))
            }
            _ => Rule::Unknown,
        }
    }

    fn frame_setup_before(&self, module: &Module, address: u64) -> Option<u64> {
        let segments = module.segments().iter().map(|segment| segment.address);
        let segment = segments.filter(|&start| start <= address).max()?;
        let start = address.saturating_sub(LONGEST_FUNCTION as u64).max(segment);
        let code = module.file().bytes_at(start, address - start + 1)?;
        Some(start + machine_code::frame_setup_in(&code)? as u64)
    }
}

/// Whether `address` is in the code that ends a signal handler, or just before it, where the
/// handler's return address leads.
fn returns_from_signal(module: &Module, address: u64) -> bool {
    let length = SIGNAL_RETURN_CODE.len();
    let around = module
        .file()
        .bytes_at(address.saturating_sub(length as u64 - 1), 2 * length as u64);
    around.is_some_and(|code| {
        code.windows(length)
            .any(|window| window == SIGNAL_RETURN_CODE)
    })
}
