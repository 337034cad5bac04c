//! Mach-O's headers and symbol table.

use super::{Architecture, Contents, Format, ObjectFile, Section, Segment, Source, Stub, text_of};
use crate::Error;
use crate::cursor::Cursor;
use crate::symbols::{Binding, Home, Symbol, SymbolKind, SymbolTable, Table};
use object::read::macho::{MachHeader, Section as RawSection, Segment as RawSegment};
use object::{Endianness, ReadCache, macho};

/// Where the tables that load commands point to lie, each as an offset and a size in bytes.
#[derive(Clone, Debug, Default)]
pub(crate) struct Tables {
    symbols: (u64, u64),
    names: (u64, u64),
    indirect_symbols: (u64, u64),
    function_starts: (u64, u64),
    /// The address of the header, from which function starts are counted.
    text: u64,
}

const ZEROFILL_TYPES: [u32; 3] = [0x1, 0xc, 0x12];
const STUBS_TYPE: u32 = 0x8;
const THREAD_LOCAL_TYPES: std::ops::RangeInclusive<u32> = 0x11..=0x13;
const TYPE_MASK: u32 = 0xff;
const INSTRUCTION_ATTRIBUTES: u32 = 0x8000_0400;

pub(super) fn parse(source: Source, is_64: bool) -> Result<ObjectFile, Error> {
    match is_64 {
        true => parse_as::<macho::MachHeader64<Endianness>>(source),
        false => parse_as::<macho::MachHeader32<Endianness>>(source),
    }
}

fn parse_as<Mach: MachHeader<Endian = Endianness>>(source: Source) -> Result<ObjectFile, Error> {
    source.check(0, size_of::<Mach>() as u64)?;
    let data = &ReadCache::new(source.stream());
    let header = Mach::parse(data, 0)?;
    let endian = header.endian()?;
    source.check(size_of::<Mach>() as u64, header.sizeofcmds(endian).into())?;
    let mut file = ObjectFile {
        source,
        format: Format::MachO,
        architecture: match header.cputype(endian) {
            macho::CPU_TYPE_X86_64 => Architecture::X86_64,
            macho::CPU_TYPE_X86 => Architecture::I386,
            macho::CPU_TYPE_ARM64 => Architecture::Aarch64,
            _ => Architecture::Other,
        },
        is_64: header.is_type_64(),
        big_endian: header.is_big_endian(),
        relocatable: header.filetype(endian) == macho::MH_OBJECT,
        entry: 0,
        has_interpreter: false,
        build_id: None,
        segments: Vec::new(),
        sections: vec![Section::default()],
        tables: Tables::default(),
    };
    let symbol_size = size_of::<Mach::Nlist>() as u64;
    let mut commands = header.load_commands(endian, data, 0)?;
    while let Some(command) = commands.next()? {
        let wide = |field: object::U32<Endianness>| u64::from(field.get(endian));
        if let Some((segment, sections)) = Mach::Segment::from_command(command)? {
            add_segment(&mut file, segment, sections, endian)?;
        } else if let Some(table) = command.symtab()? {
            file.tables.symbols = (wide(table.symoff), wide(table.nsyms) * symbol_size);
            file.tables.names = (wide(table.stroff), wide(table.strsize));
            file.source
                .check(file.tables.names.0, file.tables.names.1)?;
        } else if let Some(table) = command.dysymtab()? {
            file.tables.indirect_symbols =
                (wide(table.indirectsymoff), wide(table.nindirectsyms) * 4);
        } else if let Some(uuid) = command.uuid()? {
            file.build_id = Some(uuid.uuid.to_vec());
        } else if let Some(main) = command.entry_point()? {
            file.entry = file.tables.text.wrapping_add(main.entryoff.get(endian));
        } else if command.cmd() == macho::LC_FUNCTION_STARTS {
            let table: &macho::LinkeditDataCommand<Endianness> = command.data()?;
            file.tables.function_starts = (wide(table.dataoff), wide(table.datasize));
        } else if command.cmd() == macho::LC_LOAD_DYLINKER {
            file.has_interpreter = true;
        }
    }
    Ok(file)
}

