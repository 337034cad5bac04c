//! Everything in one module that tells how to unwind, each part read when first needed.

use super::cfi::CallFrames;
use super::go::GoFrames;
use super::rule::{Rule, SIGNAL_RETURN_CODE};
use ptally_binary::Module;
use std::cell::OnceCell;

/// How far the code at an entry point reaches, when no table describes it.
const ENTRY_CODE_BYTES: u64 = 64;
/// How far back a function without a symbol is taken to begin.
const USUAL_FUNCTION_BYTES: u64 = 1024;

#[derive(Default)]
pub(super) struct Tables {
    eh_frame: OnceCell<Option<CallFrames>>,
    go: OnceCell<Option<GoFrames>>,
    debug_frame: OnceCell<Option<CallFrames>>,
}

impl Tables {
    /// The rule for the file's `address`.
    pub fn rule(&self, module: &Module, address: u64) -> Rule {
        // The tables for this code are missing on aarch64 and in musl, and wrong in Go.
        if returns_from_signal(module, address) {
            return Rule::SignalReturn;
        }
        let eh_frame = self.eh_frame.get_or_init(|| CallFrames::eh_frame(module));
        let go = || self.go.get_or_init(|| GoFrames::new(module));
        let debug_frame = || {
            self.debug_frame
                .get_or_init(|| CallFrames::debug_frame(module))
        };
        (eh_frame.as_ref().and_then(|table| table.rule(address)))
            .or_else(|| go().as_ref()?.rule(address))
            .or_else(|| debug_frame().as_ref()?.rule(address))
            .unwrap_or_else(|| undescribed(module, address))
    }
}

fn undescribed(module: &Module, address: u64) -> Rule {
    let at_entry = |start: u64| module.entry() != 0 && start == module.entry();
    match module
        .symbols_at(address)
        .first()
        .map(|named| named.symbol.address)
    {
        Some(start) if at_entry(start) => Rule::Root,
        _ if (address.saturating_sub(ENTRY_CODE_BYTES)..=address).any(at_entry) => Rule::Root,
        Some(start) => Rule::Unknown(start..=start),
        None => Rule::Unknown(address.saturating_sub(USUAL_FUNCTION_BYTES)..=address),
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
