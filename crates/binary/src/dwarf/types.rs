//! The types of variables and classes, as far as they tell where pointers are.

use super::Dwarf;
use super::names::Entry;
use super::unit::Unit;
use super::value::Value;
use crate::cursor::Cursor;
use gimli::DwTag;
use rustc_hash::FxHashMap;
use std::rc::Rc;
use std::sync::Arc;

/// Finding a variable takes a pass over every entry, which for more than this takes too long.
const LARGEST_SECTION: u64 = 512 << 20;
/// Real chains of typedefs and of arrays are far shorter; a corrupt one may be a loop.
const MOST_LINKS: usize = 32;
/// So many definitions of one name are kept, for those in different namespaces.
const MOST_NAMESAKES: usize = 16;
const RECORDS: [DwTag; 3] = [
    gimli::DW_TAG_structure_type,
    gimli::DW_TAG_class_type,
    gimli::DW_TAG_union_type,
];
const POINTERS: [DwTag; 3] = [
    gimli::DW_TAG_pointer_type,
    gimli::DW_TAG_reference_type,
    gimli::DW_TAG_rvalue_reference_type,
];
const ALIASES: [DwTag; 5] = [
    gimli::DW_TAG_typedef,
    gimli::DW_TAG_const_type,
    gimli::DW_TAG_volatile_type,
    gimli::DW_TAG_restrict_type,
    gimli::DW_TAG_atomic_type,
];

/// Where a variable is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Storage {
    /// At this address of the file.
    Static(u64),
    /// At this offset in each thread's storage.
    ThreadLocal(u64),
}

/// A type, by its number in [`Types`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TypeId(u32);

/// A type without its typedefs and qualifiers.
#[derive(Debug, Default)]
pub struct Type {
    /// With its namespaces. A structure without one has its typedef's.
    pub name: String,
    /// In bytes; `u64::MAX` for an array of no stated length.
    pub size: u64,
    /// What it is made of.
    pub shape: Shape,
    /// Those of its template's parameters that are types.
    pub parameters: Vec<TypeId>,
}

/// What a type is made of.
#[derive(Debug, Default)]
pub enum Shape {
    /// A number, or what is not described.
    #[default]
    Plain,
    /// A pointer or a reference, to `void` if it names no type.
    Pointer(Option<TypeId>),
    /// Elements of this type, in any number of dimensions.
    Array(TypeId),
    /// A structure, a class, a union or a Rust enum.
    Record(Vec<Member>),
}

/// A field, a base class or an enum's variant.
#[derive(Debug)]
pub struct Member {
    /// A base class has none.
    pub name: Option<String>,
    /// From the start of the record.
    pub offset: u64,
    /// Its type.
    pub own: TypeId,
}

/// An entry by the offsets of its unit and in that unit, which keeps no unit in memory.
type Position = (u64, u64);

/// The types of one module. Each is read when it is first asked for.
pub struct Types<'m> {
    dwarf: &'m Dwarf,
    variables: FxHashMap<Storage, Position>,
    /// The definitions of records, by their names without namespaces.
    records: FxHashMap<String, Vec<Position>>,
    ids: FxHashMap<(usize, u64), TypeId>,
    /// Each one's entry, the name of its typedef, and its description once it is read.
    all: Vec<(Entry, Option<String>, Option<Rc<Type>>)>,
}

/// The attributes that matter here.
#[derive(Default)]
struct Attributes {
    name: Option<String>,
    own: Option<Entry>,
    size: Option<u64>,
    offset: Option<u64>,
    count: Option<u64>,
    is_declaration: bool,
}

impl<'m> Types<'m> {
    pub(crate) fn new(dwarf: &'m Dwarf) -> Option<Self> {
        let sections = &dwarf.units.sections;
        (sections.info.len() <= LARGEST_SECTION).then_some(())?;
        let mut types = Self {
            dwarf,
            variables: FxHashMap::default(),
            records: FxHashMap::default(),
            ids: FxHashMap::default(),
            all: Vec::new(),
        };
        let starts = std::iter::successors(Some(0), |&offset| sections.unit_end(offset));
        for start in starts.take_while(|&offset| offset < sections.info.len()) {
            let unit = Unit::read(sections, start).and_then(|unit| match unit.root.split_file {
                Some(_) => dwarf.unit(start),
                None => Some(Arc::new(unit)),
            });
            unit.and_then(|unit| types.index(start, &unit));
        }
        Some(types)
    }

