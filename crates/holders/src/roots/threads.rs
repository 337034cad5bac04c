//! Stacks, registers and thread-local variables, of threads and of goroutines.

use super::{Finder, Rank, Root, Variable};
use crate::graph::{Hold, Via};
use crate::steps::{Sort, Steps};
use ptally_binary::symbols::{SymbolKind, Table};
use ptally_binary::{Detail, Storage};
use ptally_ledger::holders::{GLOBALS, THREADS};
use ptally_ledger::path::UNEXPLAINED;
use ptally_process::pthreads::{self, Descriptor, State};
use ptally_process::{Address, AddressRange, Thread, Tid, WORD};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A function may use this much below the stack pointer.
const RED_ZONE: u64 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };
/// Earlier calls have saved the registers that a sleeping thread keeps, this near below its stack
/// pointer.
const SAVED_REGISTERS: u64 = 512;
/// The first functions of a goroutine have their frames this near the top of its stack.
const OUTERMOST_FRAMES: u64 = 4096;
const STACK: &str = "stack";

/// The program's thread-local variables.
#[derive(Default)]
struct Locals {
    module: u32,
    /// How far before the thread pointer they start.
    size: u64,
    /// Their names and offsets, in ascending order.
    variables: Vec<(String, Range<u64>)>,
}

