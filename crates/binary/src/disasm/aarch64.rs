//! 64-bit Arm: yaxpeax decodes and formats, and this file mends where GNU's spelling differs.

use super::{Instruction, sve};
use std::fmt::Write;
use yaxpeax_arch::{Decoder, U8Reader};
use yaxpeax_arm::armv8::a64::InstDecoder;

const CONDITIONS: [(&str, &str); 16] = [
    ("eq", "none"),
    ("ne", "any"),
    ("cs", "hs, nlast"),
    ("cc", "lo, ul, last"),
    ("mi", "first"),
    ("pl", "nfrst"),
    ("vs", ""),
    ("vc", ""),
    ("hi", "pmore"),
    ("ls", "plast"),
    ("ge", "tcont"),
    ("lt", "tstop"),
    ("gt", ""),
    ("le", ""),
    ("al", ""),
    ("nv", ""),
];

/// Hints with names of their own, by number.
const HINTS: [(u32, &str); 22] = [
    (0x07, "xpaclri"),
    (0x08, "pacia1716"),
    (0x0a, "pacib1716"),
    (0x0c, "autia1716"),
    (0x0e, "autib1716"),
    (0x10, "esb"),
    (0x14, "csdb"),
    (0x18, "paciaz"),
    (0x19, "paciasp"),
    (0x1a, "pacibz"),
    (0x1b, "pacibsp"),
    (0x1c, "autiaz"),
    (0x1d, "autiasp"),
    (0x1e, "autibz"),
    (0x1f, "autibsp"),
    (0x20, "bti"),
    (0x22, "bti\tc"),
    (0x24, "bti\tj"),
    (0x26, "bti\tjc"),
    (0x06, "dgh"),
    (0x11, "psb\tcsync"),
    (0x12, "tsb\tcsync"),
];

/// The system registers and cache operations open to programs, by bits 5 to 20.
const SYSTEM_NAMES: [(u32, &str); 22] = [
    (0xc000, "midr_el1"),
    (0xc005, "mpidr_el1"),
    (0xc020, "id_aa64pfr0_el1"),
    (0xc030, "id_aa64isar0_el1"),
    (0xd801, "ctr_el0"),
    (0xd807, "dczid_el0"),
    (0xda10, "nzcv"),
    (0xda20, "fpcr"),
    (0xda21, "fpsr"),
    (0xde82, "tpidr_el0"),
    (0xde83, "tpidrro_el0"),
    (0xde85, "tpidr2_el0"),
    (0xdf00, "cntfrq_el0"),
    (0xdf02, "cntvct_el0"),
    (0x5ba1, "dc zva"),
    (0x5ba3, "dc gva"),
    (0x5ba4, "dc gzva"),
    (0x5ba9, "ic ivau"),
    (0x5bd1, "dc cvac"),
    (0x5bd9, "dc cvau"),
    (0x5be1, "dc cvap"),
    (0x5bf1, "dc civac"),
];

/// The `count` bits of `word` from bit `low` up.
pub(super) fn bits(word: u32, low: u32, count: u32) -> u32 {
    word >> low & ((1 << count) - 1)
}

/// A general register, of which number 31 is the zero register.
pub(super) fn register(wide: bool, number: u32) -> String {
    let size = if wide { 'x' } else { 'w' };
    if number == 31 {
        format!("{size}zr")
    } else {
        format!("{size}{number}")
    }
}

pub(super) fn decode(word: u32, address: u64, out: &mut Instruction) {
    if let Some(text) = system(word).or_else(|| sve::decode(word)) {
        out.text = text;
        return;
    }
    let Ok(decoded) = InstDecoder::default().decode(&mut U8Reader::new(&word.to_le_bytes())) else {
        out.text = format!(".inst\t{word:#010x} ; undefined");
        return;
    };
    let text = decoded.to_string();
    let (mnemonic, operands) = text.split_once(' ').unwrap_or((&text, ""));
    let mut operands: Vec<String> = operands
        .split(", ")
        .filter(|operand| !operand.is_empty())
        .map(str::to_owned)
        .collect();
    let mnemonic = mend_alias(word, mnemonic, &mut operands);
    mend_extension(word, &mut operands);
    mend_numbers(word, mnemonic, &mut operands, &mut out.comment);

    if mnemonic.starts_with("b.") {
        let (name, aliases) = CONDITIONS[bits(word, 0, 4) as usize];
        out.text.extend(["b.", name]);
        if !aliases.is_empty() {
            out.comment
                .extend(["  // b.", &aliases.replace(", ", ", b.")]);
        }
    } else {
        out.text.push_str(mnemonic);
    }
    if let Some(last) = operands.last_mut() {
        if let Some(distance) = last.strip_prefix('$').and_then(number) {
            let from = if mnemonic == "adrp" {
                address & !0xfff
            } else {
                address
            };
            out.target = Some(from.wrapping_add_signed(distance));
            last.clear();
        }
        let is_condition = |&&(name, aliases): &&(&str, &str)| {
            last == name || aliases.get(..2) == Some(last) && aliases.contains(',')
        };
        if let Some((name, aliases)) = CONDITIONS.iter().find(is_condition) {
            *last = (*name).to_owned();
            if !aliases.is_empty() {
                out.comment.extend(["\t// ", name, " = ", aliases]);
            }
        }
        out.text.extend(["\t", &operands.join(", ")]);
    }
}

