//! The structures that calls point to, as 64-bit Linux lays them out.

use super::text::{self, pointer};
use super::{Decoder, LIST_ITEMS, socket};
use crate::syscalls::constants::{self, signal_name};
use crate::syscalls::signatures::Data;
use std::mem::offset_of;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

impl Decoder<'_> {
    /// Shows the structure at `at`. `next` is the following argument, which may be a length, and
    /// `result` is given if the call wrote the structure.
    pub(super) fn structure(
        &self,
        data: Data,
        at: u64,
        next: u64,
        result: Option<u64>,
    ) -> Option<String> {
        Some(match data {
            Data::Bytes | Data::PathBytes => return None,
            Data::Integer => format!("[{}]", self.int(at, 0)?),
            Data::IoVectors => self.io_vectors(at, next as u32, result)?,
            Data::Address if result.is_some() => self.address(at, self.int(next, 0)?)?,
            Data::Address => self.address(at, next as i32)?,
            Data::Message => {
                let [name, name_length, vectors, count, _, control_length] = self.words(at)?;
                let name = self
                    .address(name, name_length as i32)
                    .unwrap_or_else(|| pointer(name));
                let vectors = self.io_vectors(vectors, count as u32, result)?;
                format!("{{msg_name={name}, msg_iov={vectors}, msg_controllen={control_length}}}")
            }
            Data::PollFds => self.array(at, next as u32, |[entry]| {
                let events = constants::POLL.describe(u64::from((entry >> 32) as u16));
                format!("{{fd={}, events={events}}}", self.descriptor(entry as i32))
            })?,
            Data::FdPair => {
                let [first, second] =
                    [self.int(at, 0)?, self.int(at, 4)?].map(|fd| self.descriptor(fd));
                format!("[{first}, {second}]")
            }
            // With WNOHANG and no child to report, the call leaves the status unwritten.
            Data::WaitStatus if result == Some(0) => return None,
            Data::WaitStatus => wait_status(ExitStatus::from_raw(self.int(at, 0)?)),
            Data::Stat => {
                let mode = file_mode(self.int(at, offset_of!(libc::stat, st_mode))? as u32);
                let [size] = self.words(at.checked_add(offset_of!(libc::stat, st_size) as u64)?)?;
                format!("{{st_mode={mode}, st_size={size}, ...}}")
            }
            Data::Statx => {
                let [_, _, _, group_and_mode, _inode, size] = self.words(at)?;
                let mode = file_mode(u32::from((group_and_mode >> 32) as u16));
                format!("{{stx_mode={mode}, stx_size={size}, ...}}")
            }
            Data::Timespec => {
                let [seconds, nanos] = self.words(at)?.map(|word| word as i64);
                format!("{{tv_sec={seconds}, tv_nsec={nanos}}}")
            }
            Data::Limit => {
                let [soft, hard] = self.words(at)?.map(|limit| match limit {
                    u64::MAX => "RLIM_INFINITY".to_owned(),
                    _ => limit.to_string(),
                });
                format!("{{rlim_cur={soft}, rlim_max={hard}}}")
            }
            Data::SignalSet => signal_set(self.words::<1>(at)?[0]),
            Data::SignalAction => {
                let [handler, flags, _restorer, mask] = self.words(at)?;
                let handler = match handler as usize {
                    libc::SIG_DFL => "SIG_DFL".to_owned(),
                    libc::SIG_IGN => "SIG_IGN".to_owned(),
                    _ => pointer(handler),
                };
                let (mask, flags) = (signal_set(mask), constants::SIGNAL_ACTION.describe(flags));
                format!("{{sa_handler={handler}, sa_mask={mask}, sa_flags={flags}}}")
            }
            Data::CloneArgs => {
                let [flags, _, _, _, signal, stack, size] = self.words(at)?;
                let (flags, signal) =
                    (constants::CLONE.describe(flags), signal_name(signal as i32));
                let stack = pointer(stack);
                format!("{{flags={flags}, exit_signal={signal}, stack={stack}, stack_size={size}}}")
            }
            Data::OpenHow => {
                let [flags, mode, resolve] = self.words(at)?;
                let (flags, mode) = (constants::OPEN.describe(flags), text::octal(mode as u32));
                format!("{{flags={flags}, mode={mode}, resolve={resolve:#x}}}")
            }
            Data::EpollEvent => {
                format!(
                    "{{events={}, ...}}",
                    constants::EPOLL.describe(self.int(at, 0)? as u64)
                )
            }
        })
    }

    /// Shows buffers, of which the call filled the first `filled` bytes if it wrote to them.
    fn io_vectors(&self, at: u64, count: u32, filled: Option<u64>) -> Option<String> {
        let mut left = filled.unwrap_or(u64::MAX);
        self.array(at, count, |[base, length]| {
            let used = length.min(left);
            left -= used;
            let bytes = self.buffer(base, used).unwrap_or_else(|| pointer(base));
            format!("{{iov_base={bytes}, iov_len={length}}}")
        })
    }

    fn address(&self, at: u64, length: i32) -> Option<String> {
        let length = usize::try_from(length)
            .ok()?
            .min(size_of::<libc::sockaddr_storage>());
        socket::address(&self.bytes(at, length)?)
    }

    fn array<const WORDS: usize>(
        &self,
        at: u64,
        count: u32,
        mut show: impl FnMut([u64; WORDS]) -> String,
    ) -> Option<String> {
        let item = |index| {
            Some(show(
                self.words(at.checked_add((index * WORDS * 8) as u64)?)?,
            ))
        };
        let items: Option<Vec<_>> = (0..LIST_ITEMS.min(count as usize)).map(item).collect();
        Some(text::list(count as usize, items?.into_iter()))
    }

    fn int(&self, at: u64, offset: usize) -> Option<i32> {
        let bytes = self.bytes(at.checked_add(offset as u64)?, 4)?;
        Some(i32::from_ne_bytes(bytes.try_into().ok()?))
    }

    fn words<const COUNT: usize>(&self, at: u64) -> Option<[u64; COUNT]> {
        let bytes = self.bytes(at, COUNT * 8)?;
        let (words, _) = bytes.as_chunks();
        Some(std::array::from_fn(|index| {
            u64::from_ne_bytes(words[index])
        }))
    }
}

fn file_mode(mode: u32) -> String {
    let kind = constants::FILE_TYPE.describe((mode & libc::S_IFMT).into());
    format!("{kind}|{}", text::octal(mode & !libc::S_IFMT))
}

fn wait_status(status: ExitStatus) -> String {
    let (test, detail) = match (status.code(), status.signal(), status.stopped_signal()) {
        (Some(code), ..) => ("WIFEXITED(s) && WEXITSTATUS(s)", code.to_string()),
        (_, Some(signal), _) => ("WIFSIGNALED(s) && WTERMSIG(s)", signal_name(signal)),
        (.., Some(signal)) => ("WIFSTOPPED(s) && WSTOPSIG(s)", signal_name(signal)),
        _ => return "[{WIFCONTINUED(s)}]".to_owned(),
    };
    format!("[{{{test} == {detail}}}]")
}

/// Lists a set's signals, or after `~` those that it lacks, whichever are fewer.
fn signal_set(set: u64) -> String {
    let (prefix, listed) = if set.count_ones() > u64::BITS / 2 {
        ("~", !set)
    } else {
        ("", set)
    };
    let names: Vec<_> = (0..u64::BITS as i32)
        .filter(|bit| listed >> bit & 1 != 0)
        .map(|bit| signal_name(bit + 1).replacen("SIG", "", 1))
        .collect();
    format!("{prefix}[{}]", names.join(" "))
}
