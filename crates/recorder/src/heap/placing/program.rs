//! What must be known of a program to place the agent in it. Reading it changes nothing.

use super::built_in;
use super::functions::{self, Known};
use super::hooks::{Function, segment_at};
use super::remains::Leftovers;
use crate::modules;
use crate::unwind::function_entries;
use ptally_agent::placed::layout::{Effect, Orders};
use ptally_base::{Diagnostic, open_ordinary};
use ptally_os::linux::injection::Injectee;
use ptally_process::{Address, Module, Process, Region};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// How far the program has come.
#[derive(Clone, Copy, PartialEq)]
pub enum Moment {
    /// Not even its loader has run.
    Exec,
    /// It is at its entry point, or beyond.
    Loaded,
}

pub struct Program {
    /// Those that do not depend on where the agent goes.
    pub orders: Orders,
    pub regions: Vec<Region>,
    pub functions: Vec<Function>,
    /// The bytes of executable pages that belong to no segment, in modules that are never unloaded.
    pub caves: Vec<Range<u64>>,
    pub leftovers: Leftovers,
    /// The modules with hooks that could be unloaded, and the first bytes of each.
    pub unloadable: Vec<(Range<u64>, Vec<u8>)>,
    /// The executable's entry point, and the segment that holds it.
    pub entry_point: (u64, Range<u64>),
    /// If the executable has no `.eh_frame_hdr`: each function's address and its entry's, in order.
    pub unwind_entries: Vec<(u64, u64)>,
}

fn numbers(range: &Range<Address>) -> Range<u64> {
    range.start.0..range.end.0
}

/// The modules in the order in which the loader searches them, and its `r_debug`.
fn loader_list<'a>(process: &'a Process) -> Option<(u64, Vec<Option<&'a Module>>)> {
    const MOST_MODULES: usize = 1 << 14;
    let of_musl = || process.pointer(process.symbol("_dl_debug_addr")?.1);
    let of_glibc = || process.symbol("_r_debug").map(|(_, address)| address);
    let rendezvous = of_musl().or_else(of_glibc)?;
    let links = std::iter::successors(process.pointer(rendezvous + 8), |&link| {
        process.pointer(link + 24)
    });
    let module = |link: Address| {
        let dynamic = process.pointer(link + 16)?;
        // The vdso may lie between the loader's segments, whose caves would then be given out twice.
        let is_vdso = (process.region_at(dynamic)).is_some_and(|region| region.name == "[vdso]");
        process.module_at(dynamic).filter(|_| !is_vdso)
    };
    Some((rendezvous.0, links.take(MOST_MODULES).map(module).collect()))
}

fn caves_of(process: &Process, module: &Module) -> Vec<Range<u64>> {
    let page = process.page_size();
    let ends = module.code.iter().map(numbers).flat_map(|code| {
        [
            code.end..code.end.next_multiple_of(page),
            code.start / page * page..code.start,
        ]
    });
    let is_code = |cave: &Range<u64>| {
        let region = process.region_at(Address(cave.start));
        region.is_some_and(|region| region.protection.execute && !region.protection.write)
    };
    ends.filter(|cave| !cave.is_empty() && is_code(cave))
        .collect()
}

/// What follows the vdso's image, which ends with its section headers.
fn cave_of_vdso(process: &Process) -> Option<Range<u64>> {
    let vdso = (process.regions().iter()).find(|region| region.name == "[vdso]")?;
    let headers = u64::from(process.u16(vdso.start + 60)?) * 64;
    let end = vdso
        .start
        .0
        .checked_add(process.u64(vdso.start + 40)?)?
        .checked_add(headers)?;
    (end < vdso.end.0).then_some(end..vdso.end.0)
}

