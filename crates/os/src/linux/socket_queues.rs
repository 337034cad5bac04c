//! The bytes that wait in a process's TCP, UDP and Unix sockets, from the kernel's tables.

use super::procfs;
use std::collections::{BTreeMap, BTreeSet};
use std::ffi::CString;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{FromRawFd, OwnedFd};

/// The queued bytes of each of `sockets`, which are inodes with their links under `/proc`.
pub(super) fn of(pid: u32, sockets: &BTreeMap<u64, String>) -> Vec<u64> {
    // A table lists a whole network namespace, so only those in use are read.
    let tables: BTreeSet<_> = sockets.values().filter_map(|link| table_of(link)).collect();
    let is_own = |inode| sockets.contains_key(&inode);
    let mut queues = Vec::new();
    for table in tables {
        if table == "unix" {
            let all = unix_sockets().unwrap_or_default();
            queues.extend(all.iter().map(|socket| socket.held_by(is_own)));
        } else {
            let text = procfs::text(format!("/proc/{pid}/net/{table}")).unwrap_or_default();
            let rows = text.lines().filter_map(internet_socket);
            queues.extend(rows.filter_map(|(inode, bytes)| is_own(inode).then_some(bytes)));
        }
    }
    queues
}

/// The file under `net` that lists the socket at `link`.
pub(super) fn table_of(link: &str) -> Option<&'static str> {
    let (link, mut name) = (CString::new(link).ok()?, [0_u8; 32]);
    let key = c"system.sockprotoname";
    // SAFETY: both strings end with a NUL, and the length is the buffer's.
    let length = unsafe {
        libc::getxattr(
            link.as_ptr(),
            key.as_ptr(),
            name.as_mut_ptr().cast(),
            name.len(),
        )
    };
    match name.get(..usize::try_from(length).ok()?)? {
        b"TCP\0" => Some("tcp"),
        b"TCPv6\0" => Some("tcp6"),
        b"UDP\0" => Some("udp"),
        b"UDPv6\0" => Some("udp6"),
        name => name.starts_with(b"UNIX").then_some("unix"),
    }
}

/// The inode and the queued bytes in a line of `net/tcp` or `net/udp`.
fn internet_socket(line: &str) -> Option<(u64, u64)> {
    /// The queues of a listening socket count connections.
    const LISTENING: &str = "0A";
    let mut fields = line.split_ascii_whitespace().skip(3);
    fields.next().filter(|&state| state != LISTENING)?;
    let (sent, received) = fields.next()?.split_once(':')?;
    let [sent, received] = [sent, received].map(|hex| u32::from_str_radix(hex, 16).ok());
    Some((
        fields.nth(4)?.parse().ok()?,
        u64::from(sent?) + u64::from(received?),
    ))
}

#[derive(Default)]
struct UnixSocket {
    inode: u64,
    /// 0 if there is none.
    peer: u64,
    unread: u64,
    /// The memory of what it sent and nobody has read.
    sent: u64,
}

impl UnixSocket {
    /// Data in flight is counted once, at its sender if that still exists.
    fn held_by(&self, is_own: impl Fn(u64) -> bool) -> u64 {
        match (is_own(self.inode), self.peer) {
            (true, 0) => self.unread + self.sent,
            (true, _) => self.sent,
            (false, peer) => self.sent * u64::from(is_own(peer)),
        }
    }

    /// Reads a `unix_diag_msg` and its attributes.
    fn parse(message: &[u8]) -> Option<Self> {
        const LISTENING: u8 = 10;
        const PEER: u32 = 2;
        const QUEUES: u32 = 4;
        message.get(2).filter(|&&state| state != LISTENING)?;
        let mut socket = Self {
            inode: word(message, 4)?.into(),
            ..Self::default()
        };
        let mut rest = message.get(16..)?;
        while let Some(header) = word(rest, 0) {
            let length = (header & 0xffff).max(4).next_multiple_of(4);
            match header >> 16 {
                PEER => socket.peer = word(rest, 4)?.into(),
                QUEUES => {
                    (socket.unread, socket.sent) = (word(rest, 4)?.into(), word(rest, 8)?.into())
                }
                _ => {}
            }
            rest = rest.get(length as usize..)?;
        }
        Some(socket)
    }
}

fn word(bytes: &[u8], at: usize) -> Option<u32> {
    Some(u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?))
}

/// The Unix sockets of our own network namespace. Only sock_diag(7) tells their queues.
fn unix_sockets() -> io::Result<Vec<UnixSocket>> {
    const SOCK_DIAG_BY_FAMILY: u32 = 20;
    const SHOW_PEER_AND_QUEUES: u32 = 0x04 | 0x10;
    const HEADER: usize = 16;
    let kind = libc::SOCK_DGRAM | libc::SOCK_CLOEXEC;
    // SAFETY: `socket` takes no pointers.
    let fd = unsafe { libc::socket(libc::AF_NETLINK, kind, libc::NETLINK_SOCK_DIAG) };
    if fd < 0 {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: the descriptor is new, and nothing else owns it.
    let mut kernel = File::from(unsafe { OwnedFd::from_raw_fd(fd) });
    let flags = (libc::NLM_F_REQUEST | libc::NLM_F_DUMP) as u32;
    // An `nlmsghdr`, then a `unix_diag_req` for sockets in any state.
    let header = [40, flags << 16 | SOCK_DIAG_BY_FAMILY, 0, 0];
    let request = [
        libc::AF_UNIX as u32,
        u32::MAX,
        0,
        SHOW_PEER_AND_QUEUES,
        0,
        0,
    ];
    let words = header.into_iter().chain(request);
    kernel.write_all(&words.flat_map(u32::to_le_bytes).collect::<Vec<_>>())?;
    let (mut sockets, mut buffer) = (Vec::new(), vec![0; 1 << 15]);
    loop {
        let length = kernel.read(&mut buffer)?;
        let mut rest = &buffer[..length];
        while let Some(length) = word(rest, 0) {
            // Any other message is the end, or an error.
            let is_socket = word(rest, 4).is_some_and(|kind| kind & 0xffff == SOCK_DIAG_BY_FAMILY);
            let Some(message) = rest.get(HEADER..length as usize).filter(|_| is_socket) else {
                return Ok(sockets);
            };
            sockets.extend(UnixSocket::parse(message));
            rest = rest
                .get(length.next_multiple_of(4) as usize..)
                .unwrap_or_default();
        }
    }
}
