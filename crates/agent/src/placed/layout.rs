//! What ptally and an agent that it places tell each other.

/// Plain numbers with no padding, which pass between processes as bytes.
macro_rules! plain {
    ($($name:ident)*) => {$(
        impl $name {
            /// As it lies in memory.
            pub fn bytes(&self) -> &[u8] {
                // SAFETY: the type is whole words, all of which are initialised.
                unsafe { core::slice::from_raw_parts(core::ptr::from_ref(self).cast(), size_of::<Self>()) }
            }

            /// The value at the start of `bytes`.
            pub fn read(bytes: &[u8]) -> Option<Self> {
                let bytes = bytes.get(..size_of::<Self>())?;
                // SAFETY: there are enough bytes, and any are valid.
                Some(unsafe { bytes.as_ptr().cast::<Self>().read_unaligned() })
            }
        }
    )*};
}
plain!(Orders Remains Patch);

/// Starts [`Remains`], and what the bootstrap leaves.
pub const MAGIC: u64 = u64::from_le_bytes(*b"ptallyP1");
/// The most patches that a journal holds. It is a count, followed by that many [`Patch`]es.
pub const MOST_PATCHES: usize = 512;

/// In place of the function that tells the usable size of a built-in allocator's blocks: it has none.
pub const UNMEASURED: u64 = 2;
/// The room for stubs that a preloaded agent maps near a module.
pub const ISLAND_BYTES: usize = 64 << 10;
/// A module that imports none of these has no allocator built in. jemalloc, mimalloc and tcmalloc
/// need the first, and Rust's standard library the second.
pub const SIGNS_OF_ALLOCATOR: [&core::ffi::CStr; 2] = [c"madvise", c"__xpg_strerror_r"];

/// Where [`ptally_wire::Header::placing`] stands.
pub mod stage {
    /// The agent has mapped the ring, and waits.
    pub const MAPPED: u32 = 1;
    /// The hooks are in place.
    pub const PATCHED: u32 = 2;
    /// The agent has seen the recording end, and has given its memory back.
    pub const LEFT: u32 = 3;
}

/// The start of the file that the bootstrap makes and ptally fills. The rest of the file lies as it
/// will in memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Orders {
    /// Written last, and not 0.
    pub is_ready: u64,
    /// Where the bootstrap maps the file.
    pub address: u64,
    /// How much of it; 0 if an earlier recording has left the agent there.
    pub length: u64,
    /// [`Entry::Start`].
    pub start: u64,
    /// For later recordings, by any version.
    pub remains: Remains,
    /// The image's ELF header.
    pub image: u64,
    /// Where the writable part starts.
    pub data: u64,
    /// Where the part of that starts which is not in the file.
    pub zeroes: u64,
    /// Where the ring starts.
    pub ring: u64,
    /// The room for it.
    pub ring_bytes: u64,
    /// Its slots.
    pub capacity: u64,
    /// The address, size and offset of further parts, mapped within a jump of the patched code.
    pub islands: [[u64; 3]; 8],
    /// The program's [`crate::seccomp::Syscalls`] that are forbidden.
    pub forbidden: u64,
    /// The executable's ELF header.
    pub executable: u64,
    /// What was added to its addresses.
    pub executable_bias: u64,
    /// The address and size of an `.eh_frame_hdr` that ptally made for it, if it has none.
    pub unwind_index: [u64; 2],
    /// The loader's `r_debug`, or 0 in a static program.
    pub rendezvous: u64,
    /// How many modules at the start of its list are never unloaded.
    pub lasting_modules: u64,
    /// An address in the allocator's code.
    pub allocator: u64,
    /// One in the C library's.
    pub libc: u64,
    /// 1 for glibc and 0 for musl.
    pub is_glibc: u64,
    /// 1 if the allocator is glibc's.
    pub has_glibc_chunks: u64,
    /// Or else its `malloc_usable_size`, if it has one.
    pub usable_size: u64,
    /// The size of a page.
    pub page_size: u64,
    /// The end of the first thread's stack.
    pub first_stack: u64,
    /// 1 if the program has yet to run its first instruction.
    pub is_new: u64,
}

/// How to find what an agent has left in a process. It never changes, nor does its offset.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Remains {
    /// [`MAGIC`].
    pub magic: u64,
    /// A hash of the image. Only the same one can be used again.
    pub build: u64,
    /// The agent's journal.
    pub journal: u64,
    /// Its ring's [`ptally_wire::Header::state`].
    pub state: u64,
    /// Its ring's [`ptally_wire::Header::recorder_lock`].
    pub recorder_lock: u64,
}

