//! The two ways to see a thread's stack: as a copy, or in place while the thread is stopped.

/// Words of a thread's stack.
pub trait Memory {
    /// The word at `address`, if it can be had.
    fn word(&mut self, address: u64) -> Option<u64>;
}

/// A copy of the top of a stack.
#[derive(Clone, Copy, Debug)]
pub struct CopiedStack<'a> {
    /// The address of the first byte.
    pub start: u64,
    /// The bytes.
    pub bytes: &'a [u8],
}

impl Memory for CopiedStack<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        let offset = usize::try_from(address.checked_sub(self.start)?).ok()?;
        Some(u64::from_ne_bytes(
            *self.bytes.get(offset..)?.first_chunk()?,
        ))
    }
}

/// The stack of a stopped thread, fetched a few pages at a time: most stacks take one read.
pub struct LiveStack<Read> {
    read: Read,
    start: u64,
    filled: usize,
    window: Vec<u8>,
}

const PAGE_BYTES: u64 = 4096;
const WINDOW_BYTES: usize = 3 * PAGE_BYTES as usize;
/// A frame's saved registers lie below its return address, which is asked for first.
const LOOK_BACK_BYTES: u64 = 256;

impl<Read: FnMut(u64, &mut [u8]) -> usize> LiveStack<Read> {
    /// `read` fills as much of a buffer as it can from an address, and returns how much that is.
    pub fn new(read: Read) -> Self {
        Self {
            read,
            start: 0,
            filled: 0,
            window: vec![0; WINDOW_BYTES],
        }
    }

    fn fetched(&self, address: u64) -> Option<u64> {
        let (start, bytes) = (self.start, &self.window[..self.filled]);
        CopiedStack { start, bytes }.word(address)
    }
}

impl<Read: FnMut(u64, &mut [u8]) -> usize> Memory for LiveStack<Read> {
    fn word(&mut self, address: u64) -> Option<u64> {
        self.fetched(address).or_else(|| {
            let in_page = address % PAGE_BYTES;
            self.start = address - in_page.min(LOOK_BACK_BYTES);
            let length = WINDOW_BYTES - (self.start % PAGE_BYTES) as usize;
            self.filled = (self.read)(self.start, &mut self.window[..length]);
            self.fetched(address)
        })
    }
}
