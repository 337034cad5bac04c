//! What a core's notes say of the process, its threads and its files.

use super::elf::number;
use crate::{Address, AddressRange, Pid, Snapshot, Thread, Tid};
use std::ops::Range;

const NT_PRSTATUS: u64 = 1;
const NT_PRFPREG: u64 = 2;
const NT_PRPSINFO: u64 = 3;
const NT_AUXV: u64 = 6;
const NT_FILE: u64 = 0x4649_4c45;
const NT_GNU_BUILD_ID: u64 = 3;
const AT_PAGESZ: u64 = 6;
/// The random bytes lie on the initial stack.
const AT_RANDOM: u64 = 25;
const AT_SYSINFO_EHDR: u64 = 33;
const PAGE_SIZES: [u64; 3] = [4 << 10, 16 << 10, 64 << 10];
/// Offsets in `elf_prstatus` and in `elf_prpsinfo`.
const THREAD_ID: usize = 32;
const REGISTERS: usize = 112;
const PROCESS_ID: usize = 24;
const NAME: Range<usize> = 40..56;
const COMMAND_LINE: Range<usize> = 56..136;
/// The kernel keeps this much of a process's name.
const LONGEST_NAME: usize = 15;
/// How many registers there are, and which is the stack pointer.
const COUNT_AND_STACK: [usize; 2] = if cfg!(target_arch = "x86_64") {
    [27, 19]
} else {
    [34, 31]
};
/// On x86-64: the register with the number of the system call, or -1, and where `xmm0` to `xmm15`
/// are in the floating-point state.
const CALL: usize = 15;
const VECTORS: Range<usize> = 160..416;
/// A core has no thread's name but the first's.
const OTHER_THREADS: &str = "(other threads)";

pub(super) struct MappedFile {
    pub range: Range<Address>,
    pub offset: u64,
    pub path: String,
}

#[derive(Default)]
pub(super) struct Notes {
    pid: Pid,
    name: String,
    /// The start of the command line, if a debugger took `name` from it.
    command_line: Option<String>,
    page_size: Option<u64>,
    threads: Vec<Thread>,
    pub files: Vec<MappedFile>,
    /// Addresses in the regions that the kernel has names for.
    pub landmarks: Vec<(Address, &'static str)>,
}

/// Each note's owner, type and contents, up to the first that does not fit.
fn each(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], u64, &[u8])> {
    std::iter::from_fn(move || {
        let [name_size, size, kind] = [0, 4, 8].map(|offset| number(rest, offset, 4));
        let (name_size, size) = (name_size? as usize, size? as usize);
        let (name, after) =
            rest[12.min(rest.len())..].split_at_checked(name_size.next_multiple_of(4))?;
        let note = (&name[..name_size], kind?, after.get(..size)?);
        rest = after.get(size.next_multiple_of(4)..).unwrap_or_default();
        Some(note)
    })
}

fn words(bytes: &[u8]) -> Vec<u64> {
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|&word| u64::from_le_bytes(word))
        .collect()
}

/// The build id among a binary's notes.
pub(super) fn build_id(notes: &[u8]) -> Option<Vec<u8>> {
    let mut ids =
        each(notes).filter(|&(owner, kind, _)| owner == b"GNU\0" && kind == NT_GNU_BUILD_ID);
    Some(ids.next()?.2.to_vec())
}

impl Notes {
    pub fn add(&mut self, segment: &[u8]) {
        for (_, kind, contents) in each(segment).filter(|(owner, ..)| *owner == b"CORE\0") {
            // One that is too short says nothing.
            self.add_note(kind, contents);
        }
    }

