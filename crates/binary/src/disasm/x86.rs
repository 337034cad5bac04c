//! x86: iced decodes and formats, and this file mends where GNU's spelling differs from it.

use super::{Instruction, Syntax};
use iced_x86::{
    Code, Decoder, DecoderError, DecoderOptions, FormatMnemonicOptions, Formatter, GasFormatter,
    IntelFormatter, MemorySizeOptions, Mnemonic, OpKind, Register,
};

const MNEMONIC_WIDTH: usize = 6;
const OPERAND_SIZE_PREFIX: u8 = 0x66;

pub(super) struct X86 {
    bits: u32,
    syntax: Syntax,
    formatter: Box<dyn Formatter>,
    operands: String,
}

impl X86 {
    pub fn new(bits: u32, syntax: Syntax) -> Self {
        let mut formatter: Box<dyn Formatter> = match syntax {
            Syntax::Att => Box::new(GasFormatter::new()),
            Syntax::Intel => Box::new(IntelFormatter::new()),
        };
        let options = formatter.options_mut();
        options.set_hex_prefix("0x");
        options.set_hex_suffix("");
        options.set_uppercase_hex(false);
        options.set_small_hex_numbers_in_decimal(false);
        options.set_add_leading_zero_to_hex_numbers(false);
        options.set_rip_relative_addresses(true);
        options.set_show_zero_displacements(true);

        options.set_show_branch_size(false);

        if syntax == Syntax::Intel {
            options.set_memory_size_options(MemorySizeOptions::Always);
            options.set_uppercase_keywords(true);
        }
        Self {
            bits,
            syntax,
            formatter,
            operands: String::new(),
        }
    }

    /// Returns the instruction's size, or `None` if `code` ends within it.
    pub fn decode(&mut self, code: &[u8], address: u64, out: &mut Instruction) -> Option<usize> {
        let options = DecoderOptions::NO_INVALID_CHECK | DecoderOptions::MPX;
        let mut decoder = Decoder::with_ip(self.bits, code, address, options);
        let mut decoded = decoder.decode();
        match decoder.last_error() {
            DecoderError::None => {}
            DecoderError::NoMoreBytes => return None,
            _ => {
                out.text.push_str("(bad)");
                return Some(1);
            }
        }
        if let Some((waiting, size)) = self.with_wait(&decoded, code, address) {
            decoded = waiting;
            decoded.set_len(size);
        }
        let bytes = &code[..decoded.len()];
        self.write_idle_prefixes(&mut decoded, bytes, &mut out.text);
        self.write_mnemonic(&decoded, &mut out.text);

        self.operands.clear();
        let is_branch = matches!(
            decoded.op0_kind(),
            OpKind::NearBranch16 | OpKind::NearBranch32 | OpKind::NearBranch64
        );
        if is_branch {
            out.target = Some(decoded.near_branch_target());
        } else {
            self.write_operands(&decoded, bytes);
        }
        if is_branch || !self.operands.is_empty() {
            let padding = MNEMONIC_WIDTH.saturating_sub(out.text.len()) + 1;
            out.text.extend(std::iter::repeat_n(' ', padding));
            out.text.push_str(&self.operands);
        }
        if decoded.is_ip_rel_memory_operand() {
            out.text.push_str("        # ");
            out.target = Some(decoded.ip_rel_memory_address());
        }
        Some(bytes.len())
    }

    /// `fwait` and a control instruction that does not wait are written as one that does.
    fn with_wait(
        &self,
        first: &iced_x86::Instruction,
        code: &[u8],
        address: u64,
    ) -> Option<(iced_x86::Instruction, usize)> {
        if first.code() != Code::Wait {
            return None;
        }
        let mut next =
            Decoder::with_ip(self.bits, &code[first.len()..], address.wrapping_add(1), 0).decode();
        next.set_code(match next.code() {
            Code::Fnstcw_m2byte => Code::Fstcw_m2byte,
            Code::Fnstsw_m2byte => Code::Fstsw_m2byte,
            Code::Fnstsw_AX => Code::Fstsw_AX,
            Code::Fnstenv_m28byte => Code::Fstenv_m28byte,
            Code::Fnsave_m108byte => Code::Fsave_m108byte,
            Code::Fnclex => Code::Fclex,
            Code::Fninit => Code::Finit,
            _ => return None,
        });
        Some((next, first.len() + next.len()))
    }

