//! The part of Arm's scalable vectors that copies and fills memory: counts, predicates,
//! broadcasts, and contiguous loads and stores. yaxpeax decodes none of them.

use super::aarch64::{bits, register};

const ELEMENTS: [char; 4] = ['b', 'h', 's', 'd'];
/// The same sizes as mnemonics spell them.
const UNITS: [char; 4] = ['b', 'h', 'w', 'd'];
const ALL: u32 = 31;

pub(super) fn decode(word: u32) -> Option<String> {
    let size = bits(word, 22, 2) as usize;
    let (element, unit) = (ELEMENTS[size], UNITS[size]);
    let (to, from, second) = (bits(word, 0, 5), bits(word, 5, 5), bits(word, 16, 5));
    let is = |mask: u32, value: u32| word & mask == value;
    Some(if is(0xff30_fc00, 0x0420_e000) {
        format!("cnt{unit}\t{}{}", register(true, to), count(word))
    } else if is(0xff30_f800, 0x0430_e000) {
        let step = ["inc", "dec"][bits(word, 10, 1) as usize];
        format!("{step}{unit}\t{}{}", register(true, to), count(word))
    } else if is(0xffa0_f800, 0x0420_5000) {
        let name = ["addvl", "addpl"][bits(word, 22, 1) as usize];
        format!(
            "{name}\t{}, {}, #{}",
            base(to),
            base(second),
            signed(word, 5, 6)
        )
    } else if is(0xffff_f800, 0x04bf_5000) {
        format!("rdvl\t{}, #{}", register(true, to), signed(word, 5, 6))
    } else if is(0xff3e_fc10, 0x2518_e000) {
        let flags = ["", "s"][bits(word, 16, 1) as usize];
        let pattern = if from == ALL {
            String::new()
        } else {
            format!(", {}", pattern(from))
        };
        format!("ptrue{flags}\tp{to}.{element}{pattern}")
    } else if is(0xffff_fff0, 0x2518_e400) {
        format!("pfalse\tp{to}.b")
    } else if is(0xff20_e000, 0x2520_0000) {
        let test = ["ge", "gt", "lt", "le", "hs", "hi", "lo", "ls"]
            [(bits(word, 10, 2) << 1 | bits(word, 4, 1)) as usize];
        let wide = bits(word, 12, 1) == 1;
        format!(
            "while{test}\tp{}.{element}, {}, {}",
            bits(word, 0, 4),
            register(wide, from),
            register(wide, second)
        )
    } else if is(0xff3f_fc00, 0x0520_3800) {
        let source = if element == 'd' {
            base(from)
        } else {
            base(from).replace('x', "w").replace("sp", "wsp")
        };
        format!("mov\tz{to}.{element}, {source}")
    } else if is(0xff3f_e000, 0x2538_c000) {
        format!("mov\tz{to}.{element}, #{}", signed(word, 5, 8))
    } else {
        return transfer(word);
    })
}

/// `ld1b` and `st1b`, and their kin for wider elements.
fn transfer(word: u32) -> Option<String> {
    let (stored, held) = (bits(word, 23, 2) as usize, bits(word, 21, 2) as usize);
    let (name, zeroing, by_register) = match (word & 0xfe00_e000, bits(word, 20, 1)) {
        (0xa400_a000, 0) => ("ld1", "/z", false),
        (0xa400_4000, _) => ("ld1", "/z", true),
        (0xe400_e000, 0) => ("st1", "", false),
        (0xe400_4000, _) => ("st1", "", true),
        _ => return None,
    };
    let index = bits(word, 16, 5);
    let offset = match (by_register, signed(word, 16, 4)) {
        // The first are the loads that extend a sign.
        _ if held < stored || by_register && index == 31 => return None,
        (true, _) if stored == 0 => format!(", x{index}"),
        (true, _) => format!(", x{index}, lsl #{stored}"),
        (false, 0) => String::new(),
        (false, vectors) => format!(", #{vectors}, mul vl"),
    };
    let (vector, predicate, base) = (bits(word, 0, 5), bits(word, 10, 3), base(bits(word, 5, 5)));
    Some(format!(
        "{name}{}\t{{z{vector}.{}}}, p{predicate}{zeroing}, [{base}{offset}]",
        UNITS[stored], ELEMENTS[held]
    ))
}

fn count(word: u32) -> String {
    match (bits(word, 5, 5), bits(word, 16, 4) + 1) {
        (ALL, 1) => String::new(),
        (code, 1) => format!(", {}", pattern(code)),
        (code, factor) => format!(", {}, mul #{factor}", pattern(code)),
    }
}

fn pattern(code: u32) -> String {
    match code {
        0 => "pow2".into(),
        1..=8 => format!("vl{code}"),
        9..=13 => format!("vl{}", 16 << (code - 9)),
        29 => "mul4".into(),
        30 => "mul3".into(),
        ALL => "all".into(),
        _ => format!("#{code}"),
    }
}

fn base(number: u32) -> String {
    if number == 31 {
        "sp".into()
    } else {
        register(true, number)
    }
}

fn signed(word: u32, low: u32, count: u32) -> i32 {
    (word << (32 - low - count)) as i32 >> (32 - count)
}
