//! The names that stacks show. Whatever puts a frame in a stack gets its name here, so that a
//! recording, a trace and a recording that is symbolized later agree.

use crate::symbols::{Binding, NamedSymbol};
use crate::{Function, Module, SourceFrame, demangle};
use ptally_base::{Language, Provenance};
use std::path::Path;

/// Functions that only pass a request on to the allocator. Their callers are to blame.
const ENTRY_POINTS: [&str; 21] = [
    "ptally_allocated",
    "operator new",
    "operator new[]",
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "memalign",
    "aligned_alloc",
    "posix_memalign",
    "__rust_alloc",
    "__rust_alloc_zeroed",
    "__rust_realloc",
    "__rdl_alloc",
    "__rdl_alloc_zeroed",
    "__rdl_realloc",
    "__rustc::__rust_alloc",
    "__rustc::__rust_realloc",
    "__rustc::__rdl_alloc",
    "__rustc::__rdl_alloc_zeroed",
    "__rustc::__rdl_realloc",
];

/// The modules of our own crate through which a custom allocator reports its blocks.
const REPORTER_MODULES: [&str; 2] = ["ptally_reporter::agent::", "ptally_reporter::allocator::"];

/// Whether the function `name` only passes an allocation on, or reports it to ptally.
///
/// An allocation's stack ends before such frames. Where such a function is inlined at a frame's
/// address, [`Module::symbolize`] has left it out already.
pub fn is_allocator_entry(name: &str) -> bool {
    let path = name.trim_start_matches('<');
    ENTRY_POINTS.contains(&name) || REPORTER_MODULES.iter().any(|own| path.starts_with(own))
}

/// How much of a module to read for a name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Detail {
    /// Only symbol tables, which is quick: no lines, and no inlined calls.
    SymbolTables,
    /// Debug information too.
    DebugInfo,
}

/// One of the functions of a frame.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct FrameFunction {
    /// Demangled, and without parameters, return type, hash or clone suffix.
    pub name: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line within that file.
    pub line: Option<u32>,
    /// Whether this function was inlined into the next.
    pub inlined: bool,
    /// Set in a language that has a runtime.
    pub provenance: Option<Provenance>,
}

/// A frame of a stack, with its names. It holds no module or address, so a frame that a runtime
/// describes, such as an interpreter's, has the same form.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedFrame {
    /// Stands in for a function that has no name. For native code, it is `module+0xADDRESS`.
    pub label: String,
    /// Innermost first. Empty if nothing is known.
    pub functions: Vec<FrameFunction>,
}

impl NamedFrame {
    /// The frame at `address` of the file that was at `path`. `module` is that file, if we have it.
    pub fn native(path: &Path, module: Option<&Module>, address: u64, detail: Detail) -> Self {
        let file_name = path.file_name().unwrap_or(path.as_os_str());
        Self {
            label: format!("{}+{address:#x}", file_name.display()),
            functions: module.map_or_else(Vec::new, |module| module.symbolize(address, detail)),
        }
    }

    /// A frame of which only a label is known.
    pub fn labelled(label: &str) -> Self {
        Self {
            label: label.to_owned(),
            functions: Vec::new(),
        }
    }

    /// The name of the outermost function, into which the others were inlined, if it is known.
    pub fn function_name(&self) -> Option<&str> {
        self.functions.last()?.name.as_deref()
    }

    /// [`Self::function_name`], or else the label.
    pub fn name(&self) -> &str {
        self.function_name().unwrap_or(&self.label)
    }
}

impl Module {
    /// The functions at `address`, innermost first. Empty if nothing is known about it.
    ///
    /// For a return address, pass the address before it: the call may end its line or function.
    pub fn symbolize(&self, address: u64, detail: Detail) -> Vec<FrameFunction> {
        without_inlined_entries(self.functions_at(address, detail))
    }

    fn functions_at(&self, address: u64, detail: Detail) -> Vec<FrameFunction> {
        if let Some(stub) = self.stub_at(address) {
            let name = stub
                .name
                .strip_suffix("@plt")
                .map(|name| demangle::short(name) + "@plt");
            return vec![FrameFunction {
                name,
                ..FrameFunction::default()
            }];
        }
        // Go's own table says as much as its DWARF, and need not be inflated.
        let go_frames = self.go_frames(address);
        let go = self.go_table().filter(|_| go_frames.is_some());
        let (mut sources, aliases) = match (go_frames, detail) {
            (Some(frames), _) => (frames, Vec::new()),
            (None, Detail::SymbolTables) => (Vec::new(), self.symbols_at(address)),
            (None, Detail::DebugInfo) => (self.source_frames(address), self.symbols_at(address)),
        };
        if sources.is_empty() && !aliases.is_empty() {
            sources.push(SourceFrame::default());
        }
        let frame = |source: &SourceFrame| {
            let inlined = source.inlined;
            let function = source.function.as_deref();
            let symbol = if inlined {
                None
            } else {
                better_symbol(function, &aliases)
            };
            FrameFunction {
                name: symbol
                    .map(demangle::short)
                    .or_else(|| short_name(function?))
                    .map(without_glibc_prefix),
                file: source.place.file.as_deref().map(without_repeated_folder),
                line: Some(source.place.line).filter(|&line| line > 0),
                inlined,
                provenance: go.map(|go| Provenance {
                    language: Language::Go,
                    origin: go.origin(
                        function.and_then(Function::raw_name).unwrap_or_default(),
                        source.place.file.as_deref().unwrap_or_default(),
                    ),
                }),
            }
        };
        sources.iter().map(frame).collect()
    }
}

