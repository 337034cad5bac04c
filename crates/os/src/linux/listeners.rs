//! Which sockets listen for connections, from the kernel's tables.

use super::socket_queues::table_of;
use ptally_process::Tid;
use std::collections::BTreeSet;
use std::fs::File;
use std::io::{BufRead, BufReader};

/// The inodes of the listening sockets in the network namespace of `tid` that are of the same kind as
/// one of its `descriptors`. It can take milliseconds.
pub fn like(tid: Tid, descriptors: impl IntoIterator<Item = i32>) -> Vec<u64> {
    let table = |fd| table_of(&format!("/proc/{tid}/fd/{fd}"));
    let tables: BTreeSet<_> = descriptors.into_iter().filter_map(table).collect();
    let mut inodes = Vec::new();
    for table in tables.into_iter().filter(|name| !name.starts_with("udp")) {
        let Ok(file) = File::open(format!("/proc/{tid}/net/{table}")) else {
            continue;
        };
        let lines = BufReader::new(file).split(b'\n').map_while(Result::ok);
        let lines = (lines.skip(1)).map(|line| String::from_utf8_lossy(&line).into_owned());
        match table {
            "unix" => inodes.extend(lines.filter_map(|line| inode_if(&line, "00010000", 6))),
            // They come before the connections, which may be very many.
            _ => inodes.extend(lines.map_while(|line| inode_if(&line, "0A", 9))),
        }
    }
    inodes
}

/// The field `inode` of `line`, if the fourth, a state or flags, is `listening`.
fn inode_if(line: &str, listening: &str, inode: usize) -> Option<u64> {
    let field = |at| line.split_ascii_whitespace().nth(at);
    field(3).filter(|&state| state == listening)?;
    field(inode)?.parse().ok()
}
