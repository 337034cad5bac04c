//! DWARF call frame information: `.eh_frame` and `.debug_frame`.

use super::rule::{Cfa, Expression, Row, Rule, Saved};
use gimli::{
    BaseAddresses, CfaRule, CieOrFde, DebugFrame, EhFrame, EhFrameHdr, EndianSlice, LittleEndian,
    RegisterRule, UnwindContext, UnwindExpression, UnwindSection,
};
use ptally_binary::Module;
use ptally_os::Registers;
use std::borrow::Cow;
use std::cell::RefCell;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

const ADDRESS_BYTES: u8 = 8;
const VENDOR: gimli::Vendor = if cfg!(target_arch = "aarch64") {
    gimli::Vendor::AArch64
} else {
    gimli::Vendor::Default
};

/// One section of call frame information, and a way to find a function in it.
pub(super) struct CallFrames {
    bytes: Vec<u8>,
    bases: BaseAddresses,
    is_debug_frame: bool,
    index: Index,
}

/// A function's entry: a section that holds it, and where.
struct Entry<'a> {
    bytes: Cow<'a, [u8]>,
    bases: BaseAddresses,
    offset: usize,
}

/// The address and the bytes of the common entry that was read last. Most functions share one.
type Common = (u64, Vec<u8>);

enum Index {
    /// The linker's `.eh_frame_hdr`.
    Header(Vec<u8>),
    /// The same for a large section, whose entries are left in the file until they are needed.
    HeaderAlone(Vec<u8>, RefCell<Common>),
    /// Each function's first address and the offset of its entry, in order. Static programs and
    /// `.debug_frame` have no header.
    Built(Vec<(u64, usize)>),
}

/// If `module` has no `.eh_frame_hdr`, what that would hold: each function's address and that of
/// its entry in `.eh_frame`, in order.
#[cfg(target_os = "linux")]
pub(crate) fn function_entries(module: &Module) -> Vec<(u64, u64)> {
    if module.file().section(".eh_frame_hdr").is_some() {
        return Vec::new();
    }
    let start = module
        .file()
        .section(".eh_frame")
        .map_or(0, |section| section.address);
    match CallFrames::eh_frame(module).map(|frames| frames.index) {
        Some(Index::Built(functions)) => (functions.into_iter())
            .map(|(function, offset)| (function, start.wrapping_add(offset as u64)))
            .collect(),
        _ => Vec::new(),
    }
}

impl CallFrames {
    pub fn eh_frame(module: &Module) -> Option<Self> {
        /// A run needs few entries of a section that is larger.
        const MOST_READ_WHOLE: u64 = 64 << 10;
        let (file, is_debug_frame) = (module.file(), false);
        let section = (file.section(".eh_frame")).or_else(|| file.section("__eh_frame"))?;
        let mut bases = BaseAddresses::default().set_eh_frame(section.address);
        let header = module.section(".eh_frame_hdr").and_then(|header| {
            bases = bases.clone().set_eh_frame_hdr(header.address);
            let parsed = EhFrameHdr::new(&header.bytes, LittleEndian).parse(&bases, ADDRESS_BYTES);
            parsed.ok()?.table()?;
            Some(header.bytes)
        });
        let (index, bytes) = match header {
            Some(header) if section.size > MOST_READ_WHOLE => {
                (Index::HeaderAlone(header, RefCell::default()), Vec::new())
            }
            Some(header) => (Index::Header(header), file.bytes(section).ok()?),
            None => {
                let bytes = file.bytes(section).ok()?;
                (build_index(&as_eh_frame(&bytes), &bases), bytes)
            }
        };
        Some(Self {
            bytes,
            bases,
            is_debug_frame,
            index,
        })
    }

    pub fn debug_frame(module: &Module) -> Option<Self> {
        let (bytes, bases) = (
            module.section(".debug_frame")?.bytes,
            BaseAddresses::default(),
        );
        Some(Self {
            index: build_index(&as_debug_frame(&bytes), &bases),
            bytes,
            bases,
            is_debug_frame: true,
        })
    }

    /// The rule at `address` and the end of its function, unless no entry covers it.
    pub fn rule(&self, module: &Module, address: u64) -> Option<(Rule, u64)> {
        let Entry {
            bytes,
            bases,
            offset,
        } = self.entry_for(module, address)?;
        if self.is_debug_frame {
            read_rule(&as_debug_frame(&bytes), &bases, offset, address)
        } else {
            read_rule(&as_eh_frame(&bytes), &bases, offset, address)
        }
    }

    /// The addresses of the function that `.eh_frame` has at `address`.
    #[cfg(target_arch = "x86_64")]
    pub fn function(&self, module: &Module, address: u64) -> Option<std::ops::Range<u64>> {
        let Entry {
            bytes,
            bases,
            offset,
        } = self.entry_for(module, address)?;
        let section = as_eh_frame(&bytes);
        let entry = section.fde_from_offset(&bases, offset.into(), EhFrame::cie_from_offset);
        let entry = entry.ok().filter(|entry| entry.contains(address))?;
        Some(entry.initial_address()..entry.end_address())
    }