/// The outermost function stays whatever it is, since the frame needs a name.
fn without_inlined_entries(mut functions: Vec<FrameFunction>) -> Vec<FrameFunction> {
    let is_entry =
        |function: &&FrameFunction| function.name.as_deref().is_some_and(is_allocator_entry);
    let inlined = &functions[..functions.len().saturating_sub(1)];
    let entries = inlined.iter().take_while(is_entry).count();
    functions.drain(..entries);
    functions
}

impl Function {
    /// The linkage name, or else the name in the source.
    pub fn raw_name(&self) -> Option<&str> {
        self.linkage_name.as_deref().or(self.name.as_deref())
    }
}

fn short_name(function: &Function) -> Option<String> {
    match (&function.linkage_name, &function.name) {
        (Some(linkage), _) if demangle::is_mangled(linkage) => Some(demangle::short(linkage)),
        (_, Some(name)) => Some(format!("{}{name}", function.scope)),
        (linkage, None) => linkage.clone(),
    }
}

/// The symbol to name a physical function by, unless debug information has the better name.
fn better_symbol<'a>(function: Option<&Function>, aliases: &'a [NamedSymbol]) -> Option<&'a str> {
    let best = most_public(aliases)?.name.as_str();
    let Some(described) = function.and_then(Function::raw_name) else {
        return Some(best);
    };
    // A C name that the author wrote stands, also when the linker merged it with another.
    let reserved = described.starts_with('_') && !demangle::is_mangled(described);
    let lacks_linkage_name = !demangle::is_mangled(described) && demangle::is_mangled(best);
    (reserved || lacks_linkage_name).then_some(best)
}

/// The alias that callers most likely wrote: `malloc`, and not `__libc_malloc`.
pub(crate) fn most_public(aliases: &[NamedSymbol]) -> Option<&NamedSymbol> {
    aliases.iter().min_by_key(|alias| {
        let name = alias.name.split('@').next().unwrap_or_default();
        let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
        (
            alias.symbol.binding == Binding::Local,
            underscores,
            name.len(),
        )
    })
}

/// glibc calls its own functions through hidden aliases with this prefix.
fn without_glibc_prefix(name: String) -> String {
    name.strip_prefix("__GI_")
        .map(str::to_owned)
        .unwrap_or(name)
}

/// Binutils and LLVM apply a relative build folder twice, as in `./io/./io/read.c`. Our tools
/// do the same in order to agree with them, but a profile need not.
fn without_repeated_folder(path: &str) -> String {
    let repeated = path.split_once("/./").filter(|(folder, rest)| {
        folder
            .strip_prefix("./")
            .is_some_and(|name| rest.starts_with(name))
    });
    repeated.map_or_else(|| path.to_owned(), |(_, rest)| format!("./{rest}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_entry_points_inlined_at_the_leaf_end_are_left_out() {
        for (innermost_first, expected) in [
            ("ptally_allocated;take;main", "take;main"),
            (
                "__rust_alloc;<ptally_reporter::allocator::A as B>::alloc;grow",
                "grow",
            ),
            ("operator new", "operator new"),
            ("malloc;operator new", "operator new"),
            ("lock;malloc;main", "lock;malloc;main"),
            ("malloc_page;main", "malloc_page;main"),
        ] {
            let function = |name: &str| FrameFunction {
                name: Some(name.to_owned()),
                ..FrameFunction::default()
            };
            let kept = without_inlined_entries(innermost_first.split(';').map(function).collect());
            let names: Vec<_> = kept.into_iter().filter_map(|kept| kept.name).collect();
            assert_eq!(names.join(";"), expected);
        }
    }

    #[test]
    fn a_frame_without_its_file_is_named_by_module_and_address() {
        let frame = NamedFrame::native("/opt/app".as_ref(), None, 0x1f, Detail::DebugInfo);
        assert_eq!((frame.function_name(), frame.name()), (None, "app+0x1f"));
    }
}
