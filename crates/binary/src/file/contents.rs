//! A section's bytes, read or inflated only as far as they are asked for.

use super::source::{LARGEST_PART, Source, Stream, zeroed};
use crate::cursor::Cursor;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder};
use std::io::{BufRead, BufReader, Read};
use std::sync::Mutex;
use zlib_rs::{Inflate, InflateFlush};

/// Plain sections are read in blocks of this size.
const BLOCK: usize = 4 << 10;
/// A block is kept at this read. A page to keep it in costs as much as a few of those.
const LOADED: u8 = 3;
/// Compressed sections are inflated in steps of this size.
const STEP: usize = 128 << 10;
/// The first guess at the size of something whose end only parsing can find.
const FIRST_WINDOW: u64 = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Compression {
    Zlib,
    Zstd,
}

/// Reads return `None` for bytes that are out of range or cannot be had.
pub(crate) struct Contents {
    len: u64,
    big_endian: bool,
    state: Mutex<State>,
}

enum State {
    /// `bytes` is allocated zeroed, so the blocks that are never loaded cost no memory.
    Plain {
        source: Source,
        bytes: Vec<u8>,
        /// By block: how often it was read in part, or [`LOADED`].
        reads: Vec<u8>,
    },
    Compressed {
        decoder: Option<Box<dyn Read + Send>>,
        bytes: Vec<u8>,
    },
}

impl Contents {
    pub fn plain(source: Source, big_endian: bool) -> Self {
        let len = source.len();
        let state = State::Plain {
            source,
            bytes: Vec::new(),
            reads: Vec::new(),
        };
        Self {
            len,
            big_endian,
            state: Mutex::new(state),
        }
    }

    pub fn compressed(source: &Source, how: Compression, len: u64, big_endian: bool) -> Self {
        let input = BufReader::with_capacity(STEP / 4, source.stream());
        let decoder: Box<dyn Read + Send> = match how {
            Compression::Zlib => Box::new(Zlib {
                input,
                inflate: None,
            }),
            Compression::Zstd => Box::new(Zstd {
                input: Some(input),
                frame: None,
            }),
        };
        let state = State::Compressed {
            decoder: Some(decoder),
            bytes: Vec::new(),
        };
        Self {
            len,
            big_endian,
            state: Mutex::new(state),
        }
    }

    pub fn from_bytes(bytes: Vec<u8>, big_endian: bool) -> Self {
        let len = bytes.len() as u64;
        Self {
            len,
            big_endian,
            state: Mutex::new(State::Compressed {
                decoder: None,
                bytes,
            }),
        }
    }

    pub fn empty() -> Self {
        Self::from_bytes(Vec::new(), false)
    }

    pub fn len(&self) -> u64 {
        self.len
    }

    /// A copy of `len` bytes, which a plain section does not keep.
    pub fn copy(&self, offset: u64, len: u64) -> Option<Vec<u8>> {
        let end = offset.checked_add(len).filter(|&end| end <= self.len)?;
        match &mut *self.state.lock().ok()? {
            State::Plain { source, .. } => source.read(offset, len).ok(),
            state => Some(
                state
                    .load(offset as usize, end as usize, self.len as usize)?
                    .to_vec(),
            ),
        }
    }

    /// Calls `parse` on ever more bytes from `offset` until it has enough to return `Some`.
    /// `parse` must not read this section again.
    pub fn parse<T>(&self, offset: u64, mut parse: impl FnMut(Cursor) -> Option<T>) -> Option<T> {
        let available = self.len.checked_sub(offset)?;
        let mut state = self.state.lock().ok()?;
        let (mut window, mut few) = (FIRST_WINDOW, [0; FIRST_WINDOW as usize]);
        loop {
            let end = offset + window.min(available);
            let few = few.get_mut(..(end - offset) as usize);
            let bytes = match few.and_then(|few| state.read_seldom(offset as usize, few)) {
                Some(bytes) => bytes,
                None => state.load(offset as usize, end as usize, self.len as usize)?,
            };
            let parsed = parse(Cursor::new(bytes, self.big_endian));
            if parsed.is_some() || window >= available {
                return parsed;
            }
            window = window.saturating_mul(16);
        }
    }

    /// Calls `parse` on the whole section, which it must not read again.
    pub fn parse_all<T>(&self, parse: impl FnOnce(&[u8]) -> Option<T>) -> Option<T> {
        parse(
            self.state
                .lock()
                .ok()?
                .load(0, self.len as usize, self.len as usize)?,
        )
    }

