//! The text of Linux's `/proc/PID/smaps` and `/proc/PID/maps`, a line at a time.

use crate::{Address, Protection, Region, Share};

/// Collects regions from lines, so that a large map is never held as text.
#[derive(Default)]
pub struct Parser {
    regions: Vec<Region>,
}

impl Parser {
    /// Takes one line, without its line ending. A line that means nothing here is skipped.
    #[inline]
    pub fn line(&mut self, line: &[u8]) {
        if line.first().is_some_and(u8::is_ascii_uppercase) {
            if let Some(region) = self.regions.last_mut() {
                add_field(region, line);
            }
        } else if let Some(region) = header(line) {
            // The kernel lets go of the map between reads, so a row may come again, grown.
            while self
                .regions
                .pop_if(|last| last.end > region.start)
                .is_some()
            {}
            self.regions.push(region);
        }
    }

    /// Takes the whole lines that `text` starts with, and returns the rest.
    pub fn lines<'t>(&mut self, mut text: &'t [u8]) -> &'t [u8] {
        /// The length of `Rss:                   4 kB`. No two lines together are as short.
        const USUAL: usize = 27;
        loop {
            let end = match text.get(USUAL - 3..=USUAL) {
                Some(b" kB\n") => Some(USUAL),
                _ => text.iter().position(|&byte| byte == b'\n'),
            };
            let Some(end) = end else { return text };
            self.line(&text[..end]);
            text = &text[end + 1..];
        }
    }

    /// The regions, ascending and disjoint.
    pub fn finish(self) -> Vec<Region> {
        self.regions
    }
}

/// Reads a row such as `7f00-7f80 r-xp 00001000 fe:01 4242   /usr/lib/libc.so.6`.
pub fn header(line: &[u8]) -> Option<Region> {
    let line = String::from_utf8_lossy(line);
    let mut rest = &*line;
    let mut word = || {
        let text = rest.trim_ascii_start();
        let word;
        (word, rest) = text.split_once(' ').unwrap_or((text, ""));
        word
    };
    let hex = |digits: &str| u64::from_str_radix(digits, 16).ok();
    let (start, end) = word().split_once('-')?;
    let letters = word();
    let offset = hex(word())?;
    let (major, minor) = word().split_once(':')?;
    let region = Region {
        start: Address(hex(start)?),
        end: Address(hex(end)?),
        protection: Protection::from_letters(letters),
        share: if letters.ends_with('s') {
            Share::Shared
        } else {
            Share::Private
        },
        offset,
        device: hex(major)? << 32 | hex(minor)?,
        inode: word().parse().ok()?,
        name: rest.trim_ascii_start().to_owned(),
        ..Region::default()
    };
    (region.start < region.end).then_some(region)
}

fn add_field(region: &mut Region, line: &[u8]) {
    // Most fields are zero, and this is the cheapest way to know.
    if line.ends_with(b" 0 kB") && !line.starts_with(b"Private_D") {
        return;
    }
    let Some(colon) = line.iter().position(|&byte| byte == b':') else {
        return;
    };
    let (key, value) = (&line[..colon], &line[colon + 1..]);
    let field = match key {
        b"Rss" => &mut region.resident,
        b"Pss" => &mut region.proportional,
        b"Private_Clean" => region.private.get_or_insert(0),
        b"Shared_Dirty" | b"Private_Dirty" => &mut region.dirty,
        b"Anonymous" => &mut region.anonymous,
        b"Swap" => &mut region.swapped,
        b"AnonHugePages" | b"ShmemPmdMapped" | b"FilePmdMapped" => &mut region.huge,
        b"Shared_Hugetlb" | b"Private_Hugetlb" => &mut region.hugetlb,
        b"LazyFree" => &mut region.lazy_free,
        b"VmFlags" => {
            let has = |flag: &[u8]| value.split(|&byte| byte == b' ').any(|word| word == flag);
            let most = Protection {
                read: has(b"mr"),
                write: has(b"mw"),
                execute: has(b"me"),
            };
            region.max_protection = Some(most);
            return;
        }
        _ => return,
    };
    let digits = value
        .trim_ascii_start()
        .iter()
        .take_while(|byte| byte.is_ascii_digit());
    let kib = digits.fold(0_u64, |n, digit| {
        n.saturating_mul(10).saturating_add((digit - b'0').into())
    });
    *field = field.saturating_add(kib.saturating_mul(1024));
    if key == b"Private_Dirty" {
        let clean = region.private.unwrap_or(0);
        region.private = Some(clean.saturating_add(kib.saturating_mul(1024)));
    }
}
