//! What debug information says of a block, given the type of what points to it.
//!
//! The types of standard libraries are seen through: their blocks are parts of whatever has the
//! container, and only the program's own types and fields become steps.

use crate::binaries::Binaries;
use crate::classes::{Class, Label};
use crate::graph::Via;
use crate::roots::Variable;
use crate::steps::{Sort, Step, Steps};
use ptally_binary::{Shape, Type, TypeId, Types};
use ptally_process::{Address, WORD};
use rustc_hash::FxHashMap;

/// How the types of the standard libraries of C++, Rust and Go begin.
const LIBRARY: [&str; 22] = [
    "std::",
    "__gnu_cxx::",
    "alloc::",
    "core::",
    "hashbrown::",
    "&",
    "*",
    "[",
    "hash<",
    "bucket<",
    "map<",
    "table<",
    "groupReference<",
    "hchan<",
    "sudog<",
    "waitq<",
    "noalg.",
    "struct {",
    "runtime.",
    "sync.",
    "sync/",
    "internal/",
];
/// Containers whose pointers do not tell the type of their elements, each with the template
/// parameter that does.
const CONTAINERS: [(&str, usize); 8] = [
    ("std::_Hashtable<", 1),
    ("std::_Rb_tree<", 1),
    ("std::__cxx11::_List_base<", 0),
    ("std::_List_base<", 0),
    ("std::_Fwd_list_base<", 0),
    ("alloc::vec::Vec<", 0),
    ("alloc::collections::vec_deque::VecDeque<", 0),
    ("hashbrown::raw::RawTable<", 0),
];
/// libstdc++'s nodes are one of these, and then an element.
const NODE: &str = "_node_base";
/// What `make_shared` makes: a vtable, two counts and the object.
const SHARED_OBJECT: &str = "std::_Sp_counted_ptr_inplace<";
/// An array starts within this of its block.
const LARGEST_HEADER: u64 = 16;
/// Bounds the search of one type, which a corrupt file can make a loop.
const MOST_STEPS: u32 = 256;
/// Beyond this, words are taken for no pointers.
const MOST_LINKS: usize = 1 << 20;
const RECENT: usize = 64;

/// How a type fills a block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Filling {
    One,
    Array,
    /// It is a part of something unknown, as the links of an intrusive list are.
    Embedded,
}

/// What is known of a block's contents.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Contents {
    module: u32,
    own: TypeId,
    /// Where in the block that starts.
    start: u64,
    filling: Filling,
    /// The type of the elements of the container that the block is part of.
    element: Option<TypeId>,
}

/// [`Contents`], by number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Kind(u32);

impl Kind {
    pub const UNKNOWN: Self = Self(0);
    /// A Python object, or what one holds.
    pub const PYTHON: Self = Self(1);
    const FIRST_TYPED: usize = 2;

    pub fn is_typed(self) -> bool {
        self.0 as usize >= Self::FIRST_TYPED
    }
}

struct Described {
    contents: Contents,
    size: u64,
    label: Label,
    /// Whether it belongs to a library's container.
    is_storage: bool,
}

/// Where a word of a block leads.
#[derive(Default)]
pub(crate) struct Link {
    /// The fields, and the types within containers, on the way to the word.
    pub steps: Vec<Step>,
    /// What it points to, if the block has room for one object and if for several, and the size of one.
    targets: Option<([Kind; 2], u64)>,
    /// Whether the pointer may lead anywhere in an array that starts with the block.
    is_to_elements: bool,
}

struct Descent<'d, 'b> {
    types: &'d mut Types<'b>,
    names: Vec<(Sort, String)>,
    element: Option<TypeId>,
    /// Whether the pointer that was found is a member of a library's type.
    is_librarys: bool,
    budget: u32,
}

