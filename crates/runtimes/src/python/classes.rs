//! What a type says of the references in its objects.

use super::names;
use super::types::Type;
use ptally_process::{Address, Process, WORD};

/// Offsets in `PyTypeObject`.
const BASIC_SIZE: u64 = 32;
const ITEM_SIZE: u64 = 40;
pub(super) const BUFFER_METHODS: u64 = 160;
const WEAK_LIST_OFFSET: u64 = 208;
const MEMBERS: u64 = 240;
const BASE: u64 = 256;
const DICTIONARY_OFFSET: u64 = 288;
/// A class made at run time holds its own buffer methods, and this far after them the keys that
/// its instances share.
const SHARED_KEYS: u64 = 40;
const LARGEST_TYPE: u64 = 1024;
const INLINE_VALUES: u64 = 1 << 2;
const MANAGED_DICTIONARY: u64 = 1 << 4;
pub(super) const MADE_AT_RUN_TIME: u64 = 1 << 9;
const FAMILY_FLAGS: [(u64, Family); 7] = [
    (1 << 24, Family::Plain),
    (1 << 25, Family::List),
    (1 << 26, Family::Tuple),
    (1 << 27, Family::Plain),
    (1 << 28, Family::Text),
    (1 << 29, Family::Dictionary),
    (1 << 31, Family::Definition),
];
const FAMILY_SYMBOLS: [(&str, Family); 7] = [
    ("PyModule_Type", Family::Module),
    ("PyCode_Type", Family::Code),
    ("PyFunction_Type", Family::Definition),
    ("PyCFunction_Type", Family::Definition),
    ("_PyWeakref_RefType", Family::WeakReference),
    ("_PyWeakref_ProxyType", Family::WeakReference),
    ("_PyWeakref_CallableProxyType", Family::WeakReference),
];
/// In a weak reference: its object, and its neighbours among that object's weak references.
const WEAK_LINKS: [u64; 3] = [16, 40, 48];
const MEMBER_SIZE: u64 = 40;
/// `T_OBJECT` and `T_OBJECT_EX`.
const OBJECT_MEMBERS: [u32; 2] = [6, 16];
const MOST_MEMBERS: u64 = 1024;
const MOST_BASES: usize = 64;
/// Larger than any object's fixed part.
const LARGEST_OBJECT: u64 = 1 << 24;

/// The built-in type that decides how an object is laid out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// `int` and `bytes`, whose contents are no references.
    Plain,
    /// `str`.
    Text,
    /// `list`.
    List,
    /// `tuple`.
    Tuple,
    /// `dict`.
    Dictionary,
    /// A class or a function, which is often imported under other names.
    Definition,
    /// A module.
    Module,
    /// A code object.
    Code,
    /// A weak reference or proxy.
    WeakReference,
    /// Anything else.
    Other,
}

/// A type. Its offsets are from the start of an object's block.
pub struct Class {
    /// Its name, which has no module if Python code defined it.
    pub name: String,
    /// Whether it is `dict`, `list` or the like, and not of the program or an extension.
    pub is_built_in: bool,
    /// What it derives from.
    pub family: Family,
    /// Where in their blocks its objects start.
    pub prefix: u64,
    /// Its slots, and the fields that its C code shows as attributes, in ascending order.
    pub members: Vec<(u64, String)>,
    /// The words that point to an object without keeping it alive.
    pub weak_links: Vec<u64>,
    pub(super) size: u64,
    pub(super) has_items: bool,
    pub(super) has_buffer: bool,
    pub(super) has_inline_values: bool,
    pub(super) has_managed_dictionary: bool,
    /// From the object's own address.
    pub(super) dictionary: Option<u64>,
    pub(super) shared_keys: Option<Address>,
}

/// The addresses of the built-in types that no flag marks.
pub(super) fn unflagged_families(process: &Process) -> Vec<(Address, Family)> {
    let find = |(name, family)| Some((process.symbol(name)?.1, family));
    FAMILY_SYMBOLS.into_iter().filter_map(find).collect()
}

impl Class {
    pub(super) fn read(process: &Process, own: &Type, unflagged: &[(Address, Family)]) -> Self {
        let &Type {
            address,
            flags,
            prefix,
            ..
        } = own;
        let word = |offset: u64| process.u64(address + offset).unwrap_or(0);
        let offset =
            |field: u64| Some(word(field)).filter(|offset| (1..LARGEST_OBJECT).contains(offset));
        let bases = || {
            std::iter::successors(Some(address), |&own| process.pointer(own + BASE))
                .take(MOST_BASES)
        };
        let by_flag = FAMILY_FLAGS
            .iter()
            .find(|(flag, _)| flags & flag != 0)
            .map(|found| found.1);
        let by_base =
            || bases().find_map(|base| Some(unflagged.iter().find(|known| known.0 == base)?.1));
        let family = by_flag.or_else(by_base).unwrap_or(Family::Other);

        // From 3.12 the list of weak references may lie before the object.
        let weak_list = Some(word(WEAK_LIST_OFFSET)).filter(|&offset| offset != 0);
        let weak_list =
            weak_list.and_then(|offset| prefix.checked_add_signed(offset.cast_signed()));
        let links = WEAK_LINKS
            .into_iter()
            .filter(|_| family == Family::WeakReference);
        let mut members: Vec<_> = bases()
            .flat_map(|base| members(process, base, prefix))
            .collect();
        members.sort();
        let is_static = flags & MADE_AT_RUN_TIME == 0;
        let buffer_methods = process.pointer(address + BUFFER_METHODS);
        let is_within = |at: &Address| at.offset_from(address).is_some_and(|at| at < LARGEST_TYPE);
        Self {
            name: own.name.clone(),
            is_built_in: is_static && !own.name.contains('.'),
            family,
            prefix,
            members,
            weak_links: links.map(|link| prefix + link).chain(weak_list).collect(),
            size: word(BASIC_SIZE).min(LARGEST_OBJECT),
            has_items: word(ITEM_SIZE) != 0,
            has_buffer: buffer_methods
                .and_then(|methods| process.pointer(methods))
                .is_some(),
            has_inline_values: flags & INLINE_VALUES != 0 && flags & MANAGED_DICTIONARY != 0,
            has_managed_dictionary: flags & MANAGED_DICTIONARY != 0,
            dictionary: offset(DICTIONARY_OFFSET),
            shared_keys: (buffer_methods.filter(|methods| !is_static && is_within(methods)))
                .and_then(|methods| process.pointer(methods + SHARED_KEYS)),
        }
    }

    /// Where the member called `name` is.
    pub(super) fn member(&self, name: &str) -> Option<u64> {
        Some(self.members.iter().find(|member| member.1 == name)?.0)
    }
}

/// The members of the type at `own` that hold references, but for its dictionary.
fn members(process: &Process, own: Address, prefix: u64) -> Vec<(u64, String)> {
    let Some(table) = process.pointer(own + MEMBERS) else {
        return Vec::new();
    };
    let records = (0..MOST_MEMBERS).map_while(|index| {
        let [name, kind, offset] = process.record(table + index * MEMBER_SIZE)?;
        (name != 0).then_some((Address(name), kind as u32, offset))
    });
    records
        .filter(|&(_, kind, offset)| {
            OBJECT_MEMBERS.contains(&kind) && (2 * WORD..LARGEST_OBJECT).contains(&offset)
        })
        .filter_map(|(name, _, offset)| Some((prefix + offset, names::of_member(process, name)?)))
        .filter(|(_, name)| name != "__dict__")
        .collect()
}
