//! Leads a function to a hook by changing one of its first instructions.
//!
//! Only a single instruction is replaced, by a single store, so each thread runs either it or the
//! jump, wherever it was interrupted. The jump goes to a stub, which undoes the instructions before
//! it and enters the hook. The hook calls the *original*: a copy of those instructions and of the
//! replaced one, and a jump to the rest of the function.

#[cfg(any(target_arch = "aarch64", test))]
#[cfg_attr(not(target_arch = "aarch64"), allow(dead_code))]
mod aarch64;
#[cfg(target_arch = "x86_64")]
mod x86_64;

#[cfg(target_arch = "aarch64")]
pub use aarch64::{Detour, REACH};
#[cfg(target_arch = "x86_64")]
pub use x86_64::{Detour, REACH};

use ptally_agent::placed::layout::{Entry, Hook, Patch};
use ptally_os::linux::injection::Injectee;

/// How much code a plan needs before a function's entry, and after it.
pub const AROUND: [u64; 2] = [128, 4096];

/// The code around a function, as it is without patches.
pub struct Code {
    pub start: u64,
    pub bytes: Vec<u8>,
}

impl Code {
    fn from(&self, address: u64) -> &[u8] {
        let offset = address
            .checked_sub(self.start)
            .map(|offset| offset as usize);
        (offset.and_then(|offset| self.bytes.get(offset..))).unwrap_or_default()
    }

    /// The patch that puts `new` at `address`.
    fn patch(&self, address: u64, new: &[u8], is_padding: bool) -> Option<Patch> {
        let mut patch = Patch {
            address,
            length: new.len() as u32,
            is_padding: is_padding.into(),
            ..Patch::default()
        };
        patch.old[..new.len()].copy_from_slice(self.from(address).get(..new.len())?);
        patch.new[..new.len()].copy_from_slice(new);
        Some(patch)
    }

    /// Takes `patch` out of this copy.
    pub fn undo(&mut self, patch: &Patch) {
        for (address, &old) in (patch.address..).zip(&patch.old[..patch.length as usize]) {
            let offset = address.wrapping_sub(self.start) as usize;
            if let Some(byte) = self.bytes.get_mut(offset) {
                *byte = old;
            }
        }
    }
}

/// What an entry is told of its function, besides the original. An address is 0 if there is none.
#[derive(Clone, Copy)]
pub struct Description {
    pub hook: Hook,
    pub twin: u64,
    pub measure: u64,
}

/// Where a stub leads.
#[derive(Clone, Copy)]
pub enum Destination {
    /// To the bootstrap at this address.
    Bootstrap(u64),
    /// To the entry that is at this address.
    Hook(Entry, u64, Description),
}

impl Destination {
    /// What the entry is pointed to.
    fn description(self, original: u64) -> Vec<u8> {
        match self {
            Self::Bootstrap(_) | Self::Hook(Entry::Free, ..) => Vec::new(),
            Self::Hook(
                _,
                _,
                Description {
                    hook,
                    twin,
                    measure,
                },
            ) => {
                let words = [original, twin, measure].map(u64::to_le_bytes);
                [words.as_flattened(), &hook.bytes(), &[0; 3]].concat()
            }
        }
    }
}

/// Where a stub goes. Both are multiples of 8.
#[derive(Clone, Copy)]
pub struct Place {
    pub address: u64,
    /// If that is out of a jump's reach: [`VENEER_BYTES`] within it, for a jump that goes on.
    pub veneer: Option<u64>,
}

impl From<u64> for Place {
    fn from(address: u64) -> Self {
        Self {
            address,
            veneer: None,
        }
    }
}

pub const VENEER_BYTES: usize = 14;

/// A stub, and the patches that lead to it, in the order in which to make them.
pub struct Stub {
    pub place: Place,
    /// By address: the stub, then its veneer.
    pub code: Vec<(u64, Vec<u8>)>,
    pub patches: Vec<Patch>,
}

impl Stub {
    pub fn write(&self, injectee: &Injectee) -> std::io::Result<()> {
        (self.code.iter()).try_for_each(|(address, bytes)| injectee.write(*address, bytes))
    }
}