fn is_library(own: &Type) -> bool {
    let is_tuple = own.name.starts_with('(') && !own.name.starts_with("(anonymous");
    is_tuple
        || ["", "string"].contains(&&*own.name)
        || LIBRARY.iter().any(|start| own.name.starts_with(start))
}

fn is_programs_record(own: &Type) -> bool {
    matches!(own.shape, Shape::Record(_)) && !is_library(own)
}

impl Descent<'_, '_> {
    /// What the pointer at `offset` in a value of type `id` points to. The inner `None` is `void`.
    fn pointee(&mut self, id: TypeId, offset: u64, is_in_library: bool) -> Option<Option<TypeId>> {
        self.budget = self.budget.checked_sub(1)?;
        let own = self.types.get(id);
        match &own.shape {
            Shape::Plain => None,
            Shape::Pointer(target) => {
                self.is_librarys = is_in_library;
                (offset == 0).then_some(*target)
            }
            Shape::Array(item) => {
                let size = self.types.get(*item).size;
                self.pointee(*item, offset.checked_rem(size)?, is_in_library)
            }
            Shape::Record(members) => {
                let (names, element) = (self.names.len(), self.element);
                let is_library = is_library(&own);
                let container = CONTAINERS
                    .iter()
                    .find(|(start, _)| own.name.starts_with(start));
                if let Some(&(_, parameter)) = container {
                    // The name of a class within a container begins like the container's.
                    self.element = own.parameters.get(parameter).copied().or(element);
                } else if !is_library {
                    self.element = None;
                    (self.names).extend(is_in_library.then(|| (Sort::Class, own.name.clone())));
                }
                let inner = self.names.len();
                // The members of unions and enums overlap, and so do empty ones.
                let found = members.iter().find_map(|member| {
                    let size = self.types.get(member.own).size;
                    let offset = offset.checked_sub(member.offset).filter(|&at| at < size)?;
                    let name = member.name.clone().filter(|_| !is_library);
                    self.names.truncate(inner);
                    self.names.extend(name.map(|name| (Sort::Field, name)));
                    self.pointee(member.own, offset, is_library && !own.name.is_empty())
                });
                if found.is_none() {
                    self.names.truncate(names);
                    self.element = element;
                }
                found
            }
        }
    }
}

pub(crate) struct Fields<'b> {
    binaries: &'b Binaries<'b>,
    types: FxHashMap<u32, Option<Types<'b>>>,
    kinds: Vec<Described>,
    known: FxHashMap<Contents, Kind>,
    /// By the source's kind, the offset in it, and the offset in the target.
    known_links: FxHashMap<(Kind, u64, Option<u64>), Option<u32>>,
    links: Vec<Link>,
    /// The last few answers, by a hash of the question.
    recent: [(Kind, Via, Option<u32>); RECENT],
}

impl<'b> Fields<'b> {
    pub fn new(binaries: &'b Binaries<'b>) -> Self {
        Self {
            binaries,
            types: FxHashMap::default(),
            kinds: Vec::new(),
            known: FxHashMap::default(),
            known_links: FxHashMap::default(),
            links: Vec::new(),
            recent: [(Kind::UNKNOWN, Via::UNKNOWN, None); RECENT],
        }
    }

