//! Hooks the built-in allocators of the modules that a preloaded agent offers. The patches stay, as
//! its other hooks do.

use super::built_in;
use super::hooks::{self, Hooks, Planner};
use super::space::Space;
use crate::heap::Heap;
use crate::model::Model;
use crate::stacks::Frame;
use ptally_agent::facts::{self, Fact};
use ptally_agent::placed::layout::ISLAND_BYTES;
use ptally_base::Diagnostic;
use ptally_os::linux::injection::Injectee;
use ptally_process::{Pid, Process};

/// A module that may hold an allocator.
pub(in crate::heap) struct Offer {
    /// An address in it.
    pub code: u64,
    /// Room for stubs.
    pub island: u64,
    /// The agent's list of entries, from the start of its code.
    pub entries: u32,
}

impl Heap {
    pub(in crate::heap) fn take_offer(
        &mut self,
        id: u32,
        offer: &Offer,
        model: &mut Model,
    ) -> Option<()> {
        let image = self.images.get_mut(&id)?;
        let known = model.processes.get(image.upid);
        let Frame::Native { module, address } = known.space.frame(offer.code, ptally_os::now())
        else {
            return None;
        };
        let object = model.modules.get(module).object.as_deref()?;
        let found = built_in::entry_points(object, object.has_interpreter());
        if found.is_empty() {
            facts::learn(
                self.link.header(),
                object.build_id(),
                &[Fact::HasNoAllocator],
            );
        }
        if found.is_empty() || known.row.pid == Pid::default() {
            return None;
        }
        let entries = image.agent_start().wrapping_add(offer.entries.into());
        let hook = || -> Result<Hooks, Diagnostic> {
            let injectee = Injectee::open(known.row.pid)?;
            let view = injectee.view().map_err(|error| Diagnostic::from(&error))?;
            let process = Process::new(&view, false);
            // A program can name any pid, and must not get another process changed.
            let is_ours = (process.regions().iter()).any(|region| self.link.is_ring(region));
            if !is_ours || offer.island >= 1 << 56 {
                return Ok(Hooks::default());
            }
            let bias = offer.code.wrapping_sub(address);
            let functions: Vec<_> = found
                .iter()
                .filter_map(|it| it.loaded(&process, bias))
                .collect();
            let mut planner = Planner {
                injectee: &injectee,
                leftovers: &[],
                taken: Vec::new(),
                is_at_rest: false,
            };
            let mut island =
                Space(std::iter::once(offer.island..offer.island + ISLAND_BYTES as u64).collect());
            let listed = injectee
                .bytes(entries, 64)
                .map_err(|error| Diagnostic::from(&error))?;
            let address_of = |entry| u64::from_le_bytes(listed.as_chunks().0[entry as usize]);
            let hooks = planner.hooks(&functions, &mut [&mut island], address_of);
            hooks
                .apply(&injectee)
                .map_err(|error| Diagnostic::from(&error))?;
            Ok(hooks)
        };
        let text = match hook() {
            Ok(hooks) => {
                let has_malloc = |it: &hooks::Planned| it.function.known.name.ends_with("malloc");
                if image.partial && object.has_interpreter() && hooks.planned.iter().any(has_malloc)
                {
                    image.partial = false;
                    model.processes.row_mut(image.upid).heap_unseen = None;
                }
                hooks::note(&hooks.unhooked)?
            }
            Err(why) => format!(
                "a built-in allocator could not be hooked: {}",
                why.one_line()
            ),
        };
        model.note(self.now, Some(image.upid), text);
        Some(())
    }
}
