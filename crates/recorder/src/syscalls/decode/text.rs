//! C's notation for strings, addresses and lists.

use super::LIST_ITEMS;
use std::fmt::Write;

/// Writes at most `limit` bytes as a C string, followed by `...` if there are more.
pub fn quote(bytes: &[u8], limit: usize) -> String {
    let more = if bytes.len() > limit { "..." } else { "" };
    format!(
        "\"{}\"{more}",
        escape(&bytes[..bytes.len().min(limit)], b"")
    )
}

/// Spells out quotes, the bytes in `also`, and all that is not printable ASCII.
pub fn escape(bytes: &[u8], also: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for (index, &byte) in bytes.iter().enumerate() {
        let digit_follows = bytes.get(index + 1).is_some_and(u8::is_ascii_digit);
        let _ = match byte {
            b'"' | b'\\' => write!(text, "\\{}", char::from(byte)),
            b'\n' => text.write_str("\\n"),
            b'\r' => text.write_str("\\r"),
            b'\t' => text.write_str("\\t"),
            b' '..=b'~' if !also.contains(&byte) => text.write_char(byte.into()),
            _ if digit_follows => write!(text, "\\{byte:03o}"),
            _ => write!(text, "\\{byte:o}"),
        };
    }
    text
}

pub fn pointer(address: u64) -> String {
    match address {
        0 => "NULL".to_owned(),
        _ => format!("{address:#x}"),
    }
}

pub fn octal(mode: u32) -> String {
    format!("0{mode:02o}")
}

/// Writes the first items of a list that has `length` of them.
pub fn list(length: usize, items: impl Iterator<Item = String>) -> String {
    let more = (length > LIST_ITEMS).then(|| "...".to_owned());
    format!(
        "[{}]",
        items
            .take(LIST_ITEMS)
            .chain(more)
            .collect::<Vec<_>>()
            .join(", ")
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn strings_read_back_as_c() {
        assert_eq!(
            quote(b"\x7fELF\x02\x001\"\n", 32),
            r#""\177ELF\2\0001\"\n""#
        );
        assert_eq!(quote(b"\x1b[2Jabc", 4), r#""\33[2J"..."#);
    }
}
