//! Cores that are compressed, as systemd-coredump keeps them.

use anyhow::{Context, Result};
use ptally_process::core_file;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

const ZSTD: &[u8] = b"\x28\xb5\x2f\xfd";
const LZ4: &[u8] = b"\x04\x22\x4d\x18";
const XZ: &[u8] = b"\xfd7zXZ\0";
const PAGE: usize = 4096;
const PIECE: u64 = 1 << 20;

fn first_bytes(stream: impl Read, count: u64) -> Vec<u8> {
    let mut bytes = Vec::new();
    // What came before an error is kept.
    let _ = stream.take(count).read_to_end(&mut bytes);
    bytes
}

/// What `path` unpacks to, unless it is not compressed.
fn decoder(path: &Path) -> io::Result<Option<Box<dyn Read>>> {
    let magic = first_bytes(File::open(path)?, XZ.len() as u64);
    let packed = BufReader::new(File::open(path)?);
    Ok(Some(if magic.starts_with(ZSTD) {
        Box::new(ruzstd::decoding::StreamingDecoder::new(packed).map_err(io::Error::other)?)
    } else if magic.starts_with(LZ4) {
        Box::new(lz4_flex::frame::FrameDecoder::new(packed))
    } else if magic.starts_with(XZ) {
        Box::new(lzma_rust2::XzReader::new(packed, true))
    } else {
        return Ok(None);
    }))
}

/// Whether the regular file `path` is a core, compressed or not.
pub fn is_core(path: &Path) -> bool {
    const HEAD: u64 = 20;
    let head = match decoder(path) {
        Ok(Some(stream)) => first_bytes(stream, HEAD),
        _ => File::open(path)
            .map(|file| first_bytes(file, HEAD))
            .unwrap_or_default(),
    };
    core_file::is_core(&head)
}

/// The core itself, or a nameless temporary file with what it unpacks to. Pages of zeros take no
/// room there. A stream that breaks off gives a truncated core.
pub fn open(path: &Path) -> Result<File> {
    let Some(mut stream) = decoder(path)? else {
        return Ok(File::open(path)?);
    };
    let mut unpack = || {
        let (file, mut size) = (tempfile::tempfile()?, 0);
        loop {
            let piece = first_bytes(&mut stream, PIECE);
            let pages: Vec<_> = piece
                .chunks(PAGE)
                .map(|page| (page.len(), page != [0; PAGE]))
                .collect();
            let mut done = 0;
            for run in pages.chunk_by(|a, b| a.1 == b.1) {
                let end = done + run.iter().map(|page| page.0).sum::<usize>();
                if run[0].1 {
                    file.write_all_at(&piece[done..end], size + done as u64)?;
                }
                done = end;
            }
            size += piece.len() as u64;
            if (piece.len() as u64) < PIECE {
                return file.set_len(size).map(|()| file);
            }
        }
    };
    let folder = std::env::temp_dir();
    unpack().with_context(|| {
        format!(
            "cannot unpack it into {}; TMPDIR names another folder",
            folder.display()
        )
    })
}
