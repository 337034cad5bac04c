//! Reads a recording's stacks, and of its frames only those that are asked for.

use super::line::Line;
use super::stack::Stack;
use super::wrappers::Wrappers;
use ptally_store::{
    Callsite, CallsiteId, Error, EventKind, Filter, Frame, FrameId, MappingId, Metric, Recording,
};
use rustc_hash::{FxHashMap, FxHashSet};
use std::collections::VecDeque;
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
    /// These three are read at the first stack.
    callsites: Vec<Callsite>,
    modules: FxHashMap<MappingId, String>,
    wrappers: Option<Wrappers>,
    /// Where each frame's lines are in `frame_lines`.
    frames: FxHashMap<FrameId, Range<usize>>,
    frame_lines: Vec<Rc<Line>>,
    /// The last stack, most of which the next one tends to share: its call sites from the root,
    /// each with its number of lines, and those lines from the leaf.
    last_path: Vec<(CallsiteId, usize)>,
    last_lines: VecDeque<Rc<Line>>,
    /// Equal lines are one allocation, so they compare by address.
    lines: FxHashSet<Rc<Line>>,
}

impl<'a> Reader<'a> {
    /// A reader that leaves out start-up, wrappers and interpreters.
    pub fn new(recording: &'a Recording) -> Self {
        Self {
            recording,
            shows_all: false,
            is_for_few: false,
            callsites: Vec::new(),
            modules: FxHashMap::default(),
            wrappers: None,
            frames: FxHashMap::default(),
            frame_lines: Vec::new(),
            last_path: Vec::new(),
            last_lines: VecDeque::new(),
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
        self.prepare()?;
        let is_of_heap = metric.event() == EventKind::Heap;
        if is_of_heap && !self.shows_all && self.wrappers.is_none() {
            self.wrappers = Some(self.learn_wrappers()?);
        }
        if self.is_for_few {
            let frames = self.recording.stack(leaf)?;
            let lines = frames.iter().flat_map(|frame| self.lines_in(frame));
            self.last_lines = lines.map(Rc::new).collect();
        } else {
            self.move_to(leaf)?;
        }
        let lines = self.last_lines.make_contiguous();
        Ok(match self.shows_all {
            true => Stack::whole(lines.to_vec()),
            false => Stack::arranged(lines, self.wrappers.as_ref().filter(|_| is_of_heap)),
        })
    }

    fn learn_wrappers(&mut self) -> Result<Wrappers, Error> {
        let mut wrappers = Wrappers::default();
        let stacks = match (self.recording).by_stack(Metric::Allocated, &Filter::default()) {
            Err(Error::Absent(_)) => Vec::new(),
            stacks => stacks?,
        };
        for (leaf, amount) in stacks.into_iter().take(STACKS_LEARNT_FROM) {
            let size = amount.value / amount.count.max(1);
            let (mut lines, mut next) = (Vec::new(), Some(leaf));
            for _ in 0..Wrappers::DEPTH {
                let Some(callsite) = self.callsite(next) else {
                    break;
                };
                let own = self.lines_of(callsite.frame)?;
                lines.extend_from_slice(&self.frame_lines[own]);
                next = callsite.parent;
            }
            wrappers.learn(&lines, size.unsigned_abs());
        }
        Ok(wrappers)
    }

    fn prepare(&mut self) -> Result<(), Error> {
        if self.modules.is_empty() && self.callsites.is_empty() {
            let modules = self.recording.mappings()?.into_iter();
            self.modules = modules.map(|module| (module.id, module.name)).collect();
        }
        if self.callsites.is_empty() && !self.is_for_few {
            self.callsites = self.recording.callsites()?;
        }
        Ok(())
    }

    fn callsite(&self, id: Option<CallsiteId>) -> Option<Callsite> {
        self.callsites.get(id?.index()).copied()
    }

    /// Makes the stack that ends at `leaf` the last one.
    fn move_to(&mut self, leaf: CallsiteId) -> Result<(), Error> {
        let (mut new, mut next) = (Vec::new(), self.callsite(Some(leaf)));
        loop {
            // A caller's id is below its callee's.
            let is_left = |last: &mut (CallsiteId, usize)| next.is_none_or(|next| last.0 > next.id);
            while let Some((_, count)) = self.last_path.pop_if(is_left) {
                (0..count).for_each(|_| drop(self.last_lines.pop_front()));
            }
            let shared = self.last_path.last().map(|last| last.0);
            let Some(callsite) = next.filter(|next| Some(next.id) != shared) else {
                break;
            };
            new.push(callsite);
            next = self.callsite(callsite.parent);
        }
        for callsite in new.into_iter().rev() {
            let own = self.lines_of(callsite.frame)?;
            self.last_path.push((callsite.id, own.len()));
            for line in self.frame_lines[own].iter().rev() {
                self.last_lines.push_front(Rc::clone(line));
            }
        }
        Ok(())
    }

    /// Where the lines of `frame` are in `frame_lines`.
    fn lines_of(&mut self, frame: FrameId) -> Result<Range<usize>, Error> {
        if let Some(known) = self.frames.get(&frame) {
            return Ok(known.clone());
        }
        let start = self.frame_lines.len();
        for line in self.lines_in(&self.recording.frame(frame)?) {
            let line = self.lines.get(&line).cloned().unwrap_or_else(|| {
                let line = Rc::new(line);
                self.lines.insert(Rc::clone(&line));
                line
            });
            self.frame_lines.push(line);
        }
        let own = start..self.frame_lines.len();
        self.frames.insert(frame, own.clone());
        Ok(own)
    }

    fn lines_in(&self, frame: &Frame) -> Vec<Line> {
        let module = frame.mapping.and_then(|id| self.modules.get(&id));
        Line::all_of(frame, module.map_or("", String::as_str))
    }
}
