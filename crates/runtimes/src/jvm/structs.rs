//! `gHotSpotVMStructs` and `gHotSpotVMTypes`: where each field of the JVM's classes is, by name.

use ptally_process::{Address, Module, Process, WORD};
use rustc_hash::FxHashMap;
use std::ops::Range;

const MOST_ENTRIES: u64 = 1 << 14;
const LONGEST_NAME: u64 = 256;
/// No class of the JVM's is this large.
const LARGEST_OFFSET: u64 = 1 << 20;

/// A JVM whose fields can be read by name. Classes get renamed, so a `class` argument may list
/// alternatives, as in `G1HeapRegion|HeapRegion`.
pub(super) struct Vm<'a> {
    pub process: &'a Process<'a>,
    pub module: &'a Module,
    /// By class, each field's name and its offset. That of a static one is from address 0.
    fields: FxHashMap<String, Vec<(String, u64)>>,
    sizes: FxHashMap<String, u64>,
}

impl<'a> Vm<'a> {
    pub fn read(process: &'a Process<'a>, module: &'a Module) -> Option<Self> {
        let mut vm = Self {
            process,
            module,
            fields: FxHashMap::default(),
            sizes: FxHashMap::default(),
        };
        let [name, is_static, offset, address] = ["FieldName", "IsStatic", "Offset", "Address"]
            .map(|column| vm.column("Struct", column));
        let (name, is_static, offset, address) = (name?, is_static?, offset?, address?);
        for (class, entry) in vm.entries("Struct")? {
            let place = match process.u32(entry + is_static)? {
                0 => process
                    .u64(entry + offset)
                    .filter(|&at| at < LARGEST_OFFSET),
                _ => process.pointer(entry + address).map(u64::from),
            };
            let field = vm.text(entry + name).zip(place);
            vm.fields.entry(class).or_default().extend(field);
        }
        let size = vm.column("Type", "Size")?;
        for (class, entry) in vm.entries("Type")? {
            let size = process
                .u64(entry + size)
                .filter(|&size| size < LARGEST_OFFSET);
            vm.sizes.extend(size.map(|size| (class, size)));
        }
        Some(vm)
    }

    fn exported(&self, name: &str) -> Option<u64> {
        self.process.u64(self.process.symbol_in(self.module, name)?)
    }

    fn column(&self, table: &str, column: &str) -> Option<u64> {
        let offset = self.exported(&format!("gHotSpotVM{table}Entry{column}Offset"));
        offset.filter(|&offset| offset < LARGEST_OFFSET)
    }

    /// The class and the address of each entry of a table.
    fn entries(&self, table: &str) -> Option<Vec<(String, Address)>> {
        let first = self
            .exported(&format!("gHotSpotVM{table}s"))
            .map(Address)
            .filter(|&at| at.is_plausible())?;
        let stride = self.exported(&format!("gHotSpotVM{table}EntryArrayStride"))?;
        (WORD..LARGEST_OFFSET).contains(&stride).then_some(())?;
        let class = self.column(table, "TypeName")?;
        let entries = (0..MOST_ENTRIES).map(|index| first + index * stride);
        Some(
            entries
                .map_while(|at| Some((self.text(at + class)?, at)))
                .collect(),
        )
    }

    /// The C string that the pointer at `at` points to.
    pub fn text(&self, at: Address) -> Option<String> {
        self.process
            .c_string(self.process.pointer(at)?, LONGEST_NAME)
    }

    /// The offset of a field, or the address of a static one.
    pub fn offset(&self, class: &str, field: &str) -> Option<u64> {
        let classes = class.split('|').filter_map(|class| self.fields.get(class));
        classes
            .flatten()
            .find(|(name, _)| name == field)
            .map(|&(_, place)| place)
    }

    /// The address of `object`'s field.
    pub fn field(&self, object: Address, class: &str, field: &str) -> Option<Address> {
        Some(object + self.offset(class, field)?)
    }

    pub fn word(&self, object: Address, class: &str, field: &str) -> Option<u64> {
        self.process.u64(self.field(object, class, field)?)
    }

    pub fn pointer(&self, object: Address, class: &str, field: &str) -> Option<Address> {
        self.process.pointer(self.field(object, class, field)?)
    }

    pub fn static_pointer(&self, class: &str, field: &str) -> Option<Address> {
        self.pointer(Address::NULL, class, field)
    }

    /// The addresses between two of `object`'s fields.
    pub fn range(
        &self,
        object: Address,
        class: &str,
        [low, high]: [&str; 2],
    ) -> Option<Range<Address>> {
        let range = self.pointer(object, class, low)?..self.pointer(object, class, high)?;
        (range.start <= range.end).then_some(range)
    }

    /// The whole reservation of the `VirtualSpace` at `space`.
    pub fn virtual_space(&self, space: Address) -> Option<Range<Address>> {
        let range = self.range(space, "VirtualSpace", ["_low_boundary", "_high_boundary"])?;
        self.process.is_mapped(range.clone()).then_some(range)
    }

    pub fn size_of(&self, class: &str) -> Option<u64> {
        self.sizes.get(class).copied()
    }

    /// Where each `-XX` flag keeps its name's pointer, and its value.
    fn flags(&self) -> Option<impl Iterator<Item = (Address, Address)>> {
        const FLAG: &str = "JVMFlag|Flag";
        let first = self.static_pointer(FLAG, "flags")?;
        let size = self.size_of("JVMFlag").or(self.size_of("Flag"))?;
        let count = self
            .word(Address::NULL, FLAG, "numFlags")?
            .min(MOST_ENTRIES);
        let (name, value) = (self.offset(FLAG, "_name")?, self.offset(FLAG, "_addr")?);
        let flags = (0..count).map(move |index| first + index * size);
        Some(flags.filter_map(move |flag| Some((flag + name, self.process.pointer(flag + value)?))))
    }

    /// The address of the value of the `-XX` flag `wanted`.
    pub fn flag(&self, wanted: &str) -> Option<Address> {
        let is_wanted = |&(name, _): &(Address, _)| self.text(name).is_some_and(|n| n == wanted);
        Some(self.flags()?.find(is_wanted)?.1)
    }

    /// The first of the boolean `-XX` flags `names` that is on.
    pub fn first_flag_on(&self, names: &[&str]) -> Option<usize> {
        self.flags()?.find_map(|(name, value)| {
            (self.process.u8(value)? == 1).then_some(())?;
            let name = self.text(name)?;
            names.iter().position(|&wanted| wanted == name)
        })
    }

    /// Whether `object` starts with the vtable of one of the JVM's classes.
    pub fn is_object(&self, object: Address) -> bool {
        self.process.is_anonymous(object)
            && (self.process.address(object))
                .is_some_and(|vtable| self.module.range.contains(&vtable))
    }
}