    /// Ends with `None` where the unit does, or at an entry that cannot be read.
    fn index(&mut self, start: u64, unit: &Unit) -> Option<()> {
        let mut entries = unit.entries(unit.header.size as u64);
        loop {
            let position = (start, entries.offset());
            let Some(entry) = entries.next_entry()? else {
                continue;
            };
            if entry.tag == gimli::DW_TAG_variable {
                entries.read(entry, |name, value| {
                    if let (gimli::DW_AT_location, Value::Block(expression)) = (name, value)
                        && let Some(storage) = storage(unit, expression)
                    {
                        self.variables.insert(storage, position);
                    }
                })?;
            } else if RECORDS.contains(&entry.tag) && entry.has_children {
                let (mut own_name, mut has_size) = (None, false);
                entries.read(entry, |name, value| match name {
                    gimli::DW_AT_name => own_name = Some(value),
                    gimli::DW_AT_byte_size => has_size = true,
                    _ => {}
                })?;
                if let Some(name) = own_name
                    .filter(|_| has_size)
                    .and_then(|name| unit.string(name))
                {
                    let namesakes = self.records.entry(name).or_default();
                    namesakes.extend((namesakes.len() < MOST_NAMESAKES).then_some(position));
                }
            } else {
                entries.skip(entry)?;
            }
        }
    }

    /// The type of the variable that starts at `storage`.
    pub fn of_variable(&mut self, storage: Storage) -> Option<TypeId> {
        let entry = self.entry_at(*self.variables.get(&storage)?)?;
        let mut own = None;
        self.dwarf.follow(entry, |unit, name, value| {
            if name == gimli::DW_AT_type && own.is_none() {
                own = self.dwarf.entry(unit, value);
            }
        });
        self.id(own?)
    }

    /// The class whose name with its namespaces is `name`.
    pub fn named(&mut self, name: &str) -> Option<TypeId> {
        let starts = name.match_indices("::").map(|(at, _)| at + 2).chain([0]);
        let mut splits = starts.map(|at| name.split_at(at));
        let entry = splits.find_map(|(scope, name)| self.definition(scope, name))?;
        self.id(entry)
    }

    /// The description of a type.
    pub fn get(&mut self, id: TypeId) -> Rc<Type> {
        self.described(id, 0)
    }

    fn described(&mut self, id: TypeId, depth: usize) -> Rc<Type> {
        let (entry, alias, known) = &self.all[id.0 as usize];
        if let Some(known) = known {
            return known.clone();
        }
        let read = self.read(entry.clone(), alias.clone(), depth);
        self.all[id.0 as usize]
            .2
            .insert(Rc::new(read.unwrap_or_default()))
            .clone()
    }

    fn entry_at(&self, (unit, offset): Position) -> Option<Entry> {
        let unit = self.dwarf.unit(unit)?;
        Some(Entry { unit, offset })
    }

    fn definition(&self, scope: &str, name: &str) -> Option<Entry> {
        let mut namesakes = self
            .records
            .get(name)?
            .iter()
            .filter_map(|&at| self.entry_at(at));
        namesakes.find(|entry| self.dwarf.scope(entry.clone()) == scope)
    }

    fn attributes(&self, entry: &Entry) -> Option<(DwTag, Attributes)> {
        let (unit, mut found) = (&entry.unit, Attributes::default());
        unit.attributes(entry.offset, |name, value| match name {
            gimli::DW_AT_name => found.name = unit.string(value),
            gimli::DW_AT_type => found.own = self.dwarf.entry(unit, value),
            gimli::DW_AT_byte_size => found.size = value.number(),
            gimli::DW_AT_data_member_location => found.offset = value.number(),
            gimli::DW_AT_count => found.count = value.number(),
            gimli::DW_AT_upper_bound => {
                found.count = value.number().and_then(|last| last.checked_add(1))
            }
            gimli::DW_AT_declaration => found.is_declaration = true,
            _ => {}
        })?;
        Some((unit.entries(entry.offset).next_entry()??.tag, found))
    }

    /// The number of what `entry` stands for, unless that is `void`.
    fn id(&mut self, mut entry: Entry) -> Option<TypeId> {
        let mut alias = None;
        for _ in 0..MOST_LINKS {
            let (tag, found) = self.attributes(&entry)?;
            if ALIASES.contains(&tag) {
                alias = found.name.or(alias);
                entry = found.own?;
                continue;
            }
            if let Some(name) = found.name.filter(|_| found.is_declaration) {
                entry = (self.definition(&self.dwarf.scope(entry.clone()), &name)).unwrap_or(entry);
            }
            let key = (Arc::as_ptr(&entry.unit).addr(), entry.offset);
            return Some(*self.ids.entry(key).or_insert_with(|| {
                self.all.push((entry, alias, None));
                TypeId(self.all.len() as u32 - 1)
            }));
        }
        None
    }

