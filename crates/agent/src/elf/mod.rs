//! Reads the modules that the loader has mapped: their extent, build id and exported symbols.

pub mod find;
mod symbols;
mod unlocked;

pub use symbols::Symbol;

use core::ffi::{CStr, c_char, c_int, c_void};
use core::ops::Range;
use core::slice;
use core::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub const PT_LOAD: u32 = 1;
pub const PT_INTERP: u32 = 3;
const EXECUTABLE: u32 = 1;
const PT_NOTE: u32 = 4;
const PT_GNU_EH_FRAME: u32 = 0x6474_e550;

#[repr(C)]
struct ProgramHeader {
    kind: u32,
    flags: u32,
    offset: usize,
    address: usize,
    physical_address: usize,
    file_size: usize,
    memory_size: usize,
    alignment: usize,
}

/// A loaded module, laid out as the start of `struct dl_phdr_info`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Loaded {
    pub bias: usize,
    name: *const c_char,
    headers: *const ProgramHeader,
    header_count: u16,
    /// How many modules the process has loaded so far.
    pub loads: u64,
    /// How many it has unloaded.
    pub unloads: u64,
}

/// The public part of the loader's `struct link_map`.
#[repr(C)]
pub struct Link {
    bias: usize,
    name: *const c_char,
    dynamic: *const [usize; 2],
    next: Option<&'static Link>,
}

#[repr(C)]
struct Rendezvous {
    version: c_int,
    first: Option<&'static Link>,
}

unsafe extern "C" {
    static _r_debug: Rendezvous;
    static _DYNAMIC: [usize; 2];
    fn dl_iterate_phdr(
        visit: extern "C" fn(&Loaded, usize, *mut c_void) -> c_int,
        data: *mut c_void,
    ) -> c_int;
}

/// Shows each module to `visit`, under the loader's lock, until it returns false. A placed agent
/// takes no lock, and shows only those that are never unloaded.
pub fn each_loaded<F: FnMut(&Loaded) -> bool>(mut visit: F) {
    extern "C" fn call<F: FnMut(&Loaded) -> bool>(
        module: &Loaded,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: `visit` is the closure below, which outlives the iteration.
        c_int::from(!unsafe { (*visit.cast::<F>())(module) })
    }
    if cfg!(placed) {
        unlocked::lasting().all(|module| visit(&module));
        return;
    }
    // SAFETY: the callback matches the data.
    unsafe { dl_iterate_phdr(call::<F>, (&raw mut visit).cast()) };
}

impl Loaded {
    /// Describes a module from the address where its mapping starts.
    ///
    /// # Safety
    /// `start` must be the lowest address of the loaded module with that `bias` and `name`.
    unsafe fn at(start: usize, bias: usize, name: *const c_char) -> Option<Self> {
        const PAGE: usize = 4096;
        // SAFETY: a module's first page is readable, and the checks keep the headers within it.
        unsafe {
            if *(start as *const [u8; 4]) != *b"\x7fELF" {
                return None;
            }
            let offset = *((start + 32) as *const usize);
            let header_count = *((start + 56) as *const u16);
            let end = offset.checked_add(usize::from(header_count) * size_of::<ProgramHeader>())?;
            let headers = (start + offset) as *const ProgramHeader;
            (end <= PAGE).then_some(Self {
                bias,
                name,
                headers,
                header_count,
                loads: 0,
                unloads: 0,
            })
        }
    }

    fn headers(&self, kind: u32) -> impl Iterator<Item = &ProgramHeader> {
        // SAFETY: the loader keeps a module's program headers while it is loaded.
        let all = unsafe { slice::from_raw_parts(self.headers, self.header_count.into()) };
        all.iter().filter(move |header| header.kind == kind)
    }

    fn span(&self, header: &ProgramHeader) -> Range<usize> {
        let start = self.bias.wrapping_add(header.address);
        start..start.wrapping_add(header.memory_size)
    }

    /// The path given to the loader; empty for the executable.
    pub fn name(&self) -> &[u8] {
        if self.name.is_null() {
            return &[];
        }
        // SAFETY: the loader keeps the name while the module is loaded.
        unsafe { CStr::from_ptr(self.name).to_bytes() }
    }

    /// From the first byte of code to the last. The whole module would not do: the kernel leaves
    /// gaps between the loader's segments, and small libraries get mapped there.
    pub fn code(&self) -> Range<usize> {
        self.extent(EXECUTABLE)
    }

    /// Each segment of code, and its offset in the file.
    pub fn code_segments(&self) -> impl Iterator<Item = (Range<usize>, u64)> {
        let code = self
            .headers(PT_LOAD)
            .filter(|header| header.flags & EXECUTABLE != 0);
        code.map(|header| (self.span(header), header.offset as u64))
    }

