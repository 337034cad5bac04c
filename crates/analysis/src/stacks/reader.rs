//! Reads a recording's stacks, and of its frames only those that are asked for.

use super::line::Line;
use super::stack::Stack;
use super::wrappers::Wrappers;
use ptally_store::{
    CallsiteId, Error, EventKind, Filter, FrameId, Function, MappingId, Metric, Recording,
    StackTree,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;
use std::rc::Rc;

/// Wrappers are learnt from the stacks that allocate the most, and from no more than these.
const STACKS_LEARNT_FROM: usize = 2000;

/// Turns the call sites of one recording into [`Stack`]s.
pub struct Reader<'a> {
    /// The recording.
    pub recording: &'a Recording,
    shows_all: bool,
    pub(crate) is_for_few: bool,
    /// These two are read at the first stack.
    modules: Option<FxHashMap<MappingId, String>>,
    wrappers: Option<Wrappers>,
    /// Where each frame's lines are in `frame_lines`. It is empty until they are asked for.
    frames: Vec<Range<usize>>,
    frame_lines: Vec<Rc<Line>>,
    functions: FxHashMap<Function, Rc<Line>>,
    last: LastStack,
    /// Equal lines are one allocation, so they compare by address.
    lines: FxHashSet<Rc<Line>>,
}

/// The stack that was read last, most of which the next one tends to share.
#[derive(Default)]
struct LastStack {
    /// Its call sites from the root, each with the number of lines up to and with its own.
    path: Vec<(CallsiteId, usize)>,
    /// It ends with those lines, leaf first.
    room: Vec<Rc<Line>>,
    /// The call sites of the next stack that it lacks.
    new: Vec<(CallsiteId, FrameId)>,
}

impl LastStack {
    fn length(&self) -> usize {
        self.path.last().map_or(0, |&(_, length)| length)
    }

    fn lines(&self) -> &[Rc<Line>] {
        &self.room[self.room.len() - self.length()..]
    }

    /// Adds a callee. It has at least one line.
    fn push(&mut self, callsite: CallsiteId, lines: &[Rc<Line>]) {
        let length = self.length() + lines.len();
        if length > self.room.len() {
            let filling = std::iter::repeat_n(Rc::clone(&lines[0]), length);
            self.room.splice(..0, filling);
        }
        let start = self.room.len() - length;
        self.room[start..start + lines.len()].clone_from_slice(lines);
        self.path.push((callsite, length));
    }
}

impl<'a> Reader<'a> {
    /// A reader that leaves out start-up, wrappers and interpreters.
    pub fn new(recording: &'a Recording) -> Self {
        Self {
            recording,
            shows_all: false,
            is_for_few: false,
            modules: None,
            wrappers: None,
            frames: Vec::new(),
            frame_lines: Vec::new(),
            functions: FxHashMap::default(),
            last: LastStack::default(),
            lines: FxHashSet::default(),
        }
    }

    /// The same, or one that leaves out nothing if it `shows_all`.
    pub fn showing(recording: &'a Recording, shows_all: bool) -> Self {
        Self {
            shows_all,
            ..Self::new(recording)
        }
    }

    /// A reader for a few stacks, whose cost does not grow with the recording. It knows wrappers
    /// by their names alone.
    pub fn for_few(recording: &'a Recording) -> Self {
        Self {
            is_for_few: true,
            wrappers: Some(Wrappers::default()),
            ..Self::new(recording)
        }
    }

