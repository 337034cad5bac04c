//! Finds the allocators that are built into a module, by their symbols.

use super::functions::{self, Known};
use super::hooks::Function;
use ptally_agent::placed::layout::{Effect, SIGNS_OF_ALLOCATOR, UNMEASURED};
use ptally_binary::Module;
use rustc_hash::FxHashMap;
use std::sync::{Arc, Mutex};

/// An allocator's entry points, which may all have one prefix.
struct Family {
    /// One of these is there, if the allocator is. A linker drops what is not called.
    marks: &'static [&'static str],
    /// So is one of these, which tells it from a namesake.
    proofs: &'static [&'static str],
    functions: &'static [&'static [Known]],
    /// Functions that tell a block's usable size.
    measures: &'static [&'static str],
}

const IN_C: [Family; 3] = [
    Family {
        marks: &["mallocx", "sdallocx", "mallctl"],
        proofs: &["mallocx", "dallocx", "sdallocx"],
        functions: &[functions::OF_ALLOCATOR, functions::SLOW_WAYS],
        measures: &["malloc_usable_size", "sallocx"],
    },
    Family {
        marks: &["mi_free"],
        proofs: &["mi_malloc", "mi_malloc_aligned"],
        functions: &[functions::OF_MIMALLOC],
        measures: &["mi_usable_size"],
    },
    Family {
        marks: &["tc_free"],
        proofs: &["tc_malloc_size", "tc_version"],
        functions: &[functions::OF_TCMALLOC],
        measures: &["tc_malloc_size"],
    },
];

const RUST: Family = Family {
    marks: &["__rust_dealloc"],
    proofs: &["__rust_alloc"],
    functions: &[functions::OF_RUST],
    measures: &[],
};

/// Longer names are not looked at.
const LONGEST_NAME: usize = 96;

/// Rust mangles these names with their length and a hash of its version.
fn plain(name: &str) -> &str {
    let start = name.rfind("__rust_").or_else(|| name.rfind("__rdl_"));
    &name[start.filter(|_| name.starts_with("_R")).unwrap_or(0)..]
}

/// The entry points in `object`, at the file's own addresses. `is_executable` makes a `malloc` that
/// is defined beside them the program's.
pub fn entry_points(object: &Module, is_executable: bool) -> Arc<[Function]> {
    type ByBuildId = Vec<(Vec<u8>, Arc<[Function]>)>;
    /// Workers and repeated commands have the same files, and their symbols can be millions.
    static FOUND: Mutex<ByBuildId> = Mutex::new(Vec::new());
    let (Some(build), Ok(mut found)) = (object.build_id(), FOUND.lock()) else {
        return search(object, is_executable).into();
    };
    let known = found.iter().position(|(other, _)| other == build);
    let index = known.unwrap_or_else(|| {
        found.push((build.to_vec(), search(object, is_executable).into()));
        found.len() - 1
    });
    Arc::clone(&found[index].1)
}

fn search(object: &Module, is_executable: bool) -> Vec<Function> {
    let imports = |name: &str| object.imports(name);
    let mut signs = SIGNS_OF_ALLOCATOR
        .iter()
        .filter_map(|sign| sign.to_str().ok());
    let is_static = is_executable && !object.has_interpreter();
    // A library that exports `malloc` is an allocator itself, and is hooked if it is the program's.
    if !is_static && !signs.any(imports) || !is_executable && object.exports("malloc") {
        return Vec::new();
    }
    let marks = IN_C.iter().chain([&RUST]).flat_map(|family| family.marks);
    if !object.may_name(&marks.copied().collect::<Vec<_>>()) {
        return Vec::new();
    }
    let words = [
        "alloc", "mallctl", "free", "align", "_Zn", "_Zd", "mi_", "tc_",
    ];
    let found = object.functions_named(LONGEST_NAME, |name| {
        words.iter().any(|word| name.contains(word))
    });
    let symbols: FxHashMap<_, _> = (found.iter())
        .map(|(name, address)| (plain(name), *address))
        .collect();

    let mut all = Vec::new();
    for family in &IN_C {
        let prefixes = symbols.keys().flat_map(|name| {
            family
                .marks
                .iter()
                .filter_map(|mark| name.strip_suffix(mark))
        });
        // An underscore alone marks an allocator's inner functions.
        let mut prefixes: Vec<_> = prefixes
            .filter(|&it| it.is_empty() || it.len() > 1 && it.ends_with('_'))
            .collect();
        prefixes.sort_unstable();
        prefixes.dedup();
        for prefix in prefixes {
            add(&mut all, &symbols, family, prefix);
            // In a static program that may be the C library's, and is hooked already.
            if prefix.is_empty() && is_executable && !is_static && symbols.contains_key("malloc") {
                let standard = Family {
                    functions: &[functions::OF_ALLOCATOR, functions::OPERATORS],
                    ..*family
                };
                add(&mut all, &symbols, &standard, prefix);
            }
        }
    }
    // Rust's own calls `malloc`, and one that is wrapped in ptally's `Profiled` tells of its blocks.
    let is_seen = symbols.contains_key("__rdl_alloc") || imports("ptally_v1_allocated");
    if all.is_empty() && !is_seen && RUST.marks.iter().all(|mark| symbols.contains_key(mark)) {
        add(&mut all, &symbols, &RUST, "");
    }
    all
}

/// Adds the functions of `family` that are there with `prefix`.
fn add(all: &mut Vec<Function>, symbols: &FxHashMap<&str, u64>, family: &Family, prefix: &str) {
    let find = |name: &str| symbols.get([prefix, name].concat().as_str()).copied();
    if family.proofs.iter().all(|name| find(name).is_none()) {
        return;
    }
    let measure = family.measures.iter().find_map(|name| find(name));
    // Other operators may be the program's own, whose twins do something else.
    let has_plain_operators = ["mi_new", "tc_new"]
        .into_iter()
        .any(|name| find(name).is_some());
    for &known in family.functions.iter().copied().flatten() {
        if let Some(address) =
            find(known.name).filter(|&at| all.iter().all(|other| other.address != at))
        {
            let twin = match known.name.starts_with("_Z") {
                true => find(&[known.name, functions::NOTHROW].concat()),
                false => find(&[known.name, "_nothrow"].concat()),
            };
            all.push(Function {
                known,
                address,
                segment: 0..0,
                is_leaf: false,
                twin: twin.filter(|_| known.hook.effect == Effect::New && has_plain_operators),
                measure: Some(measure.unwrap_or(UNMEASURED)),
            });
        }
    }
}

#[cfg(test)]
mod tests {
    use super::plain;

    #[test]
    fn rusts_shims_are_known_with_and_without_mangling() {
        assert_eq!(
            plain("_RNvCsfQndA1Szgsd_7___rustc14___rust_dealloc"),
            "__rust_dealloc"
        );
        assert_eq!(plain("__rust_alloc"), "__rust_alloc");
        assert_eq!(plain("my__rust_alloc"), "my__rust_alloc");
    }
}
