//! One function of a stack, and whose code it is.

use super::wrappers::Likeness;
use ptally_base::{Language, Origin, printable};
use ptally_store::{Frame, FrameKind, Symbol};
use std::fmt;

const LONGEST_NAME: usize = 80;

/// The namespaces of the standard libraries of C++ and Rust, which are compiled into their users.
const STANDARD_NAMESPACES: [&str; 7] = [
    "std::",
    "__gnu_cxx::",
    "alloc::",
    "core::",
    "hashbrown::",
    "__rust",
    "__libc_",
];
/// The C library and the compilers' own.
const SYSTEM_MODULES: [&str; 9] = [
    "libc",
    "ld",
    "libdl",
    "libpthread",
    "libstdc++",
    "libc++",
    "libgcc_s",
    "libsystem_pthread",
    "dyld",
];
const INTERPRETERS: [&str; 12] = [
    "python", "java", "jvm", "jli", "node", "nodejs", "ruby", "perl", "php", "lua", "luajit", "tcl",
];
/// A source file or a module is not the user's if its path has one of these.
const INSTALLED: [&str; 9] = [
    "/usr/lib",
    "/usr/include/",
    "/usr/bin/",
    "/usr/sbin/",
    "/site-packages/",
    "/dist-packages/",
    "/node_modules/",
    "/.cargo/registry/",
    "/lib/jvm/",
];

/// What a function is to someone who looks for their own code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Role {
    /// The user's own, which they can edit.
    Client,
    /// A library's, or native code with no source line.
    Library,
    /// The standard library's, or the C library's.
    Standard,
    /// Native code of an interpreter or a virtual machine.
    Interpreter,
    /// A system call, or the kernel's own.
    Kernel,
    /// It stands for callers that are unknown.
    Truncated,
}

/// One function of a stack. Its text is safe to print.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Line {
    /// Its name, without template arguments.
    pub name: String,
    /// `file:line` without the folder, or nothing.
    pub place: String,
    /// Set for a function of a language that has a runtime.
    pub language: Option<Language>,
    pub(super) role: Role,
    /// Whether `name` is a function's, and not only an address.
    pub(super) is_named: bool,
    pub(super) likeness: Likeness,
}

/// Such as `job.py:24 load`.
impl fmt::Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.place.as_str() {
            "" => f.write_str(&self.name),
            place => write!(f, "{place} {}", self.name),
        }
    }
}

impl Line {
    /// The functions of `frame`, innermost first. `module` is the path of its file.
    pub(super) fn all_of(frame: &Frame, module: &str) -> Vec<Self> {
        let nameless = frame.symbols.is_empty().then(|| Symbol {
            name: frame.name.clone(),
            ..Symbol::default()
        });
        let line = |symbol| Self::of(frame.kind, symbol, nameless.is_none(), module);
        frame.symbols.iter().chain(&nameless).map(line).collect()
    }

    /// One function of a frame of that `kind`. Unless it `is_symbol`, it has only the frame's name.
    pub(super) fn of(kind: FrameKind, symbol: &Symbol, is_symbol: bool, module: &str) -> Self {
        let (name, role) = (shortened(&symbol.name), role_of(kind, symbol, module));
        let language = symbol.provenance.map(|from| from.language);
        let file = (symbol.file.as_deref()).and_then(|file| file.rsplit('/').next());
        Self {
            place: file.zip(symbol.line).map_or(String::new(), |(file, line)| {
                format!("{}:{line}", clipped(&printable(file)))
            }),
            language,
            role,
            is_named: is_symbol || role == Role::Kernel,
            likeness: match (language, is_symbol) {
                (None, true) => Likeness::of(&name),
                _ => Likeness::None,
            },
            name,
        }
    }

    /// What the lines of one function have in common: its name and its file.
    pub fn function(&self) -> (&str, &str) {
        let file = self.place.rsplit_once(':').map(|(file, _)| file);
        (&self.name, file.unwrap_or(&self.place))
    }

    /// The same function, at no line in particular.
    pub(super) fn without_number(&self) -> Self {
        Self {
            place: self.function().1.to_owned(),
            ..self.clone()
        }
    }
}

