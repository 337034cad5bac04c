//! JavaScript's functions in a stack that is read from outside.

use super::recent::RecentReads;
use crate::frames::{FrameReader, MachineFrame, Named, Runtime, Step, Thread, Unreadable};
use ptally_base::{Language, Origin, Provenance};
use ptally_frames::v8::{
    Caches, Call, Frame, Heap, Interrupted, Layout, MAJOR_VERSION, Running, Site, Stub,
};
use ptally_frames::{Memory, NativeFrame, Text};
use ptally_process::{Process, RuntimeFrame};
use rustc_hash::FxHashMap;
use std::cell::RefCell;
use std::sync::Arc;

/// How a process is known to have V8.
pub const RUNTIME: Runtime = Runtime {
    libraries: super::LIBRARIES,
    symbol: match MAJOR_VERSION.to_str() {
        Ok(symbol) => symbol,
        Err(_) => unreachable!(),
    },
    open: |process| Ok(Box::new(Reader::open(process)?)),
};

/// What the user is told of a V8 whose frames cannot be read.
pub const UNKNOWN: &str = "its stacks have no JavaScript functions: those are read only from the \
    usual builds of node 20, 22 and 24; `node --perf-basic-prof --interpreted-frames-native-stack` \
    names them without lines";

/// A program that makes code without end would otherwise make the caches grow without end.
const MOST_SITES: usize = 1 << 16;

/// Who wrote the JavaScript in `file`.
pub(crate) fn origin(file: &str) -> Origin {
    if file.starts_with("node:") {
        Origin::BuiltIn
    } else if file.split('/').any(|folder| folder == "node_modules") {
        Origin::Package
    } else {
        Origin::Client
    }
}

pub(super) struct Reader {
    layout: &'static Layout,
    caches: Box<Caches>,
    pub recent: RecentReads,
    /// Of the last frame that was interrupted.
    registers: Interrupted,
    /// By [`Running::key`], innermost first.
    sites: FxHashMap<u64, Vec<Named>>,
    stubs: FxHashMap<Stub, Arc<str>>,
}

/// The words of a thread's stack.
struct Stack<'a>(RefCell<&'a mut dyn FnMut(u64) -> Option<u64>>);

impl Memory for Stack<'_> {
    fn read(&self, address: u64, into: &mut [u8]) -> Option<()> {
        let word = (self.0.borrow_mut())(address)?.to_le_bytes();
        into.copy_from_slice(word.get(..into.len())?);
        Some(())
    }
}

impl FrameReader for Reader {
    fn step(
        &mut self,
        frame: &MachineFrame,
        registers: &[u64],
        _: &mut Thread,
        _: &mut Vec<Named>,
    ) -> Step {
        if frame.is_interrupted {
            self.registers = Interrupted::from_registers(registers);
        }
        Step::Native
    }

    fn insert(
        &mut self,
        frames: &[MachineFrame],
        thread: &mut Thread,
        found: &mut Vec<(usize, Named)>,
    ) {
        let stack = Stack(RefCell::new(&mut *thread.stack));
        self.recent.advance(thread.time);
        let mut interrupted_fp = None;
        for (index, machine) in frames.iter().enumerate() {
            if machine.is_interrupted {
                interrupted_fp = Some(machine.fp);
            }
            if !machine.is_generated && !machine.has_no_table {
                continue;
            }
            let frame = Frame {
                native: NativeFrame {
                    pc: machine.pc.wrapping_add(machine.is_interrupted.into()),
                    sp: machine.sp,
                    fp: machine.fp,
                },
                stack: &stack,
                is_generated: machine.is_generated,
                is_last_with_fp: frames.get(index + 1).is_none_or(|it| it.fp != machine.fp),
                interrupted: (interrupted_fp == Some(machine.fp)).then_some(self.registers),
                is_current: thread.is_stopped,
            };
            let names = self.names_in(&frame, thread.memory);
            found.extend(names.into_iter().map(|name| (index, name)));
        }
    }
}

