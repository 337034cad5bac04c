//! The executables and libraries seen so far, each held open.
//!
//! A library that is deleted or replaced later therefore still resolves, and one that a
//! thousand processes load is read once.

use ptally_base::open_ordinary;
use ptally_binary::{Author, Detail, Module, NamedFrame};
use ptally_process::Pid;
use rustc_hash::FxHashMap;
use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// A module's place in [`Modules`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct ModuleId(pub u32);

/// One build of an executable or library.
#[derive(Clone)]
pub struct ModuleFile {
    /// Its path as the first process to load it saw it.
    pub path: PathBuf,
    /// Empty if it has none.
    pub build_id: Vec<u8>,
    /// Its contents, unless the file could not be had. Its frames then keep module and offset.
    pub object: Option<Arc<Module>>,
}

impl ModuleFile {
    /// The names of the frame at the file's own `address`.
    pub fn name_frame(&self, address: u64, detail: Detail) -> NamedFrame {
        NamedFrame::native(&self.path, self.object.as_deref(), address, detail)
    }
}

/// Whether `path` is the name that the agent has in a process's map.
pub fn names_agent(path: &Path) -> bool {
    let name = (path.file_name()).and_then(|name| name.as_encoded_bytes().strip_prefix(b"memfd:"));
    name.is_some_and(|name| name.starts_with(ptally_wire::IMAGE_NAME.as_bytes()))
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Key {
    BuildId(Vec<u8>),
    /// Device, inode, size and time of modification.
    File([u64; 5]),
    /// A module without a file that we could open.
    Name(PathBuf, Vec<u8>),
}

impl Key {
    fn of(file: &Metadata) -> Self {
        Self::File([
            file.dev(),
            file.ino(),
            file.size(),
            file.mtime() as u64,
            file.mtime_nsec() as u64,
        ])
    }
}

/// Every module of a recording.
#[derive(Default)]
pub struct Modules {
    files: Vec<ModuleFile>,
    /// Those that are the agent, which every frame of every stack is tested for.
    agents: Vec<ModuleId>,
    ids: FxHashMap<Key, ModuleId>,
    /// By the device and inode that the kernel gives for a mapping, with the time at which its
    /// file was last seen unchanged.
    mapped: FxHashMap<(u64, u64), (ModuleId, u64)>,
}

impl Modules {
    /// The module `id`.
    pub fn get(&self, id: ModuleId) -> &ModuleFile {
        &self.files[id.0 as usize]
    }

    /// Whether `id` is ptally's agent.
    pub fn is_agent(&self, id: ModuleId) -> bool {
        self.agents.contains(&id)
    }

    /// All modules, in the order of their ids.
    pub fn all(&self) -> &[ModuleFile] {
        &self.files
    }

    /// Finds or opens the module that a process knows as `path`.
    ///
    /// `candidates` are the places where its file may be, best first; they are looked at only if
    /// needed. If `build_id` is given, a file with another one is passed over.
    pub fn open(
        &mut self,
        path: &Path,
        build_id: Option<&[u8]>,
        candidates: impl IntoIterator<Item = PathBuf>,
    ) -> ModuleId {
        if let Some(&id) = build_id.and_then(|id| self.ids.get(&Key::BuildId(id.to_vec()))) {
            return id;
        }
        let found = candidates
            .into_iter()
            .find_map(|candidate| self.try_file(path, build_id, &candidate));
        found.unwrap_or_else(|| self.without_file(path, build_id.unwrap_or_default(), || None))
    }

    /// The module that an earlier mapping of `file` was, if `path` still leads to it unchanged.
    /// One look at the file serves all mappings up to that moment; this one was made at `time`.
    pub(crate) fn mapped_before(
        &mut self,
        file: (u64, u64),
        path: &Path,
        time: u64,
    ) -> Option<ModuleId> {
        let (id, seen) = self.mapped.get_mut(&file)?;
        if time >= *seen && !names_agent(path) {
            let now = ptally_os::now();
            (self.ids.get(&Key::of(&fs::metadata(path).ok()?))).filter(|&found| found == id)?;
            *seen = now;
        }
        Some(*id)
    }

    /// Notes that a mapping of `file`, a device and an inode, was the module `id`.
    pub(crate) fn note_mapped(&mut self, file: (u64, u64), id: ModuleId) {
        if self.get(id).object.is_some() {
            self.mapped.insert(file, (id, 0));
        }
    }

    /// Finds or adds a module that has no file, such as the vdso. `read` gives its contents.
    pub fn without_file(
        &mut self,
        name: &Path,
        build_id: &[u8],
        read: impl FnOnce() -> Option<Module>,
    ) -> ModuleId {
        let key = Key::Name(name.to_owned(), build_id.to_vec());
        if let Some(&id) = self.ids.get(&key) {
            return id;
        }
        let id = self.push(name, build_id.to_vec(), read());
        self.ids.insert(key, id);
        id
    }

    /// Finds or adds a module that another [`Modules`] has opened.
    pub fn adopt(&mut self, file: ModuleFile) -> ModuleId {
        let key = match &file.object {
            Some(_) if !file.build_id.is_empty() => Some(Key::BuildId(file.build_id.clone())),
            _ => None,
        };
        if let Some(&id) = key.as_ref().and_then(|key| self.ids.get(key)) {
            return id;
        }
        let id = self.add(file);
        self.ids.extend(key.map(|key| (key, id)));
        id
    }

    fn try_file(
        &mut self,
        path: &Path,
        wanted: Option<&[u8]>,
        candidate: &Path,
    ) -> Option<ModuleId> {
        let key = Key::of(&fs::metadata(candidate).ok().filter(Metadata::is_file)?);
        let is_wanted = |found: &[u8]| wanted.is_none_or(|wanted| found == wanted);
        if let Some(&id) = self.ids.get(&key) {
            return is_wanted(&self.get(id).build_id).then_some(id);
        }
        let file = open_ordinary(candidate, |status| Key::of(status) == key).ok()?;
        let object = Module::open(file, path).ok()?;
        let build_id = object.build_id().unwrap_or_default().to_vec();
        if !is_wanted(&build_id) {
            return None;
        }
        let by_build_id = (!build_id.is_empty()).then(|| Key::BuildId(build_id.clone()));
        let known = by_build_id
            .as_ref()
            .and_then(|key| self.ids.get(key).copied());
        let id = known.unwrap_or_else(|| self.push(path, build_id, Some(object)));
        // An inode number names a file only while the file is held open.
        let keys = by_build_id
            .into_iter()
            .chain(known.is_none().then_some(key));
        self.ids.extend(keys.map(|key| (key, id)));
        Some(id)
    }

    fn push(&mut self, path: &Path, build_id: Vec<u8>, object: Option<Module>) -> ModuleId {
        self.add(ModuleFile {
            path: path.to_owned(),
            build_id,
            object: object.map(Arc::new),
        })
    }

    fn add(&mut self, file: ModuleFile) -> ModuleId {
        let id = ModuleId(self.files.len() as u32);
        self.agents.extend(names_agent(&file.path).then_some(id));
        self.files.push(file);
        id
    }
}

/// Where to look for the file that `pid` has mapped at `address` under the name `path`.
///
/// The name comes first, in the process's own root. The kernel's link to the mapping, which
/// outlives a deletion, needs privileges; the executable's link does not.
pub fn places(pid: Pid, path: &Path, address: u64) -> impl Iterator<Item = PathBuf> + use<> {
    let process = PathBuf::from(format!("/proc/{pid}"));
    let named = [
        process
            .join("root")
            .join(path.strip_prefix("/").unwrap_or(path)),
        path.to_owned(),
    ];
    // A process may name any file, and must not get one read that it could not read itself.
    let folder = process.clone();
    let is_allowed = move |place: &PathBuf| match (folder.metadata(), place.metadata()) {
        (Ok(process), Ok(file)) => Author::of(&process).may_read(&file),
        _ => true,
    };
    let mapped = std::iter::once_with(move || {
        let links = fs::read_dir(process.join("map_files")).ok()?;
        let link = links
            .flatten()
            .map(|link| link.path())
            .find(|link| covers(link, address) == Some(true))?;
        let target = fs::read_link(&link).ok();
        let executable = process.join("exe");
        let is_executable = target.is_some() && fs::read_link(&executable).ok() == target;
        Some([Some(link), is_executable.then_some(executable), target])
    });
    named
        .into_iter()
        .filter(is_allowed)
        .chain(mapped.flatten().flatten().flatten())
}

/// Whether the link `START-END` in `map_files` is for a mapping that holds `address`.
fn covers(link: &Path, address: u64) -> Option<bool> {
    let (start, end) = link.file_name()?.to_str()?.split_once('-')?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    Some((hex(start)?..hex(end)?).contains(&address))
}
