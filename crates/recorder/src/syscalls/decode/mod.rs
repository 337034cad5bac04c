//! Shows a call's arguments and result the way strace does.
//!
//! Everything written here is printable ASCII, whatever bytes the program passed.

mod socket;
mod structures;
mod text;

use super::call::{Call, Outcome};
use super::constants::{self, signal_name};
use super::signatures::{Arg, Data, Returns};
use ptally_os::linux::ptrace::{SignalInfo, Tracee};
use std::os::unix::ffi::OsStrExt;
use text::{escape, pointer, quote};

/// The longest file name that the kernel accepts.
const PATH_BYTES: usize = libc::PATH_MAX as usize;
/// Longer lists are cut short.
const LIST_ITEMS: usize = 32;

/// How much to show.
#[derive(Clone, Copy, Debug)]
pub struct Style {
    /// How many bytes of a buffer or a string; file names are always whole.
    pub string_bytes: usize,
    /// Whether a descriptor is followed by what it refers to, as in `3</etc/passwd>`.
    pub descriptor_paths: bool,
}

/// A call's arguments, as far as they are known yet.
#[derive(Debug, Default)]
pub struct Arguments {
    /// Each one's text. Those that the call fills in are addresses until it has succeeded.
    pub shown: Vec<String>,
    /// The file names among them, unquoted.
    pub paths: Vec<String>,
}

/// Reads the arguments of a stopped thread's call.
#[derive(Clone, Copy, Debug)]
pub struct Decoder<'a> {
    /// The thread.
    pub tracee: Tracee,
    /// Its call.
    pub call: &'a Call,
    /// How much to show.
    pub style: Style,
}