    /// Names the prefixes that change nothing, which compilers use as padding.
    fn write_idle_prefixes(
        &self,
        decoded: &mut iced_x86::Instruction,
        bytes: &[u8],
        text: &mut String,
    ) {
        const ADDRESS_SIZE_PREFIX: u8 = 0x67;
        const REX_W: u8 = 0x48;
        let repeats = bytes
            .iter()
            .take_while(|&&byte| byte == OPERAND_SIZE_PREFIX)
            .count();
        let is_call = decoded.is_call_near() || decoded.is_jmp_near();
        let overridden = self.bits == 64
            && bytes.get(repeats).is_some_and(|rex| rex & 0xf8 == REX_W)
            && !uses_vectors(decoded);
        let idle = if overridden {
            repeats
        } else {
            repeats.saturating_sub(1)
        };
        text.extend(std::iter::repeat_n("data16 ", idle));
        if overridden && (is_call || decoded.is_call_near_indirect()) && bytes[repeats] == REX_W {
            text.push_str("rex.W ");
        }
        if is_call && bytes[0] == ADDRESS_SIZE_PREFIX {
            text.push_str("addr32 ");
        }
        let segment = match decoded.segment_prefix() {
            Register::CS if self.bits == 64 => "cs ",
            Register::DS if decoded.is_call_near_indirect() || decoded.is_jmp_near_indirect() => {
                "notrack "
            }
            Register::DS if self.bits == 64 => "ds ",
            Register::ES if self.bits == 64 => "es ",
            Register::SS if self.bits == 64 => "ss ",
            _ => return,
        };
        text.push_str(segment);
        decoded.set_segment_prefix(Register::None);
    }

    fn write_mnemonic(&mut self, decoded: &iced_x86::Instruction, text: &mut String) {
        let compares = matches!(
            decoded.mnemonic(),
            Mnemonic::Cmpsb
                | Mnemonic::Cmpsw
                | Mnemonic::Cmpsd
                | Mnemonic::Cmpsq
                | Mnemonic::Scasb
                | Mnemonic::Scasw
                | Mnemonic::Scasd
                | Mnemonic::Scasq
        );
        let branches = decoded.is_jcc_short_or_near()
            || matches!(
                decoded.mnemonic(),
                Mnemonic::Jmp | Mnemonic::Call | Mnemonic::Ret
            );
        if decoded.has_repne_prefix() {
            text.push_str(if branches { "bnd " } else { "repnz " });
        }
        if decoded.has_rep_prefix() {
            text.push_str(if decoded.is_string_instruction() && !compares {
                "rep "
            } else {
                "repz "
            });
        }
        if decoded.has_lock_prefix() {
            text.push_str("lock ");
        }
        match self.gnu_name(decoded) {
            Some(name) => text.push_str(name),
            None => self.formatter.format_mnemonic_options(
                decoded,
                text,
                FormatMnemonicOptions::NO_PREFIXES,
            ),
        }
    }