/// A few bytes of the program's code that lead to a hook.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(C)]
pub struct Patch {
    /// Where.
    pub address: u64,
    /// The bytes that were there.
    pub old: [u8; 8],
    /// The bytes that take their place.
    pub new: [u8; 8],
    /// How many of each count.
    pub length: u32,
    /// 1 if it lies in padding. It is never undone, since a thread may be about to run it.
    pub is_padding: u32,
}

impl Patch {
    /// The address of eight bytes that hold the patch, and that processors store and fetch at once.
    pub fn word(&self) -> Option<u64> {
        let end = self.address.checked_add(self.length.into())?;
        let starts = [self.address & !7, self.address.min(self.address & !15 | 8)];
        (starts.into_iter()).find(|&start| end - start <= 8)
    }

    /// The bytes at [`Self::word`], given as `word`, with `bytes` in the patch's place.
    pub fn merge(&self, mut word: [u8; 8], bytes: &[u8; 8]) -> [u8; 8] {
        let offset = self.word().map_or(0, |start| self.address - start) as usize;
        let places = word.iter_mut().skip(offset).take(self.length as usize);
        places.zip(bytes).for_each(|(place, byte)| *place = *byte);
        word
    }
}

/// The addresses that the image's ELF entry point lists, in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Entry {
    /// What the bootstrap calls.
    Start,
    /// The journal.
    Journal,
    /// Takes `malloc`'s argument, one more and a description, where the function calls no other
    /// hook. That is four words: the original function, its twin for [`Effect::New`], the measure
    /// of a built-in allocator's blocks or 0, and a [`Hook`].
    Leaf,
    /// The same, where it may.
    Malloc,
    /// Takes `calloc`'s arguments and a description.
    Calloc,
    /// Takes `realloc`'s arguments and a description.
    Realloc,
    /// Takes a block, two more arguments and the original function.
    Free,
    /// Takes any arguments, and in a scratch register a description.
    General,
}

/// What a hooked function does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Effect {
    /// Returns a new block, or 0.
    Allocate,
    /// The same, as the slow way of a jemalloc whose quick way may be inlined. Only the blocks count
    /// that are too large to be freed the quick way.
    AllocateLarge,
    /// Returns a new block, or throws. No unwinder knows a placed agent's frames, so its twin that
    /// does not throw is called in its stead, and it is jumped to only if that fails.
    New,
    /// Stores a new block at the address that is passed as the block, and returns an error number.
    AllocateInto,
    /// Returns a new block that a string fills, or 0.
    Duplicate,
    /// Moves the block, and returns the new one or 0.
    Reallocate,
    /// Frees the block.
    Release,
    /// `mmap`.
    Map,
    /// `munmap`.
    Unmap,
    /// `mremap`.
    Remap,
    /// `dlclose`.
    Unload,
    /// `_exit`.
    Exit,
    /// `prctl`.
    Prctl,
    /// `syscall`.
    Syscall,
}

/// A function's effect, and which of its arguments, from 0, tell the details.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Hook {
    /// What it does.
    pub effect: Effect,
    /// How many arguments it takes.
    pub arguments: u8,
    /// The block.
    pub block: u8,
    /// The size.
    pub size: u8,
    /// What the size is multiplied by.
    pub count: u8,
}

impl Hook {
    /// Stands for an argument that the function does not have.
    pub const NONE: u8 = u8::MAX;

    /// As it lies in memory.
    pub fn bytes(self) -> [u8; 5] {
        [
            self.effect as u8,
            self.arguments,
            self.block,
            self.size,
            self.count,
        ]
    }

    /// The fastest entry that serves it.
    pub fn entry(self, calls_no_hook: bool) -> Entry {
        const NONE: u8 = Hook::NONE;
        match (
            self.effect,
            self.arguments,
            self.block,
            self.size,
            self.count,
        ) {
            (Effect::Allocate, ..=2, _, 0, NONE) if calls_no_hook => Entry::Leaf,
            (Effect::Allocate, ..=2, _, 0, NONE) => Entry::Malloc,
            (Effect::Allocate, 2, _, 1, 0) => Entry::Calloc,
            (Effect::Reallocate, 2, 0, 1, NONE) => Entry::Realloc,
            (Effect::Release, ..=3, 0, ..) => Entry::Free,
            _ => Entry::General,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_patch_is_one_store_unless_it_crosses_sixteen_bytes() {
        let patch = |address| Patch {
            address,
            length: 5,
            ..Patch::default()
        };
        let words = [32, 35, 36, 39, 43, 44].map(|address| patch(address).word());
        assert_eq!(
            words,
            [Some(32), Some(32), Some(36), Some(39), Some(40), None]
        );
        assert_eq!(patch(34).merge([9; 8], &[1; 8]), [9, 9, 1, 1, 1, 1, 1, 9]);
    }
}