fn system(word: u32) -> Option<String> {
    const HINT: u32 = 0xd503_201f;
    let find = |table: &[(u32, &'static str)], key| {
        Some(table.iter().find(|&&(known, _)| known == key)?.1)
    };
    if word & !(0x7f << 5) == HINT {
        return find(&HINTS, bits(word, 5, 7)).map(str::to_owned);
    }
    if bits(word, 22, 10) != HINT >> 22 {
        return None;
    }
    let (name, register) = (
        find(&SYSTEM_NAMES, bits(word, 5, 16))?,
        register(true, bits(word, 0, 5)),
    );
    match (name.split_once(' '), bits(word, 21, 1) == 1) {
        (Some((cache, operation)), false) => Some(format!("{cache}\t{operation}, {register}")),
        (Some(_), true) => None,
        (None, true) => Some(format!("mrs\t{register}, {name}")),
        (None, false) => Some(format!("msr\t{name}, {register}")),
    }
}

fn mend_alias<'a>(word: u32, mnemonic: &'a str, operands: &mut Vec<String>) -> &'a str {
    let to_vector = operands.first().is_some_and(|first| first.starts_with('v'));
    let by_zero = operands.last().is_some_and(|last| last == "#0x0");
    let widening = match mnemonic {
        "mov" if to_vector && word & 0xbfe0_fc00 == 0x0e00_0400 => return "dup",
        "sshll" if by_zero => "sxtl",
        "sshll2" if by_zero => "sxtl2",
        "ushll" if by_zero => "uxtl",
        "ushll2" if by_zero => "uxtl2",
        _ => return mnemonic,
    };
    operands.pop();
    widening
}

/// An addition of an extended register names the extension, unless it involves `sp`.
fn mend_extension(word: u32, operands: &mut Vec<String>) {
    const EXTENSIONS: [&str; 8] = [
        "uxtb", "uxth", "uxtw", "uxtx", "sxtb", "sxth", "sxtw", "sxtx",
    ];
    if word & 0x1fe0_0000 != 0x0b20_0000 {
        return;
    }
    let (extension, shift) = (EXTENSIONS[bits(word, 13, 3) as usize], bits(word, 10, 3));
    let full_width = if bits(word, 31, 1) == 1 {
        "uxtx"
    } else {
        "uxtw"
    };
    let is_shift =
        extension == full_width && operands.iter().any(|operand| operand.ends_with("sp"));
    operands.retain(|operand| !operand.contains("xt") && !operand.starts_with("lsl"));
    match (is_shift, shift) {
        (true, 0) => {}
        (true, _) => operands.push(format!("lsl #{shift}")),
        (false, 0) => operands.push(extension.to_owned()),
        (false, _) => operands.push(format!("{extension} #{shift}")),
    }
}

/// GNU writes offsets, shifts and bit numbers in decimal, and other numbers in hexadecimal.
fn mend_numbers(word: u32, mnemonic: &str, operands: &mut [String], comment: &mut String) {
    const HEXADECIMAL: [&str; 22] = [
        "add", "adds", "sub", "subs", "cmp", "cmn", "and", "ands", "orr", "eor", "tst", "bic",
        "mov", "movk", "movz", "movn", "movi", "mvni", "ccmp", "ccmn", "svc", "brk",
    ];
    let keeps_base = HEXADECIMAL.contains(&mnemonic)
        || matches!(
            mnemonic,
            "fccmp" | "fccmpe" | "hlt" | "hint" | "addg" | "subg"
        );
    for operand in operands {
        // In an address, a shift by zero is written only if the instruction asks for it.
        if bits(word, 12, 1) == 0
            && let Some(extension) = operand.strip_suffix(" #0]")
        {
            *operand = format!("{extension}]");
        }
        let Some(immediate) = operand.strip_prefix('#') else {
            continue;
        };
        let (digits, closing) = immediate.split_at(immediate.find(']').unwrap_or(immediate.len()));
        match (number(digits), digits.parse::<f64>()) {
            (Some(value), _) if mnemonic == "mov" => {
                let signed = if bits(word, 31, 1) == 1 {
                    value
                } else {
                    i64::from(value as i32)
                };
                let _ = write!(comment, "\t// #{signed}");
                *operand = format!("#{digits:<22}");
            }
            (Some(value), _) if !keeps_base => *operand = format!("#{value}{closing}"),
            (None, Ok(value)) if mnemonic == "fmov" => *operand = format!("#{}", scientific(value)),
            _ => {}
        }
    }
}

/// As C's `%.18e`.
fn scientific(value: f64) -> String {
    let text = format!("{value:.18e}");
    let (mantissa, exponent) = text.split_once('e').unwrap_or((&text, ""));
    format!("{mantissa}e{:+03}", exponent.parse().unwrap_or(0))
}

/// Reads a hexadecimal number with or without a sign.
fn number(text: &str) -> Option<i64> {
    let magnitude = u64::from_str_radix(text.trim_start_matches(['+', '-']).strip_prefix("0x")?, 16)
        .ok()? as i64;
    Some(if text.starts_with('-') {
        magnitude.wrapping_neg()
    } else {
        magnitude
    })
}