    fn add_note(&mut self, kind: u64, contents: &[u8]) -> Option<()> {
        match kind {
            NT_PRSTATUS => {
                let [count, stack] = COUNT_AND_STACK;
                let registers = words(contents.get(REGISTERS..REGISTERS + 8 * count)?);
                self.threads.push(Thread {
                    id: Tid(number(contents, THREAD_ID, 4)? as u32),
                    name: OTHER_THREADS.to_owned(),
                    stack_pointer: Some(Address(registers[stack])),
                    registers,
                    has_all_registers: true,
                });
            }
            // Across a system call, what the vector registers hold is stale.
            NT_PRFPREG if cfg!(target_arch = "x86_64") => {
                let thread = self
                    .threads
                    .last_mut()
                    .filter(|thread| thread.registers[CALL] == u64::MAX)?;
                thread.registers.extend(words(contents.get(VECTORS)?));
            }
            NT_PRPSINFO => {
                self.pid = Pid(number(contents, PROCESS_ID, 4)? as u32);
                let name = contents.get(NAME)?.split(|&byte| byte == 0).next()?;
                self.name = String::from_utf8_lossy(name).into_owned();
                // The kernel writes this note after the first thread's, and gdb before.
                let line = contents
                    .get(COMMAND_LINE)?
                    .split(|&byte| byte == 0)
                    .next()?;
                self.command_line =
                    (self.threads.is_empty()).then(|| String::from_utf8_lossy(line).into_owned());
            }
            NT_AUXV if self.landmarks.is_empty() => {
                let all = words(contents);
                let value =
                    |key| Some(all.as_chunks::<2>().0.iter().find(|pair| pair[0] == key)?[1]);
                self.page_size = value(AT_PAGESZ).filter(|size| PAGE_SIZES.contains(size));
                let named = [(AT_RANDOM, "[stack]"), (AT_SYSINFO_EHDR, "[vdso]")].into_iter();
                self.landmarks
                    .extend(named.filter_map(|(key, name)| Some((Address(value(key)?), name))));
            }
            NT_FILE => {
                let (count, unit) = (number(contents, 0, 8)?, number(contents, 8, 8)?);
                let size = usize::try_from(count.checked_mul(24)?).ok()?;
                let (table, paths) = contents[16..].split_at_checked(size)?;
                let table = words(table);
                for (&[start, end, offset], path) in table
                    .as_chunks()
                    .0
                    .iter()
                    .zip(paths.split(|&byte| byte == 0))
                {
                    self.files.push(MappedFile {
                        range: Range::of(start..end),
                        offset: offset.checked_mul(unit)?,
                        path: String::from_utf8_lossy(path).into_owned(),
                    });
                }
            }
            _ => {}
        }
        Some(())
    }

    /// gdb names a process by what follows the last slash in its first argument, over which a server
    /// may have written a title. The title's first word is the program.
    fn name_in_title(&self) -> Option<String> {
        let (program, _) = self.command_line.as_ref()?.split_once(' ')?;
        let spaced = format!("{program} ");
        if self.files.iter().any(|file| file.path.starts_with(&spaced)) {
            return None;
        }
        let name = program.rsplit('/').next()?.trim_end_matches(':');
        (!name.is_empty()).then(|| name.chars().take(LONGEST_NAME).collect())
    }

    /// A snapshot without its memory, if there is a thread.
    pub fn snapshot(&mut self) -> Option<Snapshot> {
        if let Some(name) = self.name_in_title() {
            self.name = name;
        }
        let mut threads = std::mem::take(&mut self.threads);
        // The one that crashed comes first in the core.
        threads.sort_by_key(|thread| thread.id != self.pid.main_thread());
        threads.first_mut()?.name.clone_from(&self.name);
        Some(Snapshot {
            pid: self.pid,
            name: self.name.clone(),
            page_size: self.page_size.unwrap_or(PAGE_SIZES[0]),
            threads,
            is_core: true,
            ..Snapshot::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_title_does_not_rename_the_process() {
        for (is_by_gdb, name, line, expected) in [
            (true, "r.sock", "redis-server unix:/r.sock", "redis-server"),
            (true, "nginx: worker", "nginx: worker", "nginx"),
            (true, "app", "/opt/app --in /data", "app"),
            (true, "app", "/my files/app", "app"),
            (false, "job.py", "python3 job.py", "job.py"),
        ] {
            let mut about = [0; COMMAND_LINE.end];
            about[NAME][..name.len()].copy_from_slice(name.as_bytes());
            about[COMMAND_LINE][..line.len()].copy_from_slice(line.as_bytes());
            let mut order = [(NT_PRSTATUS, &[0; 512][..]), (NT_PRPSINFO, &about[..])];
            order.rotate_left(usize::from(is_by_gdb));
            let mut notes = Notes::default();
            for (kind, contents) in order {
                notes.add_note(kind, contents).unwrap();
            }
            notes.files.push(MappedFile {
                range: Range::of(0..0),
                offset: 0,
                path: "/my files/app".to_owned(),
            });
            assert_eq!(notes.snapshot().unwrap().name, expected);
        }
    }
}
