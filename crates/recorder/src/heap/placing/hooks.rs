//! Plans the hooks for a list of functions.

use super::detour::{AROUND, Code, Description, Destination, Detour, Stub};
use super::functions::{self, Known};
use super::space::Space;
use ptally_agent::placed::layout::{Effect, Entry, Patch, UNMEASURED};
use ptally_os::linux::injection::Injectee;
use ptally_process::{Address, Process};
use std::ops::Range;

/// A function to hook.
#[derive(Clone)]
pub struct Function {
    pub known: Known,
    pub address: u64,
    /// The segment that holds it.
    pub segment: Range<u64>,
    /// It is known to call no other function that is hooked.
    pub is_leaf: bool,
    /// For an [`Effect::New`], the twin that may stand in for it, if there is one.
    pub twin: Option<u64>,
    /// If its allocator is a built-in one: what tells a block's usable size, or [`UNMEASURED`].
    pub measure: Option<u64>,
}

/// The executable segment at `address`.
pub fn segment_at(process: &Process, address: u64) -> Option<Range<u64>> {
    let segments = process.module_at(Address(address))?.code.iter();
    (segments.map(|code| code.start.0..code.end.0)).find(|segment| segment.contains(&address))
}

impl Function {
    /// This one, of a file, as `process` has it with `bias`.
    pub fn loaded(&self, process: &Process, bias: u64) -> Option<Self> {
        let moved = |address: u64| address.wrapping_add(bias);
        Some(Self {
            address: moved(self.address),
            segment: segment_at(process, moved(self.address))?,
            twin: self.twin.map(moved),
            measure: (self.measure).map(|it| if it == UNMEASURED { it } else { moved(it) }),
            ..self.clone()
        })
    }

    /// Whether its allocator's figures would be wrong without it. mimalloc's many variants end in
    /// `mi_free`.
    fn is_essential(&self) -> bool {
        let Known { name, hook } = self.known;
        match self.measure {
            None => functions::ESSENTIAL.contains(&name),
            Some(_) if name.starts_with("mi_") => name == "mi_free",
            Some(_) => {
                [Effect::Release, Effect::Reallocate].contains(&hook.effect)
                    && !name.starts_with("_Z")
            }
        }
    }
}

/// Plans detours that keep off one another.
pub struct Planner<'a> {
    pub injectee: &'a Injectee,
    /// The patches that are in place, and that are to be seen through.
    pub leftovers: &'a [Patch],
    pub taken: Vec<Range<u64>>,
    /// No thread can be running the code.
    pub is_at_rest: bool,
}

/// A function's way to its hook.
pub struct Planned {
    pub function: Function,
    pub detour: Detour,
    pub stub: Stub,
}

#[derive(Default)]
pub struct Hooks {
    /// In the order in which they go in.
    pub planned: Vec<Planned>,
    /// The functions that are left as they are.
    pub unhooked: Vec<&'static str>,
    /// A function without which the program's `malloc` cannot be recorded, and that is among them.
    pub missing: Option<&'static str>,
}

impl Planner<'_> {
    /// A plan for the function at `entry` in `segment`, which takes so many `arguments`.
    pub fn detour(&mut self, entry: u64, segment: &Range<u64>, arguments: u8) -> Option<Detour> {
        let start = entry.saturating_sub(AROUND[0]).max(segment.start);
        let length = (entry + AROUND[1]).min(segment.end).checked_sub(start)?;
        let bytes = self.injectee.bytes(start, length as usize).ok()?;
        let mut code = Code { start, bytes };
        self.leftovers.iter().for_each(|patch| code.undo(patch));
        // A breakpoint or a probe has hidden its first instruction.
        let first = code.bytes.get((entry - start) as usize);
        if first == Some(&0xcc) && cfg!(target_arch = "x86_64") {
            return None;
        }
        let detour = Detour::plan(code, entry, arguments, &self.taken, self.is_at_rest)?;
        self.taken.extend(detour.ranges());
        Some(detour)
    }

    /// Plans a hook for each of `functions`, with its stub in the first of `spaces` that has room.
    pub fn hooks(
        &mut self,
        functions: &[Function],
        spaces: &mut [&mut Space],
        address_of: impl Fn(Entry) -> u64,
    ) -> Hooks {
        let (mut hooks, mut given_up) = (Hooks::default(), Vec::new());
        for function in functions {
            let Function { known, address, .. } = *function;
            let entry = known.hook.entry(function.is_leaf);
            let description = Description {
                hook: known.hook,
                twin: function.twin.unwrap_or(0),
                measure: function.measure.unwrap_or(0),
            };
            let destination = Destination::Hook(entry, address_of(entry), description);
            let mut plan = || {
                (known.hook.effect != Effect::New || function.twin.is_some()).then_some(())?;
                let detour = self.detour(address, &function.segment, known.hook.arguments)?;
                let stub = spaces
                    .iter_mut()
                    .find_map(|space| space.stub(&detour, address, destination))?;
                Some(Planned {
                    function: function.clone(),
                    detour,
                    stub,
                })
            };
            match plan() {
                Some(planned) => hooks.planned.push(planned),
                // No figure depends on the first, and the others are obsolete.
                None if known.hook.effect == Effect::Exit || known.name.ends_with("valloc") => {}
                None => {
                    hooks.unhooked.push(known.name);
                    match function.measure {
                        _ if !function.is_essential() => {}
                        Some(_) => given_up.push(&function.segment),
                        None => hooks.missing = Some(known.name),
                    }
                }
            }
        }
        let is_given_up = |it: &mut Planned| {
            it.function.measure.is_some() && given_up.contains(&&it.function.segment)
        };
        let dropped = hooks.planned.extract_if(.., is_given_up);
        hooks
            .unhooked
            .extend(dropped.map(|it| it.function.known.name));
        hooks
            .planned
            .sort_by_key(|it| functions::rank(it.function.known.hook));
        hooks
    }
}

impl Hooks {
    pub fn patches(&self) -> Vec<Patch> {
        let all = self.planned.iter().flat_map(|it| &it.stub.patches);
        all.copied().collect()
    }

    /// Writes the stubs, and then the patches.
    pub fn apply(&self, injectee: &Injectee) -> std::io::Result<()> {
        (self.planned.iter()).try_for_each(|it| it.stub.write(injectee))?;
        (self.patches().iter()).try_for_each(|patch| super::remains::apply(injectee, patch))
    }
}

/// What to tell the user of the functions that are `unhooked`, if any are.
pub fn note(unhooked: &[&str]) -> Option<String> {
    const MOST: usize = 8;
    let more = if unhooked.len() > MOST {
        " and more"
    } else {
        ""
    };
    let names = unhooked[..unhooked.len().min(MOST)].join(", ");
    (!names.is_empty()).then(|| format!("these functions could not be hooked safely, so calls of them may be missing: {names}{more}"))
}