impl Finder<'_, '_, '_> {
    pub(super) fn threads(&mut self) {
        let process = self.scanner.process;
        let mut descriptors = FxHashMap::<Tid, &Descriptor>::default();
        for descriptor in process.thread_descriptors() {
            if let State::Alive(id) = descriptor.state {
                descriptors.insert(id, descriptor);
            } else {
                let root = Root::named(Rank::Runtime, &[GLOBALS, "[ended threads]"]);
                self.search_for(root, descriptor.extent());
                self.covered.extend(descriptor.stack.clone());
            }
        }
        let locals = self.locals().unwrap_or_default();
        let initial = process
            .regions()
            .iter()
            .find(|region| region.name == "[stack]");
        let mut initial = initial.map(|region| region.range());
        // Go runs only its scheduler and collector on these stacks, which leave stale words.
        let rank = match self.scanner.heaps.go {
            Some(_) => Rank::Runtime,
            None => Rank::Stacks,
        };
        for thread in process.threads() {
            let descriptor = descriptors.get(&thread.id).copied();
            let root = Root::named(rank, &[THREADS, &thread.name, STACK]);
            let own = descriptor.and_then(|descriptor| descriptor.stack.clone());
            // Only the first thread has the initial stack, unless it came from a fork.
            let stack = own.or(initial.take()).or_else(|| self.stack_around(thread));
            let storage = descriptor.map(|descriptor| pthreads::static_tls(process, descriptor));
            if let Some(stack) = stack {
                self.stack(thread, &root, stack, storage.clone().unwrap_or_default());
            }
            if let Some((descriptor, storage)) = descriptor.zip(storage) {
                self.search_for(root.clone(), descriptor.extent());
                self.thread_locals(thread, storage, &locals);
            }
            let root = self.roots.index(root);
            let words: Vec<_> = thread
                .registers
                .iter()
                .map(|word| word.to_le_bytes())
                .collect();
            let blocks = self.scanner.blocks;
            let python = self.scanner.python.as_ref();
            crate::scan::pointers(blocks, &blocks.bounds(), Address::NULL, &words, |pointer| {
                let hold = python.map_or(Some(Hold::Strong), |python| python.hold_on(pointer.hit));
                if let Some(hold) = hold.filter(|_| pointer.shape != crate::scan::Shape::ChunkLink)
                {
                    self.roots.add(root, pointer.hit.block, hold, Via::UNKNOWN);
                }
            });
        }
    }

    /// For a thread without a descriptor, from its stack pointer to the end of that mapping.
    fn stack_around(&self, thread: &Thread) -> Option<Range<Address>> {
        let pointer = thread.stack_pointer?;
        let region = self.scanner.process.region_at(pointer)?;
        (self.scanner.heaps.areas.run_at(pointer).is_none())
            .then(|| region.start.max(pointer.saturating_sub(RED_ZONE))..region.end)
    }

    /// Searches the part of `stack` that is in use, without the thread-local `storage` at its top.
    fn stack(
        &mut self,
        thread: &Thread,
        root: &Root,
        stack: Range<Address>,
        storage: Range<Address>,
    ) {
        self.covered.push(stack.clone());
        // A thread that runs, or is on another stack for now, does not tell how deep it is.
        let pointer = thread
            .stack_pointer
            .filter(|pointer| stack.contains(pointer));
        let below =
            |bytes| pointer.map_or(stack.start, |at| at.saturating_sub(bytes).max(stack.start));
        let end = if stack.contains(&storage.start) {
            storage.start
        } else {
            stack.end
        };
        self.search_for(root.clone(), below(RED_ZONE)..end);
        if !thread.has_all_registers {
            let root = Root::named(Rank::Doubtful, &[UNEXPLAINED]);
            self.search_for(root, below(SAVED_REGISTERS)..below(RED_ZONE));
        }
    }

    fn thread_locals(&mut self, thread: &Thread, storage: Range<Address>, locals: &Locals) {
        let start = storage.end.saturating_sub(locals.size);
        self.search(storage, |roots, pointer, hold| {
            let offset = pointer.at.offset_from(start).unwrap_or(u64::MAX);
            let next = locals
                .variables
                .partition_point(|(_, range)| range.end <= offset);
            let variable = locals
                .variables
                .get(next)
                .filter(|(_, range)| range.contains(&offset));
            // jemalloc caches its radix tree by keys that are addresses without their low bits.
            let is_key = variable.is_none() && pointer.value.is_multiple_of(1 << 30);
            let hold = if is_key { Hold::Weak } else { hold };
            let name = variable.map_or("thread-local", |(name, _)| name);
            let root = roots.index(Root {
                variable: variable.map(|(_, range)| Variable {
                    module: locals.module,
                    storage: Storage::ThreadLocal(range.start),
                    through: None,
                }),
                ..Root::named(Rank::Variables, &[THREADS, &thread.name, name])
            });
            let within = variable.map_or(0, |(_, range)| offset - range.start);
            roots.add(
                root,
                pointer.hit.block,
                hold,
                Via::between(within, pointer.hit.offset),
            );
        });
    }

    /// On x86-64 the program's own end where the thread pointer is.
    fn locals(&self) -> Option<Locals> {
        cfg!(target_arch = "x86_64").then_some(())?;
        let mut modules = self.scanner.process.modules().iter();
        let module =
            modules.position(|module| module.is_executable() && module.tls_size > 0)? as u32;
        let file = self.binaries.get(module)?.file();
        let sections = || file.sections.iter().filter(|section| section.thread_local);
        let start = sections().map(|section| section.address).min()?;
        let end = sections()
            .map(|section| section.address.saturating_add(section.size))
            .max()?;
        let alignment = sections().map(|section| section.alignment).max()?;
        let table = [Table::Full, Table::Dynamic]
            .into_iter()
            .find(|&table| file.has_symbols(table))?;
        let table = file.symbols(table).ok()?;
        let mut variables: Vec<_> = (table.symbols.iter())
            .filter(|symbol| symbol.kind == SymbolKind::ThreadLocal && symbol.size > 0)
            .map(|symbol| {
                let range = symbol.address..symbol.address.saturating_add(symbol.size);
                (super::variable_name(&table.name(symbol)), range)
            })
            .collect();
        variables.sort_by_key(|(_, range)| range.end);
        Some(Locals {
            module,
            size: (end - start).checked_next_multiple_of(alignment.max(1))?,
            variables,
        })
    }

    pub(super) fn goroutines(&mut self) {
        let heaps = self.scanner.heaps;
        let Some(go) = &heaps.go else { return };
        let mut functions = FxHashMap::default();
        for stack in &go.stacks {
            let name = self.first_function(go.module, stack, &mut functions);
            let names = [THREADS, "goroutines", name.as_deref().unwrap_or("runtime")];
            self.search_for(Root::named(Rank::Stacks, &names), stack.clone());
        }
    }

    /// The outermost function on a goroutine's `stack` that the runtime or the compiler did not add.
    fn first_function(
        &self,
        module: Address,
        stack: &Range<Address>,
        functions: &mut FxHashMap<Address, Option<String>>,
    ) -> Option<String> {
        let process = self.scanner.process;
        let index = self.binaries.index_at(module)?;
        let (module, binary) = (
            &process.modules()[index as usize],
            self.binaries.get(index)?,
        );
        let is_code = |word: &Address| {
            module.range.contains(word)
                && process
                    .region_at(*word)
                    .is_some_and(|r| r.protection.execute)
        };
        let top = stack.end - stack.size().min(OUTERMOST_FRAMES) / WORD * WORD..stack.end;
        let mut returns = process.addresses(top)?.into_iter().rev().filter(is_code);
        returns.find_map(|address| {
            let name = || {
                let call = address.0.wrapping_sub(module.bias).wrapping_sub(1);
                let inlined = binary.symbolize(call, Detail::DebugInfo).into_iter().rev();
                let mut names = inlined.filter_map(|function| function.name);
                names.find(|name| !name.starts_with("runtime.") && !name.contains(".gowrap"))
            };
            functions.entry(address).or_insert_with(name).clone()
        })
    }

    pub(super) fn python_frames(&mut self, steps: &mut Steps) {
        let (blocks, threads) = (self.scanner.blocks, self.scanner.process.threads());
        let names: FxHashMap<_, _> = threads
            .iter()
            .map(|thread| (Some(thread.id), &*thread.name))
            .collect();
        let all = self
            .scanner
            .python
            .as_mut()
            .map(|python| python.heap.locals());
        for locals in all.unwrap_or_default() {
            let thread = names.get(&locals.thread).copied().unwrap_or_default();
            for hit in locals
                .states
                .iter()
                .filter_map(|state| blocks.find(state.0))
            {
                let root = self
                    .roots
                    .index(Root::named(Rank::Runtime, &[GLOBALS, "[interpreter]"]));
                self.roots.add(root, hit.block, Hold::Strong, Via::UNKNOWN);
                self.scanner
                    .python
                    .iter_mut()
                    .for_each(|python| python.pin(hit.block));
            }
            let root = self
                .roots
                .index(Root::named(Rank::Frames, &[THREADS, thread, "locals"]));
            for (name, object) in locals.variables {
                let python = self.scanner.python.as_ref();
                if let Some(hit) = blocks.find(object.0)
                    && let Some(hold) = python.and_then(|python| python.hold_on(hit))
                {
                    self.roots.add(
                        root,
                        hit.block,
                        hold,
                        Via::named(steps.add(Sort::Field, &name)),
                    );
                }
            }
            for range in locals.frame_stacks {
                self.search_for(Root::named(Rank::Stacks, &[THREADS, thread, STACK]), range);
            }
        }
    }
}
