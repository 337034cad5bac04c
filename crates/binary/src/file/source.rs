//! Where a file's bytes come from: a descriptor or memory, whole or in part.

use crate::{Author, Error};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::SystemTime;

/// Enough to hold the headers and the build id, which tell one build from the next.
const HEAD_SIZE: u64 = 4096;
/// The most that is held of one section. A sparse or compressed file can claim any size for free.
pub(super) const LARGEST_PART: u64 = 4 << 30;

#[derive(Clone)]
pub(crate) struct Source {
    backing: Arc<Backing>,
    start: u64,
    len: u64,
}

enum Backing {
    Memory(Vec<u8>),
    File(OpenFile),
}

struct OpenFile {
    file: File,
    author: Author,
    len: u64,
    modified: SystemTime,
    head: Vec<u8>,
}

impl OpenFile {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        let read = self.file.read_exact_at(buffer, offset);
        // Checked after the read, so that bytes of a newer file are never taken for ours.
        if self.was_overwritten()? {
            return Err(Error::Overwritten);
        }
        Ok(read?)
    }

    fn was_overwritten(&self) -> io::Result<bool> {
        let now = self.file.metadata()?;
        if now.len() != self.len {
            return Ok(true);
        }
        // A file that was merely touched is still good.
        Ok(now.modified()? != self.modified && head_of(&self.file, self.len)? != self.head)
    }
}

fn head_of(file: &File, len: u64) -> io::Result<Vec<u8>> {
    let mut head = vec![0; len.min(HEAD_SIZE) as usize];
    file.read_exact_at(&mut head, 0)?;
    Ok(head)
}

/// Room for `len` bytes of a file, which costs no memory until it is written.
pub(super) fn zeroed(len: u64) -> io::Result<Vec<u8>> {
    /// Below this, asking twice would cost more than it could tell.
    const SURELY_AVAILABLE: u64 = 1 << 20;
    let is_refused = || Vec::<u8>::new().try_reserve_exact(len as usize).is_err();
    if len > LARGEST_PART {
        return Err(io::Error::other("a part of it is larger than 4 GiB"));
    } else if len > SURELY_AVAILABLE && is_refused() {
        return Err(io::ErrorKind::OutOfMemory.into());
    }
    Ok(vec![0; len as usize])
}

impl Source {
    pub fn from_file(file: File) -> Result<Self, Error> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::other("not an ordinary file").into());
        }
        let (len, modified) = (metadata.len(), metadata.modified()?);
        let head = head_of(&file, len)?;
        let backing = Arc::new(Backing::File(OpenFile {
            file,
            author: Author::of(&metadata),
            len,
            modified,
            head,
        }));
        Ok(Self {
            backing,
            start: 0,
            len,
        })
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Self {
        let len = bytes.len() as u64;
        Self {
            backing: Arc::new(Backing::Memory(bytes)),
            start: 0,
            len,
        }
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// Who owns the file, and so answers for the paths in it.
    pub fn author(&self) -> Author {
        match &*self.backing {
            Backing::File(file) => file.author,
            Backing::Memory(_) => Author::default(),
        }
    }

    pub fn part(&self, offset: u64, len: u64) -> Result<Self, Error> {
        self.check(offset, len)?;
        Ok(Self {
            backing: self.backing.clone(),
            start: self.start + offset,
            len,
        })
    }

    pub fn check(&self, offset: u64, len: u64) -> Result<(), Error> {
        let fits = offset.checked_add(len).is_some_and(|end| end <= self.len);
        fits.then_some(()).ok_or(Error::Truncated)
    }

    pub fn read(&self, offset: u64, len: u64) -> Result<Vec<u8>, Error> {
        self.check(offset, len)?;
        let mut bytes = zeroed(len)?;
        self.read_into(offset, &mut bytes)?;
        Ok(bytes)
    }

    pub fn read_into(&self, offset: u64, buffer: &mut [u8]) -> Result<(), Error> {
        self.check(offset, buffer.len() as u64)?;
        let offset = self.start + offset;
        let in_memory = match &*self.backing {
            Backing::Memory(bytes) => bytes,
            Backing::File(file) if offset + buffer.len() as u64 <= HEAD_SIZE => &file.head,
            Backing::File(file) => return file.read(offset, buffer),
        };
        buffer.copy_from_slice(&in_memory[offset as usize..][..buffer.len()]);
        Ok(())
    }

    pub fn stream(&self) -> Stream {
        Stream {
            source: self.clone(),
            position: 0,
        }
    }
}

/// A source with a position of its own: the descriptor's may be shared with our caller.
pub(crate) struct Stream {
    source: Source,
    position: u64,
}

impl Read for Stream {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self
            .source
            .len
            .saturating_sub(self.position)
            .min(buffer.len() as u64);
        let buffer = &mut buffer[..count as usize];
        self.source
            .read_into(self.position, buffer)
            .map_err(io::Error::other)?;
        self.position += count;
        Ok(buffer.len())
    }
}

impl Seek for Stream {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::End(step) => self.source.len.checked_add_signed(step),
            SeekFrom::Current(step) => self.position.checked_add_signed(step),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