impl Reader {
    pub fn open(process: &Process) -> Result<Self, Unreadable> {
        let found = crate::exporter(process, super::LIBRARIES, RUNTIME.symbol);
        let (module, version) = found.ok_or(Unreadable::NotYet)?;
        // While the loader maps a library, another part of the file may lie there.
        let is_mapped = process
            .region_at(version)
            .is_some_and(|it| it.protection.write);
        (process.u32(version).filter(|_| is_mapped)).ok_or(Unreadable::NotYet)?;
        let layout =
            Layout::find(|name| process.u32(process.symbol_in(module, name.to_str().ok()?)?));
        Ok(Self {
            layout: layout.ok_or_else(|| Unreadable::Unknown(UNKNOWN.to_owned()))?,
            caches: Box::default(),
            recent: RecentReads::default(),
            registers: Interrupted::default(),
            sites: FxHashMap::default(),
            stubs: FxHashMap::default(),
        })
    }

    /// What runs in `frame`, innermost first.
    pub fn names_in(
        &mut self,
        frame: &Frame<impl Memory>,
        memory: &dyn crate::frames::Memory,
    ) -> Vec<Named> {
        let (layout, caches) = (self.layout, &*self.caches);
        let sites = |is_fresh| {
            let memory = &self.recent.view(memory, frame.closure(), is_fresh);
            let heap = Heap {
                memory,
                layout,
                caches,
            };
            // Earlier reads are not of this moment, and must not pass for proof that code is absent.
            let is_current = frame.is_current && is_fresh;
            heap.sites(&Frame {
                is_current,
                ..*frame
            })
        };
        // Earlier reads know no code that is newer, and lead to objects that may have moved.
        let needs_reading = |site: &Option<Site>| match site {
            Some(Site::Function(running)) => {
                !self.sites.contains_key(&running.key) || (frame.is_current && !running.has_place())
            }
            site => matches!(site, Some(Site::Stub(Stub::Lost))),
        };
        let closure = frame.closure();
        let recalled = closure.filter(|&it| self.recent.is_trusted(it));
        let recalled = (recalled.map(|_| sites(false))).filter(|it| !it.iter().any(needs_reading));
        let sites = recalled.unwrap_or_else(|| sites(true));
        if let (None, Some(closure), Some(Site::Function(running))) =
            (recalled, closure, sites[1].or(sites[0]))
        {
            self.recent.confirm(closure, running.identity);
        }
        let heap = Heap {
            memory: &|address, into: &mut [u8]| memory.read(ptally_process::Address(address), into),
            layout,
            caches,
        };
        let mut names = Vec::new();
        for site in sites.into_iter().flatten() {
            let stub = match site {
                Site::Stub(stub) => stub,
                Site::Function(running) => {
                    match add_names(
                        &mut self.sites,
                        &heap,
                        &running,
                        frame.is_current,
                        &mut names,
                    ) {
                        Some(()) => continue,
                        None => Stub::Lost,
                    }
                }
            };
            let name = self.stubs.entry(stub).or_insert_with(|| stub.name().into());
            names.push(Named::Stub(Arc::clone(name)));
        }
        names
    }
}

/// Adds the calls of `running` to `names`, and remembers them in `sites`. A thread that `is_stopped`
/// may be in the midst of a collection, so a place that cannot be told is tried again the next time.
fn add_names(
    sites: &mut FxHashMap<u64, Vec<Named>>,
    heap: &Heap<impl Memory>,
    running: &Running,
    is_stopped: bool,
    names: &mut Vec<Named>,
) -> Option<()> {
    if let Some(known) = sites.get(&running.key) {
        names.extend_from_slice(known);
        return Some(());
    }
    let calls = heap.calls(running);
    let describe = |&call| describe(heap, call, running.is_compiled());
    let found: Vec<_> = calls
        .as_slice()
        .iter()
        .map(describe)
        .collect::<Option<_>>()?;
    names.extend_from_slice(&found);
    if !is_stopped || calls.as_slice().iter().all(Call::is_placed) {
        if sites.len() == MOST_SITES {
            sites.clear();
        }
        sites.insert(running.key, found);
    }
    Some(())
}

fn describe(heap: &Heap<impl Memory>, call: Call, is_compiled: bool) -> Option<Named> {
    let (mut function, mut file) = (Text::<256>::default(), Text::<1024>::default());
    let description = heap.describe(call, &mut function, &mut file)?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    let file = (!description.is_builtin).then(|| text(file.as_bytes()));
    Some(Named::Function(Arc::new(RuntimeFrame {
        function: text(function.as_bytes()),
        provenance: Provenance {
            language: Language::JavaScript,
            origin: file.as_deref().map_or(Origin::BuiltIn, origin),
        },
        file,
        line: description.line,
        is_compiled,
    })))
}