fn role_of(kind: FrameKind, symbol: &Symbol, module: &str) -> Role {
    let file = symbol.file.as_deref().unwrap_or_default();
    let is_installed = |path: &str| INSTALLED.iter().any(|part| path.contains(part));
    let name = symbol.name.trim_start_matches(['<', '&']);
    let is_standard = || {
        STANDARD_NAMESPACES.iter().any(|own| name.starts_with(own))
            || file.starts_with("/rustc/")
            || file.contains("/include/c++/")
            || SYSTEM_MODULES.contains(&stem(module))
    };
    match (kind, symbol.provenance.map(|from| from.origin)) {
        (FrameKind::Kernel, _) => Role::Kernel,
        (FrameKind::Truncated, _) => Role::Truncated,
        (_, Some(Origin::Client)) => Role::Client,
        (_, Some(Origin::Package)) => Role::Library,
        (_, Some(Origin::BuiltIn)) => Role::Standard,
        _ if is_interpreter(module) => Role::Interpreter,
        _ if is_standard() => Role::Standard,
        _ if symbol.line.is_none() || is_installed(file) || is_installed(module) => Role::Library,
        _ => Role::Client,
    }
}

/// Whether `frame` is native code that only runs source frames: an interpreter's, or what starts it.
pub(crate) fn is_machinery(frame: &Frame, symbol: Option<&Symbol>, module: &str) -> bool {
    let nameless = Symbol::default();
    let symbol = symbol.unwrap_or(&nameless);
    symbol.provenance.is_none()
        && matches!(
            role_of(frame.kind, symbol, module),
            Role::Interpreter | Role::Standard
        )
}

/// How near `frame` is to the user's own code. A stack is read from the innermost of its nearest.
pub(crate) fn nearness(frame: &Frame, symbol: Option<&Symbol>, module: &str) -> u8 {
    let nameless = Symbol::default();
    let known = symbol.unwrap_or(&nameless);
    match (role_of(frame.kind, known, module), known.provenance) {
        (Role::Client, _) => 5,
        (Role::Library, Some(_)) => 4,
        (_, Some(_)) => 3,
        (Role::Library | Role::Interpreter, _) => 1 + u8::from(symbol.is_some()),
        _ => 0,
    }
}

/// A module's name without its folder, version and suffix: `libpython` of `libpython3.11.so.1`.
fn stem(module: &str) -> &str {
    let name = module.rsplit('/').next().unwrap_or_default();
    let mut parts = name.split(|c: char| c.is_ascii_digit() || ".-".contains(c));
    parts.next().unwrap_or_default()
}

/// Whether the file `module` is an interpreter or a virtual machine.
pub(crate) fn is_interpreter(module: &str) -> bool {
    let stem = stem(module);
    INTERPRETERS.contains(&stem.strip_prefix("lib").unwrap_or(stem))
        || module.contains("/lib-dynload/")
}

/// A name without its template arguments, which can run to pages.
fn shortened(name: &str) -> String {
    let name = printable(name);
    let Some(first) = name.find('<') else {
        return clipped(&name);
    };
    let (mut short, mut depth) = (name[..first].to_owned(), 0);
    for (at, c) in name[first..].char_indices() {
        let is_word = |c: char| c.is_alphanumeric() || c == '_';
        let opens_arguments = || match short
            .trim_end_matches(|c| !is_word(c))
            .ends_with("operator")
        {
            true => name[first + at + 1..].starts_with(is_word),
            false => short.ends_with(is_word),
        };
        match c {
            '<' if depth > 0 || opens_arguments() => depth += 1,
            '>' if depth > 0 => depth -= 1,
            _ if depth == 0 => short.push(c),
            _ => {}
        }
    }
    clipped(&short)
}

/// The end of a long name, which tells more than its namespaces.
fn clipped(name: &str) -> String {
    let cut = || name.char_indices().nth_back(LONGEST_NAME - 1);
    match (name.len() > LONGEST_NAME).then(cut).flatten() {
        Some((cut @ 1.., _)) => format!("…{}", &name[cut..]),
        _ => name.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn template_arguments_go_and_operators_stay() {
        assert_eq!(
            shortened("std::map<int, std::less<int> >::operator<<"),
            "std::map::operator<<"
        );
        assert_eq!(
            shortened("<alloc::vec::Vec<T> as Extend<T>>::extend"),
            "<alloc::vec::Vec as Extend>::extend"
        );
        assert_eq!(shortened("std::operator+<char, a<b> >"), "std::operator+");
        let long = shortened(&format!("{}run", "é::".repeat(99)));
        assert!(long.starts_with('…') && long.ends_with("::run") && long.chars().count() == 81);
    }

    #[test]
    fn an_interpreter_is_known_by_its_whole_name() {
        for module in ["/usr/bin/python3.11", "libruby-3.1.so.3.1", "libjvm.so"] {
            assert!(is_interpreter(module), "{module}");
        }
        for module in ["/opt/python/app", "node_exporter", "libnodegraph.so", ""] {
            assert!(!is_interpreter(module), "{module}");
        }
    }
}