    /// The stack that ends at `leaf`, as it is shown for `metric`.
    pub fn stack(&mut self, leaf: CallsiteId, metric: Metric) -> Result<Stack, Error> {
        if self.modules.is_none() {
            let modules = self.recording.mappings()?.into_iter();
            self.modules = Some(modules.map(|module| (module.id, module.name)).collect());
        }
        let is_of_heap = metric.event() == EventKind::Heap;
        if is_of_heap && !self.shows_all && self.wrappers.is_none() {
            self.wrappers = Some(self.learn_wrappers()?);
        }
        let alone: Vec<_>;
        let lines = if self.is_for_few && !self.recording.has_read_stacks() {
            let frames = self.recording.stack(leaf)?;
            let lines = (frames.iter()).flat_map(|it| Line::all_of(it, self.module(it.mapping)));
            alone = lines.map(Rc::new).collect();
            &alone
        } else {
            self.move_to(self.recording.stack_tree()?, leaf);
            self.last.lines()
        };
        Ok(match self.shows_all {
            true => Stack::whole(lines.to_vec()),
            false => Stack::arranged(lines, self.wrappers.as_ref().filter(|_| is_of_heap)),
        })
    }

    fn learn_wrappers(&mut self) -> Result<Wrappers, Error> {
        let (recording, all) = (self.recording, Filter::default());
        let stacks = match recording.largest_stacks(Metric::Allocated, &all, STACKS_LEARNT_FROM) {
            Err(Error::Absent(_)) => Vec::new(),
            stacks => stacks?,
        };
        let (tree, mut wrappers, mut lines) =
            (recording.stack_tree()?, Wrappers::default(), vec![]);
        for (leaf, amount) in stacks {
            lines.clear();
            for (_, frame) in tree.leaf_first(leaf).take(Wrappers::DEPTH) {
                let own = self.lines_of(tree, frame);
                lines.extend_from_slice(&self.frame_lines[own]);
                if Wrappers::are_enough(&lines) {
                    break;
                }
            }
            wrappers.learn(&lines, (amount.value / amount.count.max(1)).unsigned_abs());
        }
        Ok(wrappers)
    }

    /// Makes the stack that ends at `leaf` the last one.
    fn move_to(&mut self, tree: &StackTree, leaf: CallsiteId) {
        let LastStack { path, new, .. } = &mut self.last;
        let is_joined = tree.leaf_first(leaf).any(|(callsite, frame)| {
            // A caller's id is below its callee's.
            while path.pop_if(|last| last.0 > callsite).is_some() {}
            let is_shared = path.last().is_some_and(|last| last.0 == callsite);
            new.extend((!is_shared).then_some((callsite, frame)));
            is_shared
        });
        if !is_joined {
            path.clear();
        }
        while let Some((callsite, frame)) = self.last.new.pop() {
            let own = self.lines_of(tree, frame);
            self.last.push(callsite, &self.frame_lines[own]);
        }
    }

    /// Where the lines of `frame` are in `frame_lines`.
    #[inline]
    fn lines_of(&mut self, tree: &StackTree, frame: FrameId) -> Range<usize> {
        match self.frames.get(frame.index()) {
            Some(known) if !known.is_empty() => known.clone(),
            _ => self.add_frame(tree, frame),
        }
    }

    fn add_frame(&mut self, tree: &StackTree, frame: FrameId) -> Range<usize> {
        let start = self.frame_lines.len();
        for function in tree.functions(frame) {
            let known = self.functions.get(&function).cloned();
            let line = known.unwrap_or_else(|| self.add_function(tree, function));
            self.frame_lines.push(line);
        }
        self.frames.resize(tree.frame_count(), 0..0);
        self.frames[frame.index()] = start..self.frame_lines.len();
        start..self.frame_lines.len()
    }

    fn add_function(&mut self, tree: &StackTree, function: Function) -> Rc<Line> {
        let (symbol, module) = (tree.symbol(&function), self.module(function.mapping));
        let line = Line::of(function.kind, &symbol, function.is_symbol, module);
        let line = self.lines.get(&line).cloned().unwrap_or_else(|| {
            let line = Rc::new(line);
            self.lines.insert(Rc::clone(&line));
            line
        });
        self.functions.insert(function, Rc::clone(&line));
        line
    }

    /// The path of a frame's file.
    fn module(&self, mapping: Option<MappingId>) -> &str {
        let found = mapping.and_then(|id| self.modules.as_ref()?.get(&id));
        found.map_or("", String::as_str)
    }
}
