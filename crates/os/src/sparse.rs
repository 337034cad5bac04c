//! Where a sparse file has its data.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

/// The offsets that `file` stores, in ascending order: all of them, if its file system has no
/// holes. This moves the file's position.
pub fn data_extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let seek = |from: u64, whence| {
        // SAFETY: the call takes only numbers, and the descriptor is open while `file` is borrowed.
        let found = unsafe { libc::lseek(file.as_raw_fd(), from.cast_signed(), whence) };
        u64::try_from(found).map_err(|_| io::Error::last_os_error())
    };
    let mut extents: Vec<Range<u64>> = Vec::new();
    loop {
        let from = extents.last().map_or(0, |last| last.end);
        let extent = match seek(from, libc::SEEK_DATA) {
            Err(error) if error.raw_os_error() == Some(libc::ENXIO) => return Ok(extents),
            start => start.and_then(|start| Ok(start..seek(start, libc::SEEK_HOLE)?))?,
        };
        if extent.end <= from {
            return Err(io::ErrorKind::Unsupported.into());
        }
        extents.push(extent);
    }
}
