//! What an image holds by the recorded events, for a ledger that must do without a walk.

use super::image::Image;
use super::mappings::Content;
use crate::model::Model;
use crate::modules::ModuleFile;
use crate::stacks::Frame;
use ptally_binary::Detail;
use ptally_ledger::{SiteId, carry};
use ptally_store::CallsiteId;

/// The code that made a mapping, not yet named.
#[derive(Clone)]
pub(super) enum MappingCaller {
    Native(ModuleFile, u64),
    Generated,
    Python,
}

impl MappingCaller {
    pub fn of(callsite: CallsiteId, content: Content, model: &Model) -> Self {
        match model.stacks.leaf_first(callsite).next() {
            _ if content == Content::Arena => Self::Python,
            Some(&Frame::Native { module, address }) => {
                Self::Native(model.modules.get(module).clone(), address)
            }
            _ => Self::Generated,
        }
    }

    /// The function, or else the module: a ledger's paths hold no addresses.
    pub fn name(&self) -> String {
        let (module, address) = match self {
            Self::Native(module, address) => (module, address),
            Self::Generated => return "generated code".to_owned(),
            Self::Python => return "Python arenas".to_owned(),
        };
        let frame = module.name_frame(*address, Detail::SymbolTables);
        let file_name = module.path.file_name().unwrap_or(module.path.as_os_str());
        (frame.function_name()).map_or_else(|| file_name.display().to_string(), str::to_owned)
    }
}

/// A moment of an image.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum When {
    Now,
    /// When it held the most since [`super::Heap::start_window`].
    WindowHigh,
}

/// An image's blocks and mappings at a moment, summed by stack.
#[derive(Clone, Default)]
pub(crate) struct Holdings {
    /// When its heap was so, if that is known.
    pub ts: Option<u64>,
    stacks: Vec<carry::Held>,
    mappings: Vec<(MappingCaller, Content, u64)>,
    mapped: Vec<(SiteId, u64)>,
}

impl Holdings {
    pub(super) fn of(image: &mut Image, when: When, model: &Model) -> Self {
        let (mut mappings, mut mapped) = (Vec::new(), Vec::new());
        for ((callsite, content), site, bytes) in image.mappings.by_stack(when) {
            mappings.push((MappingCaller::of(callsite, content, model), content, bytes));
            mapped.extend(site.map(|site| (site, bytes)));
        }
        Self {
            ts: image.tally.window_ts().filter(|_| when == When::WindowHigh),
            stacks: image.tally.held(when).collect(),
            mappings,
            mapped,
        }
    }

    /// The bytes of its blocks and mappings.
    pub fn total(&self) -> u64 {
        let blocks = self.stacks.iter().map(|held| held.requested);
        (blocks.chain(self.mappings.iter().map(|mapping| mapping.2))).fold(0, u64::saturating_add)
    }

    /// Naming reads files, so it is left to the thread that takes ledgers.
    pub fn named(self) -> carry::Holdings {
        let mut holdings = carry::Holdings {
            stacks: self.stacks,
            mapped: self.mapped,
            ..carry::Holdings::default()
        };
        for (caller, content, bytes) in self.mappings {
            match content {
                Content::Anonymous => {
                    *holdings.anonymous.entry(caller.name()).or_default() += bytes
                }
                Content::Arena => holdings.arenas += bytes,
                Content::File => holdings.files += bytes,
            }
        }
        holdings
    }
}
