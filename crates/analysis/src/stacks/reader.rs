//! Reads a recording's stacks, and of its frames only those that are asked for.

use super::line::Line;
use super::stack::Stack;
use super::wrappers::Wrappers;
use ptally_store::{
    Callsite, CallsiteId, Error, EventKind, Filter, Frame, FrameId, MappingId, Metric, Recording,
};
use rustc_hash::{FxHashMap, FxHashSet};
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
    frames: FxHashMap<FrameId, (u32, u32)>,
    frame_lines: Vec<Rc<Line>>,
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
        let lines = self.lines_of(leaf, usize::MAX)?;
        if self.shows_all {
            return Ok(Stack::whole(lines));
        } else if metric.event() != EventKind::Heap {
            return Ok(Stack::arranged(&lines, None));
        } else if self.wrappers.is_none() {
            self.wrappers = Some(self.learn_wrappers()?);
        }
        Ok(Stack::arranged(&lines, self.wrappers.as_ref()))
    }

    fn learn_wrappers(&mut self) -> Result<Wrappers, Error> {
        let mut wrappers = Wrappers::default();
        let stacks = match (self.recording).by_stack(Metric::Allocated, &Filter::default()) {
            Err(Error::Absent(_)) => Vec::new(),
            stacks => stacks?,
        };
        for (leaf, amount) in stacks.into_iter().take(STACKS_LEARNT_FROM) {
            let size = amount.value / amount.count.max(1);
            wrappers.learn(&self.lines_of(leaf, Wrappers::DEPTH)?, size.unsigned_abs());
        }
        Ok(wrappers)
    }

    /// The lines of the `depth` frames nearest to `leaf`.
    fn lines_of(&mut self, leaf: CallsiteId, depth: usize) -> Result<Vec<Rc<Line>>, Error> {
        if self.modules.is_empty() && self.callsites.is_empty() {
            let modules = self.recording.mappings()?.into_iter();
            self.modules = modules.map(|module| (module.id, module.name)).collect();
        }
        let lines_in = |frame: &Frame| {
            let module = frame.mapping.and_then(|id| self.modules.get(&id));
            Line::all_of(frame, module.map_or("", String::as_str))
        };
        if self.is_for_few {
            let frames = self.recording.stack(leaf)?;
            return Ok(frames.iter().flat_map(lines_in).map(Rc::new).collect());
        } else if self.callsites.is_empty() {
            self.callsites = self.recording.callsites()?;
        }
        let at = |id: CallsiteId| self.callsites.get(id.index());
        let count = at(leaf).map_or(0, |leaf| depth.min(leaf.depth as usize + 1));
        let mut lines = Vec::with_capacity(count.min(self.callsites.len()) * 2);
        for callsite in std::iter::successors(at(leaf), |site| at(site.parent?)).take(depth) {
            if let Some(&(start, end)) = self.frames.get(&callsite.frame) {
                for line in &self.frame_lines[start as usize..end as usize] {
                    lines.push(Rc::clone(line));
                }
                continue;
            }
            let shared = |line: Line| {
                self.lines.get(&line).map(Rc::clone).unwrap_or_else(|| {
                    let line = Rc::new(line);
                    self.lines.insert(Rc::clone(&line));
                    line
                })
            };
            let own = lines_in(&self.recording.frame(callsite.frame)?);
            let start = self.frame_lines.len();
            self.frame_lines.extend(own.into_iter().map(shared));
            lines.extend_from_slice(&self.frame_lines[start..]);
            (self.frames).insert(
                callsite.frame,
                (start as u32, self.frame_lines.len() as u32),
            );
        }
        Ok(lines)
    }
}
