//! Turns the mappings that the kernel reports into modules of an [`AddressSpace`].

use crate::modules::{self, ModuleId, Modules};
use crate::space::{AddressSpace, Mapping};
use ptally_binary::Module;
use ptally_os::CodeMapping;
use ptally_process::Tid;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Notes that the thread `tid` made `mapping` at `time`. `link`, if given, surely leads to its file.
pub fn note_mapping(
    space: &mut AddressSpace,
    modules: &mut Modules,
    tid: Tid,
    mapping: &CodeMapping,
    link: Option<PathBuf>,
    time: u64,
) {
    let range = mapping.range.clone();
    match module_of(modules, tid, mapping, link, time) {
        Some(module) => {
            let bias = bias(modules.get(module).object.as_deref(), mapping);
            space.map(
                Mapping {
                    range,
                    module,
                    bias,
                },
                time,
            );
        }
        None => space.unmap(range, time),
    }
}

/// `None` for generated code, and for what is not code.
fn module_of(
    modules: &mut Modules,
    tid: Tid,
    mapping: &CodeMapping,
    link: Option<PathBuf>,
    time: u64,
) -> Option<ModuleId> {
    let name = mapping.path.as_os_str().as_bytes();
    #[cfg(target_os = "linux")]
    if name == b"[vdso]" && mapping.range.start > u64::from(u32::MAX) {
        return Some(modules.without_file(&mapping.path, &[], || {
            Module::from_bytes(ptally_os::linux::tasks::vdso()?).ok()
        }));
    }
    if mapping.inode == 0 || !mapping.executable {
        return None;
    }
    let path = Path::new(OsStr::from_bytes(
        name.strip_suffix(b" (deleted)").unwrap_or(name),
    ));
    let file = (mapping.device, mapping.inode);
    if let Some(known) = modules.mapped_before(file, path, time) {
        return Some(known);
    }
    // The name may lead to another file by now. An overlay reports other numbers to `stat` than
    // in the map, so there the process's own view of the name has to do.
    let is_the_file = |place: &PathBuf| {
        place.metadata().is_ok_and(|file| {
            let renumbered = file.dev() != mapping.device && place.starts_with("/proc");
            file.ino() == mapping.inode || (renumbered && path == mapping.path)
        })
    };
    // The agent's file has no name, but we hold it open.
    let ours = modules::names_agent(path)
        .then(|| std::fs::read_dir("/proc/self/fd").ok())
        .flatten();
    let ours = ours
        .into_iter()
        .flatten()
        .flatten()
        .map(|entry| entry.path());
    let ours = ours.filter(|link| link.read_link().is_ok_and(|target| target == mapping.path));
    let places = ours
        .chain(modules::places(tid.as_pid(), path, mapping.range.start))
        .filter(is_the_file);
    let module = modules.open(path, None, link.into_iter().chain(places));
    modules.note_mapped(file, module);
    let is_shared_memory = [&b"/memfd:"[..], b"/dev/", b"/SYSV"]
        .iter()
        .any(|kind| name.starts_with(kind));
    (modules.get(module).object.is_some() || !is_shared_memory).then_some(module)
}

/// Without the file, addresses in a module are file offsets.
fn bias(module: Option<&Module>, mapping: &CodeMapping) -> u64 {
    let end = mapping
        .offset
        .saturating_add(mapping.range.end - mapping.range.start);
    // Segments may share a page of the file, so the offset alone does not tell which is mapped.
    let segment = (module.into_iter().flat_map(Module::segments))
        .filter(|part| {
            part.offset < end && mapping.offset < part.offset.saturating_add(part.file_size)
        })
        .min_by_key(|part| !part.executable);
    let shift = segment.map_or(0, |part| part.address.wrapping_sub(part.offset));
    mapping
        .range
        .start
        .wrapping_sub(mapping.offset)
        .wrapping_sub(shift)
}