impl Decoder<'_> {
    /// Decodes what the call is given. The thread must be stopped at the call's beginning.
    pub fn inputs(&self) -> Arguments {
        let mut arguments = Arguments::default();
        let kinds = self
            .call
            .signature()
            .map_or(&[Arg::Hex; 6][..], |signature| signature.args);
        for (index, kind) in kinds.iter().take(self.arguments_in_use()).enumerate() {
            let shown = self.input(*kind, index, &mut arguments.paths);
            arguments.shown.extend(shown);
        }
        arguments
    }

    /// Decodes what the call filled in, and its result. The thread must be stopped at its end.
    pub fn outputs(&self, arguments: &mut Arguments, outcome: Outcome) -> String {
        let value = match outcome {
            Outcome::Value(value) => value,
            Outcome::Error(errno) => {
                let seen = if errno.is_restart() { "?" } else { "-1" };
                return format!("{seen} {} ({})", errno.name(), errno.description());
            }
            Outcome::NeverReturned => return "?".to_owned(),
            Outcome::Detached => return "? <detached>".to_owned(),
        };
        let Some(signature) = self.call.signature() else {
            return value.to_string();
        };
        for (index, (kind, shown)) in signature.args.iter().zip(&mut arguments.shown).enumerate() {
            if let Arg::Out(data) = *kind {
                *shown = self.pointee(data, index, Some(value as u64));
            }
        }
        match signature.returns {
            Returns::Number => value.to_string(),
            Returns::Fd => self.descriptor(value as i32),
            Returns::Address => format!("{value:#x}"),
            Returns::Mode => text::octal(value as u32),
        }
    }

    /// Some calls ignore their last registers, which then hold leftovers.
    fn arguments_in_use(&self) -> usize {
        let [_, second, _, fourth, ..] = self.call.args.map(|arg| arg as i32);
        let without_argument = [
            libc::F_GETFD,
            libc::F_GETFL,
            libc::F_GETOWN,
            libc::F_GETPIPE_SZ,
        ];
        match self.call.known_name() {
            Some("fcntl") if without_argument.contains(&second) => 2,
            Some("mremap") if fourth & libc::MREMAP_FIXED == 0 => 4,
            Some("futex") => match second & libc::FUTEX_CMD_MASK {
                libc::FUTEX_WAKE => 3,
                libc::FUTEX_WAIT => 4,
                _ => 6,
            },
            _ => 6,
        }
    }

    fn input(&self, kind: Arg, index: usize, paths: &mut Vec<String>) -> Option<String> {
        let value = self.call.args[index];
        let previous = self.call.args[index.saturating_sub(1)] as i32;
        let creates =
            previous & libc::O_CREAT != 0 || previous & libc::O_TMPFILE == libc::O_TMPFILE;
        Some(match kind {
            Arg::Int => (value as i32).to_string(),
            Arg::Long => (value as i64).to_string(),
            Arg::Size => value.to_string(),
            Arg::Hex if value == 0 => "0".to_owned(),
            Arg::Hex => format!("{value:#x}"),
            Arg::Ptr | Arg::FdSet | Arg::Out(_) => pointer(value),
            Arg::DirFd if value as i32 == libc::AT_FDCWD => "AT_FDCWD".to_owned(),
            Arg::Fd | Arg::DirFd => self.descriptor(value as i32),
            Arg::Path => match self.c_string(value, PATH_BYTES) {
                Some(path) => {
                    paths.push(String::from_utf8_lossy(&path).into_owned());
                    quote(&path, PATH_BYTES)
                }
                None => pointer(value),
            },
            Arg::Text => self.string(value),
            Arg::CreateMode if !creates => return None,
            Arg::Mode | Arg::CreateMode => text::octal(value as u32),
            Arg::Signal => signal_name(value as i32),
            Arg::Named(names) => names.describe(value),
            Arg::SocketOption => constants::socket_options(previous).describe(value),
            Arg::Argv => match self.pointer_list(value, LIST_ITEMS + 1) {
                Some(list) => text::list(list.len(), list.iter().map(|&at| self.string(at))),
                None => pointer(value),
            },
            Arg::Envp => match self.pointer_list(value, usize::from(u16::MAX)) {
                Some(list) => format!("{value:#x} /* {} vars */", list.len()),
                None => pointer(value),
            },
            Arg::In(data) => self.pointee(data, index, None),
        })
    }

    /// Shows what argument `index` points to, or its address if that cannot be read.
    fn pointee(&self, data: Data, index: usize, result: Option<u64>) -> String {
        let address = self.call.args[index];
        let next = self.call.args.get(index + 1).copied().unwrap_or_default();
        let shown = match data {
            _ if address == 0 => None,
            Data::Bytes => self.buffer(address, result.unwrap_or(next).min(next)),
            Data::PathBytes => {
                let length = result.unwrap_or(next).min(PATH_BYTES as u64) as usize;
                let path = self.bytes(address, length);
                path.map(|path| quote(path.strip_suffix(b"\0").unwrap_or(&path), PATH_BYTES))
            }
            // A 32-bit program lays its structures out differently.
            _ if self.call.compat => None,
            _ => self.structure(data, address, next, result),
        };
        shown.unwrap_or_else(|| pointer(address))
    }

    fn descriptor(&self, fd: i32) -> String {
        let link = || std::fs::read_link(format!("/proc/{}/fd/{fd}", self.tracee.0)).ok();
        match (self.style.descriptor_paths && fd >= 0)
            .then(link)
            .flatten()
        {
            Some(path) => format!("{fd}<{}>", escape(path.as_os_str().as_bytes(), b"<>")),
            None => fd.to_string(),
        }
    }

    fn bytes(&self, address: u64, count: usize) -> Option<Vec<u8>> {
        let mut bytes = vec![0; count];
        (count == 0 || self.tracee.read(address, &mut bytes) == count).then_some(bytes)
    }

    fn buffer(&self, address: u64, length: u64) -> Option<String> {
        let limit = self.style.string_bytes;
        let mut shown = quote(
            &self.bytes(address, length.min(limit as u64) as usize)?,
            limit,
        );
        if length > limit as u64 {
            shown.push_str("...");
        }
        Some(shown)
    }

    fn string(&self, address: u64) -> String {
        let limit = self.style.string_bytes;
        let read = self.c_string(address, limit + 1);
        read.map_or_else(|| pointer(address), |string| quote(&string, limit))
    }

    /// Reads a string of at most `limit` bytes, touching no page after its end.
    fn c_string(&self, address: u64, limit: usize) -> Option<Vec<u8>> {
        const BLOCK: u64 = 512;
        let mut string = Vec::new();
        while string.len() < limit {
            let at = address.checked_add(string.len() as u64)?;
            let block = self.bytes(at, (BLOCK - at % BLOCK) as usize)?;
            let end = block.iter().position(|&byte| byte == 0);
            string.extend_from_slice(&block[..end.unwrap_or(block.len())]);
            if end.is_some() {
                break;
            }
        }
        string.truncate(limit);
        Some(string)
    }

    /// Reads at most `limit` pointers, up to a null one.
    fn pointer_list(&self, address: u64, limit: usize) -> Option<Vec<u64>> {
        let width = if self.call.compat { 4 } else { 8 };
        let mut list = Vec::new();
        while list.len() < limit {
            let mut word = self.bytes(address.checked_add((list.len() * width) as u64)?, width)?;
            word.resize(8, 0);
            match u64::from_le_bytes(word.try_into().ok()?) {
                0 => break,
                item => list.push(item),
            }
        }
        Some(list)
    }
}

/// Shows a signal's details, such as `{si_code=SI_USER, si_pid=12}`.
pub fn signal_details(info: &SignalInfo) -> String {
    let is_fault = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE].contains(&info.signal);
    let (names, detail) = match (info.signal, info.code) {
        (_, libc::SI_USER | libc::SI_TKILL | libc::SI_QUEUE) => {
            (constants::SIGNAL_ORIGIN, format!(", si_pid={}", info.pid))
        }
        (_, ..0 | libc::SI_KERNEL) => (constants::SIGNAL_ORIGIN, String::new()),
        (libc::SIGCHLD, _) => (constants::CHILD_CHANGE, format!(", si_pid={}", info.pid)),
        (libc::SIGSEGV, _) => (
            constants::SEGV_CAUSE,
            format!(", si_addr={}", pointer(info.address)),
        ),
        _ if is_fault => (
            constants::SIGNAL_ORIGIN,
            format!(", si_addr={}", pointer(info.address)),
        ),
        _ => (constants::SIGNAL_ORIGIN, String::new()),
    };
    let (signal, code) = (signal_name(info.signal), names.describe(info.code as u64));
    format!("{{si_signo={signal}, si_code={code}{detail}}}")
}
