//! A loaded module's table of dynamic symbols.

use super::Link;
use core::ffi::{CStr, c_char};
use core::sync::atomic::{AtomicUsize, Ordering::Acquire, Ordering::Release};
use core::{ptr, slice};

const DT_HASH: usize = 4;
const DT_STRTAB: usize = 5;
const DT_SYMTAB: usize = 6;
const DT_GNU_HASH: usize = 0x6fff_fef5;
const DT_VERSYM: usize = 0x6fff_fff0;
const FUNCTION: u8 = 2;
const INDIRECT_FUNCTION: u8 = 10;

/// All zeroes is the null symbol.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Symbol {
    name: u32,
    info: u8,
    other: u8,
    section: u16,
    value: usize,
    size: usize,
}

impl Symbol {
    fn kind(&self) -> u8 {
        self.info & 15
    }
}

impl Link {
    fn entry(&self, tag: usize) -> Option<&'static [usize; 2]> {
        if self.dynamic.is_null() {
            return None;
        }
        // SAFETY: the dynamic section is mapped and ends with a zero tag.
        let entries = (0..).map(|i| unsafe { &*self.dynamic.add(i) });
        entries
            .take_while(|entry| entry[0] != 0)
            .find(|entry| entry[0] == tag)
    }

    fn table(&self, tag: usize) -> Option<usize> {
        let [_, address] = *self.entry(tag)?;
        // The loader relocates these entries unless the section is read-only, as in the vdso.
        Some(if address < self.bias {
            address.wrapping_add(self.bias)
        } else {
            address
        })
    }

    /// Shows `accept` the index of each definition of `name`, until it returns true.
    fn search(&self, name: &CStr, mut accept: impl FnMut(usize) -> bool) -> Option<&Symbol> {
        let (strings, symbols) = (
            self.table(DT_STRTAB)?,
            self.table(DT_SYMTAB)? as *const Symbol,
        );
        // SAFETY: the loader has itself searched these tables; indices come from their chains.
        unsafe {
            let mut matches = |index: usize| {
                let symbol = &*symbols.add(index);
                symbol.section != 0
                    && CStr::from_ptr((strings + symbol.name as usize) as *const c_char) == name
                    && accept(index)
            };
            let index = match self.table(DT_GNU_HASH) {
                Some(table) => search_gnu_hash(table as *const u32, name, matches)?,
                None => (0..self.symbols()?.len()).find(|&index| matches(index))?,
            };
            Some(&*symbols.add(index))
        }
    }

    fn default_version(&self, name: &CStr) -> Option<&Symbol> {
        const HIDDEN_VERSION: u16 = 0x8000;
        self.search(name, |index| {
            // SAFETY: that table has an entry for each symbol.
            let version = |table| unsafe { *(table as *const u16).add(index) };
            self.table(DT_VERSYM)
                .is_none_or(|table| version(table) & HIDDEN_VERSION == 0)
        })
    }

    /// The address of the default version of an exported symbol.
    ///
    /// This stands in for `dlsym`, which may allocate and which changes what `dlerror` returns.
    pub fn symbol(&self, name: &CStr) -> Option<usize> {
        let symbol = self.default_version(name)?;
        let address = self.bias.wrapping_add(symbol.value);
        if symbol.kind() == INDIRECT_FUNCTION {
            // SAFETY: such a symbol is a function that returns the address.
            let resolver =
                unsafe { core::mem::transmute::<usize, extern "C" fn(u64) -> usize>(address) };
            return Some(resolver(0));
        }
        Some(address)
    }

    /// The addresses that an exported object or function takes.
    pub fn symbol_extent(&self, name: &CStr) -> Option<core::ops::Range<usize>> {
        let symbol = self.default_version(name)?;
        let start = self.bias.wrapping_add(symbol.value);
        Some(start..start.wrapping_add(symbol.size))
    }

    /// The whole table, as the file has it.
    pub fn symbols(&self) -> Option<&'static [Symbol]> {
        // SAFETY: the hash tables are the loader's own, and tell how many symbols there are.
        unsafe {
            let count = match self.table(DT_HASH) {
                Some(table) => *(table as *const u32).add(1) as usize,
                None => count_gnu_hash(self.table(DT_GNU_HASH)? as *const u32),
            };
            let first = self.table(DT_SYMTAB)? as *const Symbol;
            Some(slice::from_raw_parts(first, count))
        }
    }

    /// The name and address of each function that the module exports.
    pub fn functions(&self) -> impl Iterator<Item = (&'static CStr, usize)> {
        let strings = self.table(DT_STRTAB);
        let all = self.symbols().unwrap_or_default().iter();
        all.filter(|symbol| symbol.section != 0 && symbol.kind() == FUNCTION)
            .filter_map(move |symbol| {
                // SAFETY: the name is in the module's table of strings.
                let name = unsafe { CStr::from_ptr((strings? + symbol.name as usize) as *const _) };
                Some((name, self.bias.wrapping_add(symbol.value)))
            })
    }

    /// The names that the module expects of others.
    pub fn imports(&self) -> impl Iterator<Item = &'static CStr> {
        // SAFETY: a GNU hash table tells how many symbols it leaves out, and those come first. The
        // names are in the module's table of strings.
        unsafe {
            let unhashed = |(hash, first)| {
                slice::from_raw_parts(
                    first as *const Symbol,
                    *(hash as *const u32).add(1) as usize,
                )
            };
            let tables = self.table(DT_GNU_HASH).zip(self.table(DT_SYMTAB));
            let (all, strings) = (
                tables.map(unhashed).or_else(|| self.symbols()),
                self.table(DT_STRTAB),
            );
            let undefined = all
                .unwrap_or_default()
                .iter()
                .filter(|symbol| symbol.section == 0);
            undefined.filter_map(move |it| {
                Some(CStr::from_ptr((strings? + it.name as usize) as *const _))
            })
        }
    }

    /// Makes `name` lead to the function at `address` in `copy`, a copy of [`Self::symbols`].
    /// Older versions that are other functions stay as they are.
    pub fn redefine(&self, copy: &mut [Symbol], name: &CStr, address: usize) {
        let Some(default) = self.default_version(name) else {
            return;
        };
        self.search(name, |index| {
            if let Some(symbol) = copy.get_mut(index).filter(|it| it.value == default.value) {
                symbol.info = symbol.info & !15 | FUNCTION;
                symbol.value = address.wrapping_sub(self.bias);
            }
            false
        });
    }

    /// Has the loader look names up in `copy` from now on, and keeps in `entry` what it needs for
    /// that. Does nothing if it was done before, or if this loader keeps its tables in another way.
    ///
    /// The loader reaches the table through `l_info`, an array of pointers to the dynamic section's
    /// entries that follows the public part of its `link_map`. Unlike the table, that is writable.
    pub fn replace_symbols(&self, copy: &'static [Symbol], entry: &'static mut [usize; 2]) {
        /// The pointer has always been the 15th word, and the structure has over a hundred.
        const WORDS_SEARCHED: usize = 32;
        let (Some(old), Some(table)) = (self.entry(DT_SYMTAB), self.table(DT_SYMTAB)) else {
            return;
        };
        let shift = copy.as_ptr().expose_provenance().wrapping_sub(table);
        *entry = [DT_SYMTAB, old[1].wrapping_add(shift)];
        let start = ptr::from_ref(self).expose_provenance() as *const AtomicUsize;
        // SAFETY: these words are within the `link_map`. Either table is whole for a thread that
        // is looking a name up meanwhile.
        let words = unsafe { slice::from_raw_parts(start, WORDS_SEARCHED) };
        if let Some(pointer) = (words.iter()).find(|word| word.load(Acquire) == old.as_ptr().addr())
        {
            pointer.store(entry.as_ptr().expose_provenance(), Release);
        }
    }
}