fn add_segment<S: RawSegment>(
    file: &mut ObjectFile,
    raw: &S,
    sections: &[u8],
    endian: S::Endian,
) -> Result<(), Error> {
    let protection = raw.initprot(endian);
    let segment = Segment {
        address: raw.vmaddr(endian).into(),
        offset: raw.fileoff(endian).into(),
        file_size: raw.filesize(endian).into(),
        memory_size: raw.vmsize(endian).into(),
        readable: protection.contains(macho::VM_PROT_READ),
        writable: protection.contains(macho::VM_PROT_WRITE),
        executable: protection.contains(macho::VM_PROT_EXECUTE),
    };
    if raw.name() == b"__TEXT" {
        file.tables.text = segment.address;
    }
    if segment.readable {
        file.segments.push(segment);
    }
    for raw in raw.sections(endian, sections)? {
        let (flags, offset) = (raw.flags(endian).0, u64::from(raw.offset(endian)));
        let kind = flags & TYPE_MASK;
        let section = Section {
            name: text_of(raw.name()),
            address: raw.addr(endian).into(),
            size: raw.size(endian).into(),
            offset,
            alignment: 1u64.checked_shl(raw.align(endian)).unwrap_or(1),
            allocated: raw.segment_name() != b"__DWARF",
            // A dSYM lists the program's sections without their bytes.
            stored: offset != 0 && !ZEROFILL_TYPES.contains(&kind),
            writable: segment.writable && raw.segment_name() != b"__TEXT",
            code: flags & INSTRUCTION_ATTRIBUTES != 0,
            thread_local: THREAD_LOCAL_TYPES.contains(&kind),
            compressed: raw.name().starts_with(b"__zdebug_"),
            kind,
            link: raw.reserved1(endian),
            info: raw.reserved2(endian),
            shift: 0,
            grouped: false,
        };
        if section.stored {
            file.source.check(section.offset, section.size)?;
        }
        file.sections.push(section);
    }
    Ok(())
}

pub(super) fn symbols(file: &ObjectFile, table: Table) -> Result<SymbolTable, Error> {
    let mut all = all_symbols(file)?;
    // Entries for the debugger are the ones without a name here.
    all.symbols.retain(|symbol| {
        symbol.name != 0 && (table == Table::Full || symbol.binding != Binding::Local)
    });
    // Mach-O has no sizes, but the list of function starts survives stripping.
    let starts = function_starts(file).unwrap_or_default();
    for symbol in all
        .symbols
        .iter_mut()
        .filter(|symbol| symbol.kind == SymbolKind::Function)
    {
        let end = starts.get(starts.partition_point(|&start| start <= symbol.address));
        symbol.size = end.map_or(0, |end| end - symbol.address);
    }
    Ok(all)
}

fn all_symbols(file: &ObjectFile) -> Result<SymbolTable, Error> {
    let Tables { symbols, names, .. } = file.tables;
    let bytes = file.source.read(symbols.0, symbols.1)?;
    let mut entries = Cursor::new(&bytes, file.big_endian);
    let symbols = std::iter::from_fn(|| symbol(file, &mut entries)).collect();
    Ok(SymbolTable::new(
        symbols,
        Contents::plain(file.source.part(names.0, names.1)?, file.big_endian),
    ))
}

fn symbol(file: &ObjectFile, entry: &mut Cursor) -> Option<Symbol> {
    const DEBUGGER: u8 = 0xe0;
    const EXTERNAL: u8 = 0x01;
    const PLACE: u8 = 0x0e;
    const ABSOLUTE: u8 = 0x02;
    const IN_SECTION: u8 = 0x0e;
    const WEAK: u64 = 0xc0;
    let (name, flags, section) = (entry.uint(4)? as u32, entry.u8()?, entry.u8()?);
    let (description, address) = (entry.uint(2)?, entry.uint(file.address_size())?);
    let home = match flags & PLACE {
        IN_SECTION => Home::Section(section.into()),
        ABSOLUTE => Home::Absolute,
        _ if address != 0 => Home::Common,
        _ => Home::Undefined,
    };
    Some(Symbol {
        address,
        size: if home == Home::Common { address } else { 0 },
        home,
        kind: match file.home_section(home) {
            Some(section) if section.code && section.holds(address) => SymbolKind::Function,
            Some(section) if !section.code => SymbolKind::Data,
            _ => SymbolKind::Label,
        },
        binding: match (flags & EXTERNAL, description & WEAK) {
            (0, _) => Binding::Local,
            (_, 0) => Binding::Global,
            _ => Binding::Weak,
        },
        visibility: 0,
        name: if flags & DEBUGGER == 0 { name } else { 0 },
    })
}

fn function_starts(file: &ObjectFile) -> Option<Vec<u64>> {
    let (offset, size) = file.tables.function_starts;
    let bytes = file.source.read(offset, size).ok()?;
    let mut steps = Cursor::new(&bytes, false);
    let next = |address: &u64| address.checked_add(steps.uleb().filter(|&step| step > 0)?);
    Some(std::iter::successors(Some(file.tables.text), next).collect())
}

pub(super) fn stubs(file: &ObjectFile, section: &Section) -> Option<Vec<Stub>> {
    let (first, size) = (u64::from(section.link), u64::from(section.info));
    if section.kind != STUBS_TYPE {
        return None;
    }
    let table = all_symbols(file).ok()?;
    let numbers = file
        .source
        .read(
            file.tables.indirect_symbols.0,
            file.tables.indirect_symbols.1,
        )
        .ok()?;
    let mut numbers = Cursor::new(&numbers, file.big_endian);
    numbers.bytes(first * 4)?;
    let stubs = (0..section.size.checked_div(size)?).map_while(|index| {
        let name = table.name(table.symbols.get(numbers.uint(4)? as usize)?);
        Some(Stub {
            address: section.address.checked_add(index * size)?,
            size,
            name: name + "@plt",
        })
    });
    Some(stubs.collect())
}
