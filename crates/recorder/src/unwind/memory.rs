//! The two ways to see a thread's stack: as a copy, or in place while the thread is stopped.

/// Words of a thread's stack.
pub trait Memory {
    /// The word at `address`, if it can be had.
    fn word(&mut self, address: u64) -> Option<u64>;
}

impl Memory for ptally_runtimes::frames::Thread<'_> {
    fn word(&mut self, address: u64) -> Option<u64> {
        (self.stack)(address)
    }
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

/// The stack of a stopped thread, fetched in bulk: most stacks take one read.
pub struct LiveStack<'a, Read> {
    read: Read,
    start: u64,
    filled: usize,
    window: &'a mut Vec<u8>,
}

const PAGE_BYTES: u64 = 4096;
/// Each page costs, so the first read is short; a stack that outgrows it gets long ones.
const FIRST_READ_BYTES: usize = 3072;
const WINDOW_BYTES: usize = 4 * PAGE_BYTES as usize;
/// A frame's saved registers lie below its return address, which is asked for first.
const LOOK_BACK_BYTES: u64 = 256;

impl<'a, Read: FnMut(u64, &mut [u8]) -> usize> LiveStack<'a, Read> {
    /// `read` fills as much of a buffer as it can from an address, and returns how much that is.
    /// `window` is room that is kept from one stack to the next.
    pub fn new(read: Read, window: &'a mut Vec<u8>) -> Self {
        window.resize(WINDOW_BYTES, 0);
        Self {
            read,
            start: 0,
            filled: 0,
            window,
        }
    }

    fn fetched(&self, address: u64) -> Option<u64> {
        let (start, bytes) = (self.start, &self.window[..self.filled]);
        CopiedStack { start, bytes }.word(address)
    }
}

impl<Read: FnMut(u64, &mut [u8]) -> usize> Memory for LiveStack<'_, Read> {
    fn word(&mut self, address: u64) -> Option<u64> {
        self.fetched(address).or_else(|| {
            let in_page = address % PAGE_BYTES;
            self.start = address - in_page.min(LOOK_BACK_BYTES);
            let length = if self.filled == 0 {
                FIRST_READ_BYTES
            } else {
                WINDOW_BYTES
            };
            self.filled = (self.read)(self.start, &mut self.window[..length]);
            self.fetched(address)
        })
    }
}
