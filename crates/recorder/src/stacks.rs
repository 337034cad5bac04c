//! Frames and call sites, each stored once for the whole recording.

use crate::modules::{ModuleId, Modules};
use ptally_process::RuntimeFrame;
use ptally_store::{CallsiteId, FrameId};
use rustc_hash::FxHashMap;
use std::sync::Arc;

/// One entry of a call stack, independent of where its module was loaded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Frame {
    /// An instruction in a module, at the file's own virtual address.
    Native {
        /// The module.
        module: ModuleId,
        /// An address within the instruction.
        address: u64,
    },
    /// An instruction outside every module, with no known name.
    Jit {
        /// Its address in the process.
        address: u64,
    },
    /// Generated code that its runtime named.
    NamedJit(Arc<str>),
    /// A function that a runtime interprets or has compiled, from the runtime's own tables.
    Runtime(Arc<RuntimeFrame>),
    /// The kernel: a system call, or time spent there.
    Kernel(Arc<str>),
    /// Stands for the agent at work on a stack of its own, from which no caller can be seen.
    Profiler,
    /// Stands at the root for callers that could not be found.
    Truncated,
}

impl Frame {
    /// Whether this is the code of ptally's agent, which stacks leave out.
    pub fn is_agents(&self, modules: &Modules) -> bool {
        matches!(self, Self::Native { module, .. } if modules.is_agent(*module))
    }
}

/// A stack: a frame, and the stack of its callers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Callsite {
    /// `None` at the root.
    pub parent: Option<CallsiteId>,
    /// The leaf.
    pub frame: FrameId,
}

/// The tree of all stacks. Ids count up from 0, and a parent's is below its children's.
#[derive(Default)]
pub struct Stacks {
    frames: Vec<Frame>,
    frame_ids: FxHashMap<Frame, FrameId>,
    callsites: Vec<Callsite>,
    /// Most call sites have one child, made right after them. That child is found by its id,
    /// and only the others through this map, which keeps the map small and seldom asked.
    branches: FxHashMap<Callsite, CallsiteId>,
}

impl Stacks {
    /// The id of `frame`.
    pub fn frame(&mut self, frame: Frame) -> FrameId {
        *self.frame_ids.entry(frame).or_insert_with_key(|frame| {
            self.frames.push(frame.clone());
            FrameId(self.frames.len() as u32 - 1)
        })
    }

    /// The stack that is `frame` called from `parent`.
    #[inline]
    pub fn callsite(&mut self, parent: Option<CallsiteId>, frame: FrameId) -> CallsiteId {
        let callsite = Callsite { parent, frame };
        let after_parent = parent.map_or(0, |parent| parent.0 + 1);
        match self.callsites.get(after_parent as usize) {
            Some(next) if *next == callsite => CallsiteId(after_parent),
            Some(_) => *self.branches.entry(callsite).or_insert_with(|| {
                self.callsites.push(callsite);
                CallsiteId(self.callsites.len() as u32 - 1)
            }),
            None => {
                self.callsites.push(callsite);
                CallsiteId(after_parent)
            }
        }
    }

    /// The stack of `frames`, root first. With no frames it is [`Frame::Truncated`] alone.
    pub fn intern(&mut self, frames: impl IntoIterator<Item = Frame>) -> CallsiteId {
        let leaf = frames.into_iter().fold(None, |parent, frame| {
            let frame = self.frame(frame);
            Some(self.callsite(parent, frame))
        });
        leaf.unwrap_or_else(|| {
            let unknown = self.frame(Frame::Truncated);
            self.callsite(None, unknown)
        })
    }

    /// All frames, in the order of their ids.
    pub fn frames(&self) -> &[Frame] {
        &self.frames
    }

    /// All call sites, in the order of their ids.
    pub fn callsites(&self) -> &[Callsite] {
        &self.callsites
    }

    /// The frames of a stack, leaf first.
    pub fn leaf_first(&self, leaf: CallsiteId) -> impl Iterator<Item = &Frame> {
        let at = |id: CallsiteId| self.callsites[id.0 as usize];
        std::iter::successors(Some(at(leaf)), move |callsite| callsite.parent.map(at))
            .map(|callsite| &self.frames[callsite.frame.0 as usize])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_stacks_share_an_id_and_prefixes_are_stored_once() {
        let mut stacks = Stacks::default();
        let paths: [&[u64]; 4] = [&[1, 2, 3], &[1, 2, 4], &[2], &[1, 2]];
        let mut intern = |path: &[u64]| {
            stacks
                .intern(path.iter().map(|&address| Frame::Jit { address }))
                .0
        };
        assert_eq!(paths.map(&mut intern), [2, 3, 4, 1]);
        assert_eq!(paths.map(&mut intern), [2, 3, 4, 1]);
        assert_eq!(stacks.leaf_first(CallsiteId(3)).count(), 3);
    }
}
