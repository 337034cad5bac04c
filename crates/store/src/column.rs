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

/// Gives each of `places` its number, as far as `text` has any, and returns how many it had.
/// `None` if one is cut short, or is not in `wide`.
///
/// Characters of all lengths follow one another at random, so nothing here branches on those.
#[inline]
pub(crate) fn unpack<'a>(
    mut text: &[u8],
    wide: &[u8],
    places: impl IntoIterator<Item = &'a mut i64>,
) -> Option<usize> {
    /// A character's length, by the high four bits of its first byte.
    const LENGTHS: u64 = 0x4322_1111_1111_1111;
    /// The bits of a character that are its code's, by its length.
    const CODE_BITS: [u32; 4] = [0x073f_3f3f, 0x7f, 0x1f3f, 0x000f_3f3f];
    let (places, mut count) = (places.into_iter(), 0);
    if text.is_ascii() {
        for (place, &code) in places.zip(text) {
            (*place, count) = (i64::from(code) - 1, count + 1);
        }
        return Some(count);
    }
    for place in places {
        let word = match text.first_chunk() {
            Some(&word) => word,
            None if text.is_empty() => break,
            None => std::array::from_fn(|at| text.get(at).copied().unwrap_or(0)),
        };
        let length = (LENGTHS >> (text[0] >> 4 << 2)) as usize % 8;
        let bits = (u32::from_be_bytes(word) >> (32 - 8 * length)) & CODE_BITS[length % 4];
        let code = (bits & 0x7f)
            | ((bits >> 2) & 0xfc0)
            | ((bits >> 4) & 0x3_f000)
            | ((bits >> 6) & 0x1c_0000);
        *place = match code {
            ..WIDE => i64::from(code) - 1,
            _ => first_of(wide.get((code - WIDE) as usize..)?)?,
        };
        (text, count) = (text.get(length..)?, count + 1);
    }
    Some(count)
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
            "CASE WHEN {column}='' THEN 0 WHEN wide>x'' AND {code}>{before} \
             THEN CAST(substr(wide,{code}-{before},{WIDEST}) AS INT) ELSE ifnull({code}-1,0) END{rest}"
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
        let mut read = vec![0; numbers.len() + 1];
        let count = unpack(text.as_bytes(), &wide, &mut read).unwrap();
        assert_eq!(read[..count], numbers);
        for number in 0..=i64::from(WIDE) {
            let mut wide = Vec::new();
            let text = pack([number].into_iter(), &mut wide);
            let count = unpack(text.as_bytes(), &wide, &mut read);
            assert_eq!((count, read[0]), (Some(1), number));
        }

        let db = rusqlite::Connection::open_in_memory().unwrap();
        let sql = expand("SELECT {text ?3} FROM (SELECT ?1 AS text, ?2 AS wide)");
        for (index, number) in (0..).zip(numbers.into_iter().chain([0])) {
            let read = db.query_row(&sql, (&text, &wide, index), |row| row.get(0));
            assert_eq!(read, Ok(number));
        }
        assert_eq!(unpack(text.as_bytes(), b"12", &mut read), None);
        assert_eq!(unpack(&"€".as_bytes()[..2], b"", &mut read), None);
    }
}
