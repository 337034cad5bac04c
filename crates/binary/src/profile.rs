//! The names that a profile shows.

use crate::symbols::{Binding, NamedSymbol};
use crate::{Function, Module, SourceFrame, demangle};

/// One function at an address.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Frame {
    /// Demangled, and without parameters, return type, hash or clone suffix.
    pub name: Option<String>,
    /// The name as the linker or the debug information has it.
    pub linkage_name: Option<String>,
    /// The source file.
    pub file: Option<String>,
    /// The line within that file.
    pub line: Option<u32>,
    /// Whether this function was inlined into the next frame's.
    pub inlined: bool,
}

impl Module {
    /// The functions at `address`, innermost first. Empty if nothing is known about it.
    ///
    /// For a return address, pass the address before it: the call may end its line or function.
    pub fn symbolize(&self, address: u64) -> Vec<Frame> {
        self.frames(address, || self.source_frames(address))
    }

    /// As [`Module::symbolize`], but from symbol tables alone: no lines, and no inlined calls.
    pub fn name_only(&self, address: u64) -> Vec<Frame> {
        self.frames(address, Vec::new)
    }

    fn frames(&self, address: u64, sources: impl FnOnce() -> Vec<SourceFrame>) -> Vec<Frame> {
        if let Some(stub) = self.stub_at(address) {
            let name = stub
                .name
                .strip_suffix("@plt")
                .map(|name| demangle::short(name) + "@plt");
            return vec![Frame {
                name,
                linkage_name: Some(stub.name.clone()),
                ..Frame::default()
            }];
        }
        // Go's own table says as much as its DWARF, and need not be inflated.
        let (mut sources, aliases) = match self.go_frames(address) {
            Some(frames) => (frames, Vec::new()),
            None => (sources(), self.symbols_at(address)),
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
            let linkage_name = symbol.or_else(|| function?.raw_name());
            Frame {
                name: symbol
                    .map(demangle::short)
                    .or_else(|| short_name(function?))
                    .map(without_glibc_prefix),
                linkage_name: linkage_name.map(str::to_owned),
                file: source.place.file.as_deref().map(without_repeated_folder),
                line: Some(source.place.line).filter(|&line| line > 0),
                inlined,
            }
        };
        sources.iter().map(frame).collect()
    }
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