    fn types(&mut self, module: u32) -> Option<&mut Types<'b>> {
        let read = || {
            let binary = self.binaries.get(module)?;
            // The debug files of the system's libraries are large, and tell little of a program's heap.
            let is_programs = self.binaries.process.modules()[module as usize].is_executable()
                || binary.file().section(".debug_info").is_some();
            is_programs.then(|| binary.types())?
        };
        self.types.entry(module).or_insert_with(read).as_mut()
    }

    fn described(&self, kind: Kind) -> Option<&Described> {
        self.kinds
            .get((kind.0 as usize).checked_sub(Kind::FIRST_TYPED)?)
    }

    #[inline]
    pub fn label(&self, kind: Kind) -> Label {
        self.described(kind)
            .map_or(Label::Size, |known| known.label)
    }

    #[inline]
    pub fn is_storage(&self, kind: Kind) -> bool {
        self.described(kind).is_some_and(|known| known.is_storage)
    }

    /// Whether the type of a block of this kind says what each of its words is.
    #[inline]
    pub fn is_whole(&self, kind: Kind) -> bool {
        self.described(kind)
            .is_some_and(|known| known.contents.filling != Filling::Embedded)
    }

    pub fn of_variable(&mut self, variable: Variable, steps: &mut Steps) -> Option<Kind> {
        let types = self.types(variable.module)?;
        let mut own = types.of_variable(variable.storage)?;
        if let Some(offset) = variable.through {
            own = Descent::new(types, None).pointee(own, offset, false)??;
        }
        self.kind(Contents::one(variable.module, own, 0), steps)
    }

    /// What an object of the C++ class `name` is.
    pub fn of_class(&mut self, name: &str, vtable: Address, steps: &mut Steps) -> Class {
        let mut start = 0;
        let mut name = name;
        if let Some(parameters) = name.strip_prefix(SHARED_OBJECT)
            && let Some((object, _)) = parameters.rsplit_once(", std::allocator<")
        {
            (name, start) = (object.trim_end_matches(" const"), 2 * WORD);
        }
        let kind = self.binaries.index_at(vtable).and_then(|module| {
            let own = self.types(module)?.named(name)?;
            self.kind(Contents::one(module, own, start), steps)
        });
        let label = (!name.starts_with("std::_")).then(|| steps.add(Sort::Class, name));
        Class {
            label: label.map_or(Label::Part, Label::Named),
            kind: kind.unwrap_or(Kind::UNKNOWN),
        }
    }

    fn kind(&mut self, contents: Contents, steps: &mut Steps) -> Option<Kind> {
        if let Some(&known) = self.known.get(&contents) {
            return Some(known);
        }
        let types = self.types(contents.module)?;
        let own = types.get(contents.own);
        // A node is named after its element, and a map's element is a pair.
        let element = contents.element.filter(|_| own.name.ends_with(NODE));
        let element = element.map(|element| types.get(element));
        let paired = element
            .as_ref()
            .filter(|element| element.name.starts_with("std::pair<"));
        let paired = paired
            .and_then(|pair| pair.parameters.get(1))
            .map(|&value| types.get(value));
        let named = paired.or(element).unwrap_or_else(|| own.clone());
        let suffix = if contents.filling == Filling::Array {
            "[]"
        } else {
            ""
        };
        self.kinds.push(Described {
            contents,
            size: own.size,
            label: match is_programs_record(&named) {
                true if contents.filling == Filling::Embedded => Label::Size,
                true => Label::Named(steps.add(Sort::Class, &(named.name.clone() + suffix))),
                false => Label::Part,
            },
            is_storage: contents.element.is_some() || is_library(&own),
        });
        let kind = Kind((self.kinds.len() - 1 + Kind::FIRST_TYPED) as u32);
        self.known.insert(contents, kind);
        Some(kind)
    }

    /// Where the word that `via` describes leads, if it is a pointer in a block of `source`'s kind.
    #[inline]
    pub fn link(&mut self, source: Kind, via: Via, steps: &mut Steps) -> Option<&Link> {
        source.is_typed().then_some(())?;
        let slot = (u64::from(source.0) * 7 + via.source().unwrap_or(0) / WORD) as usize % RECENT;
        if (self.recent[slot].0, self.recent[slot].1) != (source, via) {
            self.recent[slot] = (source, via, self.index_of_link(source, via, steps));
        }
        Some(&self.links[self.recent[slot].2? as usize])
    }

    fn index_of_link(&mut self, source: Kind, via: Via, steps: &mut Steps) -> Option<u32> {
        let &Described { contents, size, .. } = self.described(source)?;
        // Far into an array, the place within an element is known only if that is one word.
        let is_array = contents.filling == Filling::Array;
        let far = (is_array && size == WORD).then_some(contents.start);
        let mut offset = via.source().or(far)?.checked_sub(contents.start)?;
        if is_array {
            offset = offset.checked_rem(size)?;
        }
        let key = (source, offset, via.target());
        if let Some(&known) = self.known_links.get(&key) {
            return known;
        }
        (self.known_links.len() < MOST_LINKS).then_some(())?;
        let index = self
            .resolve(contents, offset, via.target(), steps)
            .map(|link| {
                self.links.push(link);
                self.links.len() as u32 - 1
            });
        self.known_links.insert(key, index);
        index
    }

    fn resolve(
        &mut self,
        source: Contents,
        offset: u64,
        start: Option<u64>,
        steps: &mut Steps,
    ) -> Option<Link> {
        let types = self.types(source.module)?;
        let own = types.get(source.own);
        let in_element = source
            .element
            .filter(|_| own.name.ends_with(NODE) && offset >= own.size);
        let mut descent = Descent::new(types, source.element);
        let pointee = match in_element {
            Some(element) => {
                descent.element = None;
                descent.pointee(element, offset - own.size, true)?
            }
            None => descent.pointee(source.own, offset, false)?,
        };
        let Descent {
            names,
            mut element,
            is_librarys,
            ..
        } = descent;
        let mut link = Link {
            steps: names
                .iter()
                .map(|(sort, name)| steps.add(*sort, name))
                .collect(),
            ..Link::default()
        };
        let Some(mut target) = pointee else {
            return Some(link);
        };
        // Rust's containers point to bytes.
        if let Some(item) = element.take_if(|_| matches!(types.get(target).shape, Shape::Plain)) {
            (target, link.is_to_elements) = (item, true);
        }
        let pointed = types.get(target);
        let is_node = pointed.name.ends_with(NODE) && element.is_some();
        let start = match start {
            _ if link.is_to_elements => 0,
            Some(start) => start,
            None if matches!(pointed.shape, Shape::Record(_)) => return Some(link),
            None => 0,
        };
        let larger = match &pointed.shape {
            _ if is_node => Filling::One,
            Shape::Record(members) if !is_librarys && !is_library(&pointed) => {
                let mut shapes = members.iter().map(|member| types.get(member.own));
                let is_link = shapes
                    .any(|member| matches!(member.shape, Shape::Pointer(Some(to)) if to == target));
                if is_link || start > LARGEST_HEADER {
                    Filling::Embedded
                } else {
                    Filling::Array
                }
            }
            _ => Filling::Array,
        };
        let [one, several] = [Filling::One, larger].map(|filling| {
            let contents = Contents {
                filling,
                element,
                ..Contents::one(source.module, target, start)
            };
            self.kind(contents, steps)
        });
        link.targets = Some(([one?, several?], pointed.size.saturating_add(start)));
        Some(link)
    }
}

impl Link {
    /// The kind of the block that it leads to, which has `size` bytes.
    #[inline]
    pub fn target(&self, size: u64) -> Kind {
        match self.targets {
            Some(([_, several], _)) if self.is_to_elements => several,
            // No allocator rounds one object up to this.
            Some(([_, several], one)) if size / 2 >= one.saturating_add(WORD) => several,
            Some(([single, _], one)) if size >= one => single,
            _ => Kind::UNKNOWN,
        }
    }
}

impl Contents {
    fn one(module: u32, own: TypeId, start: u64) -> Self {
        Self {
            module,
            own,
            start,
            filling: Filling::One,
            element: None,
        }
    }
}

impl<'d, 'b> Descent<'d, 'b> {
    fn new(types: &'d mut Types<'b>, element: Option<TypeId>) -> Self {
        Self {
            types,
            names: Vec::new(),
            element,
            is_librarys: false,
            budget: MOST_STEPS,
        }
    }
}
