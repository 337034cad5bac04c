//! The source frames of one stack, and telling the recorder of each before a stack uses it.

use crate::ring::DROPPED;
use crate::session::Session;
use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::{Acquire, Release};
use ptally_frames::{Names, mix};
use ptally_wire::{Event, IS_SOURCE, MAX_FRAMES, Source, SourceFrame};

/// By the hash of a key: the id of a frame that was sent, and that id XOR the hash. Two threads
/// that write at once leave a pair that fits no key.
#[unsafe(link_section = ".bss.large")]
static SENT: [[AtomicU64; 2]; 4096] = [const { [const { AtomicU64::new(0) }; 2] }; _];

/// All zeroes is empty.
pub struct Frames {
    pub count: usize,
    /// Their callers are missing.
    pub is_cut: bool,
    /// The recorder has missed one of them.
    pub was_dropped: bool,
    names: Names,
    /// Leaf first: each one's id, and how many native frames come before it from the root.
    pub list: [(u64, usize); MAX_FRAMES],
}

impl Frames {
    /// Brings the frames that two runtimes have added into one order, keeping that of each.
    pub fn interleave(&mut self) {
        let list = self.list.get_mut(..self.count).unwrap_or_default();
        for mut index in 1..list.len() {
            while index > 0 && list[index - 1].1 < list[index].1 {
                list.swap(index - 1, index);
                index -= 1;
            }
        }
    }
}

/// Takes the source frames of a stack, leaf first.
pub struct Found<'a> {
    session: Session,
    /// Changes when the recorder may no longer know what it was told.
    epoch: u64,
    frames: &'a mut Frames,
}

impl<'a> Found<'a> {
    pub fn new(frames: &'a mut Frames, session: Session, epoch: u64) -> Self {
        (frames.count, frames.is_cut, frames.was_dropped) = (0, false, false);
        Self {
            session,
            epoch,
            frames,
        }
    }

    /// Adds a frame that the native frame `native` runs, counted from the root. With `None`, that
    /// lies beyond a truncated stack.
    ///
    /// Equal keys must mean equal frames. For a new key, `describe` fills in the names and gives
    /// the rest, or `None` to leave the frame out.
    pub fn add(
        &mut self,
        native: Option<usize>,
        key: u64,
        describe: impl FnOnce(&mut Names) -> Option<Source>,
    ) {
        if self.frames.count >= MAX_FRAMES {
            return self.cut();
        }
        let hash = mix(mix(0, self.epoch), key);
        let [known, check] = &SENT[hash as usize % SENT.len()];
        let mut id = known.load(Acquire);
        if id ^ check.load(Acquire) != hash || id == 0 {
            let Some(new) = describe(&mut self.frames.names).and_then(|source| self.send(source))
            else {
                return;
            };
            id = new;
            known.store(id, Release);
            check.store(id ^ hash, Release);
        }
        self.frames.list[self.frames.count] = (id, native.map_or(0, |index| index + 1));
        self.frames.count += 1;
    }

    /// Notes that the frames so far have callers that will not be added.
    pub fn cut(&mut self) {
        self.frames.is_cut = true;
    }

    /// The id depends only on what the frame says, so code that is made over and over adds no more.
    #[inline(never)]
    fn send(&mut self, source: Source) -> Option<u64> {
        let Names { function, file } = &self.frames.names;
        let (function, file) = (function.as_bytes(), file.as_bytes());
        let hash_text = |hash, text: &[u8]| {
            let word =
                |bytes: &[u8]| (bytes.iter()).fold(0, |word, &byte| word << 8 | u64::from(byte));
            (text.chunks(8).map(word)).fold(mix(hash, text.len() as u64), mix)
        };
        let id = hash_text(hash_text(mix(0, source.to_word()), function), file) | IS_SOURCE;
        let end = self.session.send(Event::Source(SourceFrame {
            image: self.session.image,
            id,
            function,
            file,
            source,
        }));
        self.frames.was_dropped |= end == DROPPED;
        (end != DROPPED).then_some(id)
    }
}