/// The entry points of the allocators that are built into `module`.
fn built_into(process: &Process, module: &Module, is_executable: bool) -> Vec<Function> {
    let (path, start) = (Path::new(&module.path), module.range.start);
    let inode = process.region_at(start).map(|region| region.inode);
    let open = |place: PathBuf| {
        let file = open_ordinary(&place, |file| Some(file.ino()) == inode).ok()?;
        ptally_binary::Module::open(file, path).ok()
    };
    let Some(object) = modules::places(process.snapshot().pid, path, start.0).find_map(open) else {
        return Vec::new();
    };
    let found = built_in::entry_points(&object, is_executable);
    found
        .iter()
        .filter_map(|it| it.loaded(process, module.bias))
        .collect()
}

impl Program {
    pub fn read(injectee: &Injectee, moment: Moment) -> Result<Self, Diagnostic> {
        let unknown = |what| Diagnostic::new(format!("{what} cannot be found"));
        let view = injectee.view().map_err(|error| Diagnostic::from(&error))?;
        let process = Process::new(&view, false);
        let entry = injectee.entry_point().unwrap_or(0);
        let started = process.module_at(Address(entry));
        let is_native = |module: &&Module| {
            let machine = if cfg!(target_arch = "x86_64") {
                62
            } else {
                183
            };
            !module.is_32_bit && process.u16(module.range.start + 18) == Some(machine)
        };
        let started = (started.filter(is_native))
            .ok_or_else(|| Diagnostic::new("it is built for another processor or word size"))?;

        let listed = loader_list(&process).filter(|_| moment == Moment::Loaded);
        let (rendezvous, mut list) = listed.unwrap_or_default();
        let exports = |module: Option<&Module>, name| process.symbol_in(module?, name);
        let is_static = list.is_empty() && process.symbol("_dl_debug_addr").is_none();
        if list.is_empty() {
            let loader = process
                .symbol("_dl_debug_addr")
                .map(|(module, _)| Some(module));
            list = [Some(started)].into_iter().chain(loader).collect();
        }
        let executable = list[0].ok_or_else(|| unknown("its executable"))?;
        // glibc appends to its list, so all before a module that the program started with stay.
        // musl unloads nothing.
        let stays =
            |module| exports(module, "gnu_get_libc_version").or(exports(module, "_r_debug"));
        let last = list.iter().rposition(|&module| stays(module).is_some());
        list.truncate(last.map_or(list.len(), |last| last + 1));

        let open = |file| ptally_binary::Module::open(file, executable.path.as_ref()).ok();
        let is_started = std::ptr::eq(executable, started);
        let object = (injectee.executable().ok().filter(|_| is_started)).and_then(open);
        let file = object.as_ref().filter(|_| is_static);
        let find = |module: &Module, name: &str| match &file {
            Some(file) => {
                let symbol = file.symbol(name).filter(|symbol| symbol.address != 0)?;
                Some(module.bias.wrapping_add(symbol.address))
            }
            None => process.symbol_in(module, name).map(|address| address.0),
        };
        let lasting = || list.iter().flatten().copied();
        let first_with = |name| lasting().find(|module| find(module, name).is_some());
        let allocator = first_with("malloc").ok_or_else(|| match is_static {
            true => Diagnostic::new("it is statically linked, and has no symbol for malloc")
                .help("link it without stripping, or install its debug file"),
            false => unknown("its malloc"),
        })?;
        let libc = first_with("__libc_start_main").ok_or_else(|| unknown("glibc or musl"))?;
        let has = |module, names: &[&str]| names.iter().any(|name| find(module, name).is_some());
        let is_glibc = has(libc, &["gnu_get_libc_version", "__libc_setup_tls"]);
        let is_jemalloc = has(allocator, &["mallctl"]);
        let is_libcs = std::ptr::eq(allocator, libc)
            && !is_jemalloc
            && !has(allocator, &["mi_malloc", "tc_malloc"])
            && has(
                allocator,
                &[
                    "gnu_get_libc_version",
                    "_int_malloc",
                    "_dl_debug_addr",
                    "__malloc_context",
                ],
            );

        // Those of an executable may be the program's own, whose twins do something else.
        let has_plain_operators =
            !std::ptr::eq(allocator, executable) || has(allocator, &["mi_new", "tc_new"]);
        let mut functions: Vec<Function> = Vec::new();
        let mut add = |module: Option<&Module>, all: &[Known]| {
            for &known in all {
                let module = module.or_else(|| first_with(known.name));
                if let Some(address) = module.and_then(|module| find(module, known.name))
                    && let Some(segment) = segment_at(&process, address)
                    && functions.iter().all(|other| other.address != address)
                {
                    let is_leaf = known.name == "malloc" && (is_libcs || is_jemalloc);
                    let twin =
                        module.filter(|_| known.hook.effect == Effect::New && has_plain_operators);
                    let name = [known.name, functions::NOTHROW].concat();
                    functions.push(Function {
                        twin: twin.and_then(|module| find(module, &name)),
                        known,
                        address,
                        segment,
                        is_leaf,
                        measure: None,
                    });
                }
            }
        };
        add(Some(allocator), functions::OF_ALLOCATOR);
        if !is_libcs {
            add(Some(allocator), functions::OPERATORS);
        }
        add(Some(libc), functions::OF_LIBC);
        if !is_glibc {
            add(Some(libc), functions::OF_MUSL);
        }
        if !is_static {
            // Before glibc 2.34, `dlclose` was in a library of its own.
            let in_libc = |known: &Known| find(libc, known.name).map(|_| libc);
            (functions::OF_SHARED_LIBC.iter()).for_each(|known| add(in_libc(known), &[*known]));
        }

        let mut unloadable = Vec::new();
        for module in process
            .modules()
            .iter()
            .filter(|_| moment == Moment::Loaded)
        {
            let is_executable = std::ptr::eq(module, executable);
            let mut found = built_into(&process, module, is_executable);
            // Blocks from its `malloc` may be freed through functions that have no name.
            let is_unnamed =
                |object: &ptally_binary::Module| object.imports("madvise") && found.is_empty();
            if is_executable
                && std::ptr::eq(module, allocator)
                && object.as_ref().is_some_and(is_unnamed)
            {
                let why = "it has an allocator built in, and no symbols for all its entry points";
                return Err(Diagnostic::new(why).help("install its debug file"));
            }
            found.retain(|new| functions.iter().all(|other| other.address != new.address));
            if !found.is_empty() && !lasting().any(|other| std::ptr::eq(other, module)) {
                let start = process.bytes(module.range.start..module.range.start + 1024);
                unloadable.push((numbers(&module.range), start.unwrap_or_default()));
            }
            for old in &mut functions {
                old.is_leaf &= found.iter().all(|new| new.segment != old.segment);
            }
            functions.extend(found);
        }

        let stack = (process.regions().iter()).find(|region| region.name == "[stack]");
        let mut caves: Vec<_> = lasting()
            .flat_map(|module| caves_of(&process, module))
            .collect();
        caves.extend(cave_of_vdso(&process));
        let code_of = |module: &Module| module.code.first().map_or(0, |code| code.start.0);
        let entries = object
            .as_ref()
            .filter(|_| moment == Moment::Loaded)
            .map(function_entries);
        let biased = |(code, entry): (u64, u64)| {
            (
                executable.bias.wrapping_add(code),
                executable.bias.wrapping_add(entry),
            )
        };
        Ok(Self {
            orders: Orders {
                executable: executable.range.start.0,
                executable_bias: executable.bias,
                rendezvous,
                lasting_modules: list.len() as u64,
                allocator: code_of(allocator),
                libc: code_of(libc),
                is_glibc: is_glibc.into(),
                has_glibc_chunks: (is_glibc && is_libcs).into(),
                usable_size: find(allocator, "malloc_usable_size").unwrap_or(0),
                page_size: process.page_size(),
                first_stack: stack.ok_or_else(|| unknown("its first stack"))?.end.0,
                ..Orders::default()
            },
            leftovers: Leftovers::find(injectee, process.regions(), &caves),
            regions: process.regions().to_vec(),
            functions,
            unloadable,
            caves,
            entry_point: (entry, segment_at(&process, entry).unwrap_or_default()),
            unwind_entries: entries.into_iter().flatten().map(biased).collect(),
        })
    }
}