    /// The mnemonic, where GNU's is not iced's.
    fn gnu_name(&self, decoded: &iced_x86::Instruction) -> Option<&'static str> {
        let intel = self.syntax == Syntax::Intel;
        Some(match (decoded.code(), decoded.mnemonic()) {
            (Code::Mov_r64_imm64, _) => "movabs",
            (Code::Nopw, _) => "xchg",
            (Code::Wait, _) => "fwait",
            (Code::Call_rm64 | Code::Call_rm32, _) => "call",
            (Code::Jmp_rm64 | Code::Jmp_rm32, _) => "jmp",
            (Code::Push_rm64 | Code::Push_rm32, _) => "push",
            (Code::Pop_rm64 | Code::Pop_rm32, _) => "pop",
            (Code::Pushfq | Code::Pushfd, _) => "pushf",
            (Code::Popfq | Code::Popfd, _) => "popf",
            (
                Code::Mov_AL_moffs8
                | Code::Mov_AX_moffs16
                | Code::Mov_EAX_moffs32
                | Code::Mov_RAX_moffs64
                | Code::Mov_moffs8_AL
                | Code::Mov_moffs16_AX
                | Code::Mov_moffs32_EAX
                | Code::Mov_moffs64_RAX,
                _,
            ) if self.bits == 64 => "movabs",
            (_, Mnemonic::Sal) if intel => "shl",
            (_, Mnemonic::Stosb | Mnemonic::Stosw | Mnemonic::Stosd | Mnemonic::Stosq) => "stos",
            (_, Mnemonic::Lodsb | Mnemonic::Lodsw | Mnemonic::Lodsd | Mnemonic::Lodsq) => "lods",
            (_, Mnemonic::Scasb | Mnemonic::Scasw | Mnemonic::Scasd | Mnemonic::Scasq) => "scas",
            (
                Code::Movsb_m8_m8 | Code::Movsw_m16_m16 | Code::Movsd_m32_m32 | Code::Movsq_m64_m64,
                _,
            ) if intel => "movs",
            (
                Code::Cmpsb_m8_m8 | Code::Cmpsw_m16_m16 | Code::Cmpsd_m32_m32 | Code::Cmpsq_m64_m64,
                _,
            ) if intel => "cmps",
            _ => return None,
        })
    }

    fn write_operands(&mut self, decoded: &iced_x86::Instruction, bytes: &[u8]) {
        if let Some(operands) = self.own_operands(decoded, bytes) {
            self.operands = operands;
            return;
        }
        let intel = self.syntax == Syntax::Intel;
        let options = self.formatter.options_mut();
        options.set_always_show_scale(decoded.memory_index() != Register::None);
        options.set_signed_memory_displacements(!(intel && decoded.is_ip_rel_memory_operand()));
        self.formatter
            .format_all_operands(decoded, &mut self.operands);
        let text = &mut self.operands;

        // iced merges two operands that are the same register.
        if decoded.mnemonic() == Mnemonic::Imul
            && decoded.op_count() == 3
            && decoded.op0_register() == decoded.op1_register()
            && let Some((first, second)) = text.split_once(',')
        {
            *text = format!("{first},{},{second}", if intel { first } else { second });
        }
        if shifts_by_one(decoded, bytes) {
            *text = if intel {
                text.replace(",0x1", ",1")
            } else {
                text.replace("$0x1,", "")
            };
        }
        if !intel || !decoded.op_kinds().any(|kind| kind == OpKind::Memory) {
            return;
        }
        if let Some(alone) = text
            .strip_prefix("st,")
            .or_else(|| text.strip_suffix(",st"))
        {
            *text = alone.to_owned();
        }
        if decoded.memory_base() == Register::None && decoded.memory_index() == Register::None {
            let segment = if decoded.has_segment_prefix() {
                ""
            } else {
                "ds:"
            };
            *text = text.replace('[', segment).replace(']', "");
        }
    }

    /// The operands of string instructions and of x87's register forms, which GNU spells out.
    fn own_operands(&self, decoded: &iced_x86::Instruction, bytes: &[u8]) -> Option<String> {
        let intel = self.syntax == Syntax::Intel;
        let mut operands = match decoded.is_string_instruction() {
            true => (0..decoded.op_count())
                .map(|index| self.string_operand(decoded, index))
                .collect(),
            false => x87_operands(decoded, bytes, if intel { "" } else { "%" })?,
        };
        if !intel {
            operands.reverse();
        }
        Some(operands.join(","))
    }

    fn string_operand(&self, decoded: &iced_x86::Instruction, index: u32) -> String {
        let name = |register: Register| format!("{register:?}").to_lowercase();
        let (segment, pointer) = match decoded.op_kind(index) {
            OpKind::Register => {
                return match (self.syntax, decoded.op_register(index)) {
                    (Syntax::Att, Register::DX) => "(%dx)".into(),
                    (Syntax::Att, register) => format!("%{}", name(register)),
                    (Syntax::Intel, register) => name(register),
                };
            }
            OpKind::MemoryESRDI => (Register::ES, "rdi"),
            OpKind::MemoryESEDI => (Register::ES, "edi"),
            OpKind::MemorySegRSI => (decoded.memory_segment(), "rsi"),
            _ => (decoded.memory_segment(), "esi"),
        };
        let size = match decoded.memory_size().size() {
            1 => "BYTE",
            2 => "WORD",
            4 => "DWORD",
            _ => "QWORD",
        };
        match self.syntax {
            Syntax::Att => format!("%{}:(%{pointer})", name(segment)),
            Syntax::Intel => format!("{size} PTR {}:[{pointer}]", name(segment)),
        }
    }
}

/// Whether an operand-size prefix is part of the opcode, as it is for SSE.
fn uses_vectors(decoded: &iced_x86::Instruction) -> bool {
    let is_vector = |operand| {
        decoded.op_kind(operand) == OpKind::Register && decoded.op_register(operand).is_xmm()
    };
    (0..decoded.op_count()).any(is_vector) || decoded.mnemonic() == Mnemonic::Adcx
}

/// Whether this is the form of a shift or rotation whose count of one is in the opcode.
fn shifts_by_one(decoded: &iced_x86::Instruction, bytes: &[u8]) -> bool {
    let is_prefix =
        |byte: &&u8| matches!(byte, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67);
    decoded.op1_kind() == OpKind::Immediate8
        && matches!(
            bytes.iter().find(|byte| !is_prefix(byte)),
            Some(0xd0 | 0xd1)
        )
}

/// The operands in Intel's order, if all are registers of the x87's stack.
fn x87_operands(decoded: &iced_x86::Instruction, bytes: &[u8], sigil: &str) -> Option<Vec<String>> {
    if decoded.op_count() == 0
        || !(0..decoded.op_count()).all(|index| decoded.op_register(index).is_st())
    {
        return None;
    }
    let &[.., opcode, selector] = bytes else {
        return None;
    };
    let (top, other) = (format!("{sigil}st"), format!("{sigil}st({})", selector & 7));
    let takes_one = matches!(
        decoded.mnemonic(),
        Mnemonic::Fxch | Mnemonic::Fcom | Mnemonic::Fcomp | Mnemonic::Fucom | Mnemonic::Fucomp
    );
    Some(match opcode {
        _ if takes_one || decoded.op_count() == 1 => vec![other],
        0xdc | 0xde => vec![other, top],
        _ => vec![top, other],
    })
}
