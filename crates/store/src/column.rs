//! A column of numbers as one text, which is short and which plain SQL can read.
//!
//! Each number is one character, whose code point is the number plus one. So UTF-8 makes small
//! numbers short, and `unicode(substr(...))` gets one back. A number that has no such character is
//! written in decimal into the row's `wide` blob, and its character tells where.

use std::io::Write;

/// The character of the number that starts `wide`.
const WIDE: u32 = 0x10_0000;
/// The most that one number takes there, without the space that ends it.
const WIDEST: usize = 20;
/// The most numbers that may share one `wide`.
pub(crate) const MOST_NUMBERS: usize = (char::MAX as usize - WIDE as usize) / (WIDEST + 1);
/// A column may leave these off its end.
pub(crate) const ZERO: char = '\u{1}';

pub(crate) fn pack(numbers: impl Iterator<Item = i64>, wide: &mut Vec<u8>) -> String {
    let character = |number: i64| {
        let code = match u32::try_from(number.wrapping_add(1)) {
            // SQLite reads surrogates, and the last two of the first plane, as U+FFFD.
            Ok(code @ (1..0xd800 | 0x1_0000..WIDE)) => code,
            _ => {
                let code = WIDE + wide.len() as u32;
                let _ = write!(wide, "{number} ");
                code
            }
        };
        char::from_u32(code).expect("a row has at most MOST_NUMBERS")
    };
    numbers.map(character).collect()
}

/// Each number, or `None` for one that `wide` lacks.
#[inline]
pub(crate) fn unpack(text: &str, wide: &[u8]) -> impl Iterator<Item = Option<i64>> {
    text.chars().map(|character| match u32::from(character) {
        code @ ..WIDE => Some(i64::from(code) - 1),
        code => first_of(wide.get((code - WIDE) as usize..)?),
    })
}

#[inline(never)]
fn first_of(wide: &[u8]) -> Option<i64> {
    let end = (wide.iter().take(WIDEST + 1)).position(|&byte| byte == b' ')?;
    str::from_utf8(&wide[..end]).ok()?.parse().ok()
}

/// `sql` with each `{COLUMN INDEX}` replaced by what reads that number.
pub(crate) fn expand(sql: &str) -> String {
    let expand = |part: &str| {
        let (cell, rest) = part.split_once('}')?;
        let (column, index) = cell.split_once(' ')?;
        let code = format!("unicode(substr({column},{index}+1,1))");
        let before = WIDE - 1;
        Some(format!(
            "CASE WHEN {code}>{before} THEN CAST(substr(wide,{code}-{before},{WIDEST}) AS INT) \
             ELSE ifnull({code}-1,0) END{rest}"
        ))
    };
    let parts = sql.split('{');
    parts
        .map(|part| expand(part).unwrap_or_else(|| part.to_owned()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rust_and_sql_read_back_the_numbers_at_every_edge() {
        let edges = [0, 0x80, 0x800, 0xd800, 0xe000, 0x1_0000, 0x10_0000, 1 << 32];
        let near = edges.into_iter().flat_map(|edge| edge - 4..edge + 2);
        let numbers: Vec<i64> = near.chain([i64::MIN, i64::MAX, 7]).collect();
        let mut wide = Vec::new();
        let text = pack(numbers.iter().copied(), &mut wide);
        let read: Option<Vec<_>> = unpack(&text, &wide).collect();
        assert_eq!(read.as_ref(), Some(&numbers));

        let db = rusqlite::Connection::open_in_memory().unwrap();
        let sql = expand("SELECT {text ?3} FROM (SELECT ?1 AS text, ?2 AS wide)");
        for (index, number) in (0..).zip(numbers.into_iter().chain([0])) {
            let read = db.query_row(&sql, (&text, &wide, index), |row| row.get(0));
            assert_eq!(read, Ok(number));
        }
        assert!(unpack(&text, b"12").any(|number| number.is_none()));
    }
}