    /// The span of the segments that have all of `flags`.
    pub fn extent(&self, flags: u32) -> Range<usize> {
        let spans = self
            .headers(PT_LOAD)
            .filter(|header| header.flags & flags == flags)
            .map(|header| self.span(header));
        spans
            .reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))
            .unwrap_or(0..0)
    }

    /// The bytes from `address` to the end of the readable segment that holds it.
    pub fn bytes_from(&self, address: usize) -> Option<&[u8]> {
        const READABLE: u32 = 4;
        let readable = self
            .headers(PT_LOAD)
            .filter(|header| header.flags & READABLE != 0);
        let segment = readable
            .map(|header| self.span(header))
            .find(|span| span.contains(&address))?;
        // SAFETY: the segment is mapped and readable while the module is loaded.
        Some(unsafe { slice::from_raw_parts(address as *const u8, segment.end - address) })
    }

    /// The words of its initialised variables. Some are read-only once it is relocated.
    pub fn data(&self) -> impl Iterator<Item = &[AtomicUsize]> {
        const WRITABLE: u32 = 2;
        let segments = self.headers(PT_LOAD);
        segments
            .filter(|header| header.flags & WRITABLE != 0)
            .map(|header| {
                let start = self.span(header).start;
                let words = ((start + header.file_size) / 8).saturating_sub(start.div_ceil(8));
                // SAFETY: the segment is mapped while the module is loaded, and others may write to it.
                unsafe {
                    slice::from_raw_parts(start.next_multiple_of(8) as *const AtomicUsize, words)
                }
            })
    }

    /// The bytes from the start of `.eh_frame_hdr`.
    pub fn unwind_index(&self) -> Option<&[u8]> {
        match self.headers(PT_GNU_EH_FRAME).next() {
            Some(header) => self.bytes_from(self.span(header).start),
            None if cfg!(placed) => unlocked::given_unwind_index(self),
            None => None,
        }
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        const GNU_BUILD_ID: usize = 3;
        self.headers(PT_NOTE).find_map(|header| {
            let mut notes = self
                .bytes_from(self.span(header).start)?
                .get(..header.memory_size)?;
            let padded = |size: usize| size.next_multiple_of(header.alignment.clamp(4, 8));
            loop {
                let field =
                    |at: usize| Some(u32::from_le_bytes(*notes.get(at..)?.first_chunk()?) as usize);
                let (name_size, size, kind) = (field(0)?, field(4)?, field(8)?);
                let start = padded(12 + name_size);
                if kind == GNU_BUILD_ID && notes.get(12..12 + name_size)? == b"GNU\0" {
                    return notes.get(start..start + size);
                }
                notes = notes.get(padded(start + size)..)?;
            }
        })
    }
}

/// The modules in the order in which the loader searches them for a symbol. A placed agent sees
/// only those that are never unloaded.
pub fn links() -> impl Iterator<Item = &'static Link> {
    let (first, count) = match cfg!(placed) {
        true => unlocked::lasting_links(),
        // SAFETY: the loader sets the list up before any module's code runs.
        false => (unsafe { _r_debug.first }, usize::MAX),
    };
    core::iter::successors(first, |link| link.next).take(count)
}

/// The modules that the process started with, which are never unloaded. The first call counts them.
pub fn first_links() -> impl Iterator<Item = &'static Link> {
    static COUNT: AtomicUsize = AtomicUsize::new(0);
    if COUNT.load(Relaxed) == 0 {
        COUNT.store(links().count(), Relaxed);
    }
    links().take(COUNT.load(Relaxed))
}

impl Link {
    pub fn is_glibc(&self) -> bool {
        self.symbol(c"gnu_get_libc_version").is_some()
    }

    pub fn is(&self, module: &Loaded) -> bool {
        self.bias == module.bias
    }

    pub fn is_agent(&self) -> bool {
        self.dynamic == &raw const _DYNAMIC
    }

    pub fn name(&self) -> &'static CStr {
        // SAFETY: the loader gives every module a name, and keeps it.
        unsafe { CStr::from_ptr(self.name) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_what_the_loader_bound() {
        unsafe extern "C" {
            fn getpid() -> i32;
        }
        let found = links().find_map(|link| link.symbol(c"getpid"));
        assert_eq!(found, Some(getpid as *const () as usize));
        assert_eq!(
            links().find_map(|link| link.symbol(c"no_such_symbol")),
            None
        );
    }

    /// Reads the notes and unwind tables of a copy of libgcc's readable segments.
    #[test]
    fn fuzz_loaded_modules() {
        let mut found = None;
        each_loaded(|module| {
            found = Some(*module).filter(|module| module.name().ends_with(b"/libgcc_s.so.1"));
            found.is_none()
        });
        let real = found.unwrap();
        let mut whole = vec![0; real.extent(0).end - real.bias];
        for segment in real
            .headers(PT_LOAD)
            .filter(|segment| segment.flags & 2 == 0)
        {
            let bytes = real.bytes_from(real.span(segment).start).unwrap();
            whole[segment.address..][..bytes.len()].copy_from_slice(bytes);
        }
        let tables = real.unwind_index().unwrap().as_ptr().addr();
        let tables =
            tables - real.bias..tables - real.bias + real.bytes_from(tables).unwrap().len();
        let notes = real.headers(PT_NOTE).next().unwrap();
        let parts = [
            notes.address..notes.address + notes.memory_size,
            tables.start..tables.start + 16,
        ];
        ptally_fuzz::run(200, |random| {
            let mut copy = whole.clone();
            copy[tables.clone()]
                .chunks_mut(1 << (7 + random.below(6)))
                .skip(1)
                .for_each(|part| random.damage(part));
            if random.one_in(4) {
                let part = random.pick(&parts).clone();
                random.damage(&mut copy[part]);
            }
            let module = Loaded {
                bias: copy.as_ptr() as usize,
                ..real
            };
            module.build_id();
            for address in module.code().skip(1).step_by(199) {
                let rule = crate::unwind::dwarf::rule_at(&module, address);
                if address % 16 == 0 {
                    crate::unwind::guess::complete(&module, address, rule);
                }
            }
        });
    }
}
