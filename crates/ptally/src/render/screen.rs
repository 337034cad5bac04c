//! Text that must fit a number of lines. What matters least is left out whole, and named.

use std::io::{self, Write};

/// The rank of what is never left out.
pub const ALWAYS: u8 = 0;

struct Section {
    text: Vec<u8>,
    rank: u8,
    name: &'static str,
}

/// Sections in the order in which they are printed.
#[derive(Default)]
pub struct Screen(Vec<Section>);

impl Screen {
    /// Adds what `fill` writes. A lower `rank` gets its room sooner. `name` stands for it if it
    /// gets none, unless that is empty.
    pub fn add(
        &mut self,
        rank: u8,
        name: &'static str,
        fill: impl FnOnce(&mut dyn Write) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        let mut text = Vec::new();
        fill(&mut text)?;
        self.0.push(Section { text, rank, name });
        Ok(())
    }

    /// Writes at most `lines` lines. One of them may say what `hint` shows besides.
    pub fn write(mut self, out: &mut dyn Write, lines: usize, hint: &str) -> io::Result<()> {
        let mut by_rank: Vec<_> = self.0.iter_mut().collect();
        by_rank.sort_by_key(|section| section.rank);
        let (mut room, mut left_out) = (lines - 1, Vec::<(&str, usize)>::new());
        for section in by_rank {
            let height = section.text.iter().filter(|&&byte| byte == b'\n').count();
            if section.rank == ALWAYS || (section.rank < u8::MAX && height <= room) {
                room = room.saturating_sub(height);
                continue;
            }
            section.text.clear();
            match left_out.iter_mut().find(|(name, _)| *name == section.name) {
                Some((_, count)) => *count += 1,
                None if section.name.is_empty() => {}
                None => left_out.push((section.name, 1)),
            }
        }
        (self.0.iter()).try_for_each(|section| out.write_all(&section.text))?;
        let name = |&(name, count): &(&str, usize)| match (name.starts_with("the "), count) {
            (true, _) => name.to_owned(),
            (_, 1) => format!("1 more {name}"),
            _ => format!("{count} more {name}s"),
        };
        match left_out.iter().map(name).collect::<Vec<_>>().join(", ") {
            names if names.is_empty() => Ok(()),
            names => writeln!(out, "Not shown: {names}; {hint} shows everything."),
        }
    }
}