    /// The last entry that begins at or below `address`.
    fn entry_for(&self, module: &Module, address: u64) -> Option<Entry<'_>> {
        let offset = match &self.index {
            Index::Header(bytes) | Index::HeaderAlone(bytes, _) => {
                let header = EhFrameHdr::new(bytes, LittleEndian)
                    .parse(&self.bases, ADDRESS_BYTES)
                    .ok()?;
                let entry = header
                    .table()?
                    .lookup(address, &self.bases)
                    .ok()?
                    .direct()
                    .ok()?;
                if let Index::HeaderAlone(_, common) = &self.index {
                    return entry_from_file(module, entry, &mut common.borrow_mut());
                }
                entry.checked_sub(header.eh_frame_ptr().direct().ok()?)? as usize
            }
            Index::Built(functions) => {
                let after = functions.partition_point(|&(start, _)| start <= address);
                functions[after.checked_sub(1)?].1
            }
        };
        Some(Entry {
            bytes: Cow::Borrowed(&self.bytes),
            bases: self.bases.clone(),
            offset,
        })
    }
}

/// The entry of `.eh_frame` at `address`, which starts with its length.
fn read_entry(module: &Module, address: u64) -> Option<Vec<u8>> {
    const USUAL_BYTES: u64 = 256;
    const MOST_BYTES: u64 = 16 << 20;
    let mut bytes = module.file().bytes_at(address, USUAL_BYTES)?;
    let length = 4 + u64::from(u32::from_le_bytes(*bytes.first_chunk()?));
    if length > USUAL_BYTES {
        bytes = module.file().bytes_at(address, length.min(MOST_BYTES))?;
    }
    bytes.truncate(length as usize);
    Some(bytes)
}

/// The function's entry at the address `entry`, in a section of only that and its common one.
fn entry_from_file(module: &Module, entry: u64, common: &mut Common) -> Option<Entry<'static>> {
    let mut function = read_entry(module, entry)?;
    // This field counts back from itself to the common entry.
    let distance = function.get_mut(4..)?.first_chunk_mut()?;
    let wanted = (entry.wrapping_add(4)).checked_sub(u32::from_le_bytes(*distance).into())?;
    if common.0 != wanted {
        *common = (wanted, read_entry(module, wanted)?);
    }
    let offset = common.1.len();
    *distance = (offset as u32 + 4).to_le_bytes();
    let bases = BaseAddresses::default().set_eh_frame(entry.wrapping_sub(offset as u64));
    let bytes = [&common.1[..], &function].concat().into();
    Some(Entry {
        bytes,
        bases,
        offset,
    })
}

fn as_eh_frame(bytes: &[u8]) -> EhFrame<Bytes<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_vendor(VENDOR);
    section
}

fn as_debug_frame(bytes: &[u8]) -> DebugFrame<Bytes<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_vendor(VENDOR);
    section
}

fn build_index<'a, S: UnwindSection<Bytes<'a>>>(section: &S, bases: &BaseAddresses) -> Index {
    let (mut entries, mut functions) = (section.entries(bases), Vec::new());
    while let Ok(Some(entry)) = entries.next() {
        if let CieOrFde::Fde(partial) = entry
            && let Ok(function) = partial.parse(S::cie_from_offset)
            && function.len() > 0
        {
            functions.push((function.initial_address(), function.offset()));
        }
    }
    functions.sort_unstable();
    Index::Built(functions)
}

fn read_rule<'a, S: UnwindSection<Bytes<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<(Rule, u64)> {
    let function = section
        .fde_from_offset(bases, offset.into(), S::cie_from_offset)
        .ok()?;
    let end = function.end_address();
    let mut context = Box::new(UnwindContext::<usize>::new());
    let row = function
        .unwind_info_for_address(section, bases, &mut context, address)
        .ok()?;
    let copy = |expression: &UnwindExpression<usize>| {
        Some(Expression(expression.get(section).ok()?.0.slice().into()))
    };
    let cfa = match row.cfa() {
        CfaRule::RegisterAndOffset { register, offset } => Cfa::Register(register.0, *offset),
        CfaRule::Expression(expression) => Cfa::Computed(copy(expression)?),
    };
    let mut saved = Vec::new();
    for (register, rule) in row.registers() {
        let is_return_address = *register == function.cie().return_address_register();
        let number = if is_return_address {
            Registers::RETURN_ADDRESS
        } else {
            register.0
        };
        let place = match rule {
            RegisterRule::Undefined if is_return_address => return Some((Rule::Root, end)),
            _ if usize::from(number) >= Registers::COUNT => continue,
            RegisterRule::Offset(offset) => Saved::AtOffset(*offset),
            RegisterRule::ValOffset(offset) => Saved::IsOffset(*offset),
            RegisterRule::Register(other) => Saved::InRegister(other.0),
            RegisterRule::Expression(expression) => Saved::AtComputed(copy(expression)?),
            RegisterRule::ValExpression(expression) => Saved::IsComputed(copy(expression)?),
            _ => continue,
        };
        saved.push((number, place));
    }
    let row = Row {
        cfa,
        saved,
        is_signal_frame: function.is_signal_trampoline(),
    };
    Some((Rule::Row(row), end))
}