    pub fn uint(&self, offset: u64, size: u8) -> Option<u64> {
        self.parse(offset, |mut bytes| bytes.uint(size))
    }

    pub fn string(&self, offset: u64) -> Option<String> {
        self.parse(offset, |mut bytes| bytes.string().map(text_of))
    }
}

/// Bytes as text, with anything that is not UTF-8 replaced.
pub(crate) fn text_of(bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => text.to_owned(),
        Err(_) => String::from_utf8_lossy(bytes).into_owned(),
    }
}

impl State {
    /// Fills `buffer` from the file, unless the block at `start` is worth keeping.
    fn read_seldom<'a>(&mut self, start: usize, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let Self::Plain { source, reads, .. } = self else {
            return None;
        };
        reads.resize(
            source.len().min(LARGEST_PART).div_ceil(BLOCK as u64) as usize,
            0,
        );
        *reads
            .get_mut(start / BLOCK)
            .filter(|it| **it < LOADED - 1)? += 1;
        source.read_into(start as u64, buffer).ok()?;
        Some(buffer)
    }

    fn load(&mut self, start: usize, end: usize, len: usize) -> Option<&[u8]> {
        match self {
            Self::Plain {
                source,
                bytes,
                reads,
            } => {
                if bytes.is_empty() {
                    *bytes = zeroed(len as u64).ok()?;
                    reads.resize(len.div_ceil(BLOCK), 0);
                }
                let mut at = start / BLOCK * BLOCK;
                let blocks = &mut reads[start / BLOCK..end.div_ceil(BLOCK)];
                for run in blocks.chunk_by_mut(|&a, &b| (a == LOADED) == (b == LOADED)) {
                    let next = len.min(at + run.len() * BLOCK);
                    if run[0] != LOADED {
                        source.read_into(at as u64, &mut bytes[at..next]).ok()?;
                        run.fill(LOADED);
                    }
                    at = next;
                }
                Some(&bytes[start..end])
            }
            Self::Compressed { .. } if end as u64 > LARGEST_PART => None,
            Self::Compressed { decoder, bytes } => {
                // Growing by steps means that a false size in the header allocates nothing.
                while bytes.len() < end {
                    let have = bytes.len();
                    bytes.try_reserve(STEP).ok()?;
                    let reader = decoder.as_mut()?;
                    bytes.resize(len.min(have + STEP), 0);
                    if reader.read_exact(&mut bytes[have..]).is_err() {
                        bytes.truncate(have);
                        *decoder = None;
                    } else if bytes.len() == len {
                        *decoder = None;
                    }
                }
                Some(&bytes[start..end])
            }
        }
    }
}

struct Zlib {
    input: BufReader<Stream>,
    inflate: Option<Inflate>,
}

impl Read for Zlib {
    fn read(&mut self, output: &mut [u8]) -> std::io::Result<usize> {
        const WINDOW_BITS: u8 = 15;
        let inflate = self
            .inflate
            .get_or_insert_with(|| Inflate::new(true, WINDOW_BITS));
        loop {
            let (read, written) = (inflate.total_in(), inflate.total_out());
            inflate
                .decompress(self.input.fill_buf()?, output, InflateFlush::NoFlush)
                .map_err(|error| std::io::Error::other(error.as_str()))?;
            let (read, written) = (inflate.total_in() - read, inflate.total_out() - written);
            self.input.consume(read as usize);
            if written > 0 || read == 0 {
                return Ok(written as usize);
            }
        }
    }
}

/// Linkers that compress in parallel write many frames, one after another.
struct Zstd {
    input: Option<BufReader<Stream>>,
    frame: Option<StreamingDecoder<BufReader<Stream>, FrameDecoder>>,
}

impl Read for Zstd {
    fn read(&mut self, output: &mut [u8]) -> std::io::Result<usize> {
        loop {
            if let Some(input) = self.input.take() {
                self.frame = Some(StreamingDecoder::new(input).map_err(std::io::Error::other)?);
            }
            let Some(frame) = &mut self.frame else {
                return Ok(0);
            };
            match frame.read(output)? {
                0 => self.input = self.frame.take().map(StreamingDecoder::into_inner),
                written => return Ok(written),
            }
        }
    }
}