/// The number of symbols, which end where the last chain does.
///
/// # Safety
/// `table` must be a loaded module's `DT_GNU_HASH`.
unsafe fn count_gnu_hash(table: *const u32) -> usize {
    // SAFETY: every index comes from the table's own header and chains.
    let word = |index: usize| unsafe { *table.add(index) } as usize;
    let (buckets, first_symbol) = (4 + 2 * word(2), word(1));
    let chains = buckets + word(0);
    match (buckets..chains).map(word).max() {
        Some(mut last) if last >= first_symbol => {
            while word(chains + last - first_symbol) & 1 == 0 {
                last += 1;
            }
            last + 1
        }
        _ => first_symbol,
    }
}

/// # Safety
/// `table` must be a loaded module's `DT_GNU_HASH`.
unsafe fn search_gnu_hash(
    table: *const u32,
    name: &CStr,
    mut matches: impl FnMut(usize) -> bool,
) -> Option<usize> {
    let hash = name.to_bytes().iter().fold(5381_u32, |hash, &c| {
        hash.wrapping_mul(33).wrapping_add(c.into())
    });
    // SAFETY: every index comes from the table's own header and chains.
    let word = |index: usize| unsafe { *table.add(index) };
    let (bucket_count, first_symbol) = (word(0), word(1) as usize);
    let buckets = 4 + 2 * word(2) as usize;
    let mut index = word(buckets + hash.checked_rem(bucket_count)? as usize) as usize;
    if index == 0 {
        return None;
    }
    loop {
        let chained = word(buckets + bucket_count as usize + index.checked_sub(first_symbol)?);
        if chained | 1 == hash | 1 && matches(index) {
            return Some(index);
        }
        if chained & 1 != 0 {
            return None;
        }
        index += 1;
    }
}
