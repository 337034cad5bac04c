//! Instructions as text, spelled as GNU objdump spells them.

mod aarch64;
mod labels;
mod sve;
mod x86;

pub use labels::{Label, Labels};

use crate::Architecture;

/// The two ways of writing x86.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Syntax {
    /// `mov %rsp,%rbp`
    #[default]
    Att,
    /// `mov rbp,rsp`
    Intel,
}

/// An instruction. To print it, write `text`, then `target` with its label, then `comment`.
#[derive(Clone, Debug, Default)]
pub struct Instruction {
    /// Its size in bytes, which is never 0.
    pub size: usize,
    /// The mnemonic and the operands, up to the target.
    pub text: String,
    /// The address that it branches to or computes.
    pub target: Option<u64>,
    /// Often empty.
    pub comment: String,
}

/// Decodes one instruction at a time.
pub struct Disassembler {
    x86: Option<x86::X86>,
    instruction: Instruction,
}

impl Disassembler {
    /// `None` for an architecture that we cannot decode.
    pub fn new(architecture: Architecture, syntax: Syntax) -> Option<Self> {
        let x86 = match architecture {
            Architecture::X86_64 => Some(x86::X86::new(64, syntax)),
            Architecture::I386 => Some(x86::X86::new(32, syntax)),
            Architecture::Aarch64 => None,
            Architecture::Other => return None,
        };
        Some(Self {
            x86,
            instruction: Instruction::default(),
        })
    }

    /// The instruction that starts `code`, which must not be empty. Bytes that are none are shown as data.
    pub fn decode(&mut self, code: &[u8], address: u64) -> &Instruction {
        let out = &mut self.instruction;
        out.text.clear();
        out.comment.clear();
        out.target = None;
        let size = match &mut self.x86 {
            Some(x86) => x86.decode(code, address, out),
            None => code.first_chunk().map(|&word| {
                aarch64::decode(u32::from_le_bytes(word), address, out);
                word.len()
            }),
        };
        if size.is_none() {
            out.text = format!(".byte {:#x}", code.first().unwrap_or(&0));
        }
        out.size = size.unwrap_or(1);
        out
    }
}