    fn read(&mut self, entry: Entry, alias: Option<String>, depth: usize) -> Option<Type> {
        let (tag, found) = self.attributes(&entry).filter(|_| depth < MOST_LINKS)?;
        let mut own = Type {
            size: found.size.unwrap_or(0),
            ..Type::default()
        };
        let inner = found.own.and_then(|inner| self.id(inner));
        if POINTERS.contains(&tag) {
            own.size = entry.unit.header.encoding.address_size.into();
            own.shape = Shape::Pointer(inner);
        } else if tag == gimli::DW_TAG_array_type {
            let counts = children(&entry)
                .into_iter()
                .filter_map(|child| self.attributes(&child));
            let counts: Vec<_> = counts
                .map(|(_, child)| child.count.filter(|&count| count > 0))
                .collect();
            let item = self.described(inner?, depth + 1).size;
            let size = counts
                .into_iter()
                .try_fold(item, |size, count| size.checked_mul(count?));
            (own.size, own.shape) = (size.unwrap_or(u64::MAX), Shape::Array(inner?));
        } else if RECORDS.contains(&tag) && !found.is_declaration {
            let qualified = found
                .name
                .map(|name| self.dwarf.scope(entry.clone()) + &name);
            own.name = qualified.or(alias).unwrap_or_default();
            let mut members = Vec::new();
            for child in children(&entry) {
                let Some((tag, child)) = self.attributes(&child) else {
                    continue;
                };
                let is_member = [gimli::DW_TAG_member, gimli::DW_TAG_inheritance].contains(&tag);
                if tag == gimli::DW_TAG_template_type_parameter {
                    own.parameters
                        .extend(child.own.and_then(|inner| self.id(inner)));
                } else if is_member && !child.is_declaration {
                    members.extend(
                        child
                            .own
                            .and_then(|inner| self.id(inner))
                            .map(|own| Member {
                                name: child.name,
                                offset: child.offset.unwrap_or(0),
                                own,
                            }),
                    );
                }
            }
            own.shape = Shape::Record(members);
        }
        Some(own)
    }
}

/// The entries right below `entry`, and those in the variants of a Rust enum.
fn children(entry: &Entry) -> Vec<Entry> {
    const SEEN_THROUGH: [DwTag; 2] = [gimli::DW_TAG_variant_part, gimli::DW_TAG_variant];
    let mut found = Vec::new();
    let mut entries = entry.unit.entries(entry.offset);
    // For each entry that we are in, whether its children count.
    let mut open = Vec::new();
    loop {
        let offset = entries.offset();
        match entries.next_entry() {
            Some(Some(next)) if entries.skip(next).is_some() => {
                let counts = open.last().copied();
                if counts == Some(true) {
                    let unit = entry.unit.clone();
                    found.push(Entry { unit, offset });
                }
                if next.has_children {
                    open.push(
                        counts.is_none_or(|counts| counts && SEEN_THROUGH.contains(&next.tag)),
                    );
                }
            }
            Some(None) => _ = open.pop(),
            _ => open.clear(),
        }
        if open.is_empty() {
            return found;
        }
    }
}

/// Reads the location of a variable that is in one piece and not on a stack.
fn storage(unit: &Unit, expression: &[u8]) -> Option<Storage> {
    let mut bytes = Cursor::new(expression, unit.sections.big_endian);
    let number = match gimli::DwOp(bytes.u8()?) {
        gimli::DW_OP_addr => bytes.uint(unit.header.encoding.address_size)?,
        gimli::DW_OP_const8u => bytes.uint(8)?,
        gimli::DW_OP_addrx | gimli::DW_OP_GNU_addr_index => {
            unit.address(Value::AddressIndex(bytes.uleb()?))?
        }
        _ => return None,
    };
    match bytes.u8().map(gimli::DwOp) {
        None => Some(Storage::Static(number)),
        Some(gimli::DW_OP_form_tls_address | gimli::DW_OP_GNU_push_tls_address) => {
            Some(Storage::ThreadLocal(number))
        }
        Some(_) => None,
    }
}
