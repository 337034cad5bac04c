//! Thread stacks by name, the stacks of dead threads, and the loader's own memory.

use crate::{Claims, Finding, FindingKind, huge_pages, path};
use ptally_process::pthreads::{self, State};
use ptally_process::{Address, How, Process, Remedy, Thread, Tid};
use rustc_hash::FxHashMap;
use std::ops::Range;

/// A function may use this much below the stack pointer.
const RED_ZONE: u64 = 128;
const UNJOINED: &str = "stacks/(ended, not joined)";
const MOST_LIBRARIES: usize = 1 << 14;
/// More than glibc's `struct link_map` takes.
const LINK_MAP_SIZE: u64 = 1024;

pub(crate) fn claim(process: &Process, claims: &mut Claims) {
    let mut stacks = Stacks {
        process,
        claims,
        below_pointer: 0,
        unreached: 0,
    };
    let mut unplaced: FxHashMap<Tid, &Thread> =
        process.threads().iter().map(|t| (t.id, t)).collect();
    let (mut unjoined, mut unjoined_bytes) = (0, 0);
    for descriptor in process.thread_descriptors() {
        match (descriptor.state, descriptor.stack.clone()) {
            (State::Alive(id), Some(stack)) => {
                let started_since = Thread {
                    name: "(new thread)".to_owned(),
                    ..Thread::default()
                };
                stacks.claim(stack, unplaced.remove(&id).unwrap_or(&started_since));
            }
            (State::Unjoined, Some(stack)) => {
                unjoined += 1;
                unjoined_bytes += process.resident_bytes(stack.clone());
                stacks
                    .claims
                    .counted(stack, UNJOINED, "stack of an unjoined thread");
            }
            (State::Cached, Some(stack)) => {
                stacks
                    .claims
                    .counted(stack, "stacks/(cached)", "cached stack of a dead thread");
            }
            (_, None) => {
                let area = pthreads::thread_area(process);
                let at = |offset| descriptor.link.saturating_add_signed(offset);
                stacks.claim_for_loader(at(area.start)..at(area.end));
            }
        }
    }
    let initial = process
        .regions()
        .iter()
        .find(|region| region.name == "[stack]");
    if let (Some(region), Some(main)) = (initial, process.threads().first()) {
        stacks.claim(region.range(), main);
        unplaced.remove(&main.id);
    }
    for thread in process
        .threads()
        .iter()
        .filter(|thread| unplaced.contains_key(&thread.id))
    {
        stacks.guess(thread);
    }
    stacks.claim_link_maps();

    let (unreached, deep) = (stacks.unreached, stacks.below_pointer - stacks.unreached);
    let mut advise = |kind, bytes, row, text: &str, remedy: Remedy| {
        (claims.findings).push(Finding::new(
            kind,
            bytes,
            &[row],
            text,
            remedy.saving(bytes),
        ));
    };
    advise(
        FindingKind::UnjoinedThreads,
        unjoined_bytes,
        UNJOINED,
        &format!("is held by {unjoined} threads that ended and were never joined"),
        Remedy::new("call pthread_join or pthread_detach for each thread"),
    );
    if unreached > 0 {
        advise(
            FindingKind::HugePages,
            unreached,
            "stacks",
            "of stack was never used, and is resident only because it lies in transparent huge pages",
            huge_pages::remedy(process),
        );
    }
    advise(
        FindingKind::DeepStacks,
        deep,
        "stacks",
        "of stack lies below the stack pointers: threads once went that deep, and the pages stay",
        Remedy::new("move large buffers and deep recursion off the stack, or let such threads end"),
    );
}

struct Stacks<'a> {
    process: &'a Process<'a>,
    claims: &'a mut Claims,
    /// Resident bytes below the stack pointers, and those of them that only huge pages brought.
    below_pointer: u64,
    unreached: u64,
}

impl Stacks<'_> {
    fn claim(&mut self, stack: Range<Address>, thread: &Thread) {
        let row = format!("stacks/{}", path::escape(&thread.name));
        let label = format!("stack: {}", thread.name);
        // A thread that runs, or is on another stack for now, does not tell how deep it is.
        let Some(pointer) = thread
            .stack_pointer
            .filter(|pointer| stack.contains(pointer))
        else {
            return self.claims.counted(stack, &row, &label);
        };
        let lowest_used = self
            .page_of(pointer.saturating_sub(RED_ZONE))
            .max(stack.start);
        self.below_pointer += self.process.resident_bytes(stack.start..lowest_used);
        if self.process.wants_blocks() {
            self.unreached += huge_pages::unreached(self.process, stack.start..lowest_used);
        }
        self.claims.counted(
            stack.start..lowest_used,
            &format!("{row}/below-stack-pointer"),
            &label,
        );
        self.claims
            .counted(lowest_used..stack.end, &format!("{row}/in-use"), &label);
    }

    /// Without a descriptor, a guard page below the stack pointer's mapping suggests a stack, but
    /// the kernel may have merged something else into its top.
    fn guess(&mut self, thread: &Thread) {
        let Some(region) = thread
            .stack_pointer
            .and_then(|at| self.process.region_at(at))
        else {
            return;
        };
        let guard = self.process.region_at(region.start.wrapping_sub(1));
        if region.is_anonymous() && guard.is_some_and(|guard| !guard.protection.is_accessible()) {
            let row = format!("stacks/{}", path::escape(&thread.name));
            let owner = self
                .claims
                .owner(&row, &format!("stack?: {}", thread.name), How::Guessed);
            self.claims.claim(region.range(), owner);
        }
    }

    /// The loader allocates its records of the first libraries before malloc works.
    fn claim_link_maps(&mut self) {
        const FIRST_MAP: u64 = 8;
        const NEXT_MAP: u64 = 24;
        let process = self.process;
        let debug = process
            .module("ld-")
            .and_then(|loader| process.symbol_in(loader, "_r_debug"));
        let follow = |at: Address, field| {
            process
                .address(at.checked_add(field)?)
                .filter(|next| !next.is_null())
        };
        let first = debug.and_then(|debug| follow(debug, FIRST_MAP));
        for map in std::iter::successors(first, |&map| follow(map, NEXT_MAP)).take(MOST_LIBRARIES) {
            self.claim_for_loader(map..map.saturating_add(LINK_MAP_SIZE));
        }
    }

    /// Claims the pages of `range`, unless they are a library's bss or turn out to be malloc's.
    fn claim_for_loader(&mut self, range: Range<Address>) {
        let pages = self.page_of(range.start)
            ..self
                .page_of(range.end)
                .saturating_add(self.process.page_size());
        for region in self.process.regions_in(pages.clone()) {
            let part = pages.start.max(region.start)..pages.end.min(region.end);
            if region.is_anonymous() && self.process.module_at(part.start).is_none() {
                let owner = self.claims.loader();
                self.claims.claim(part, owner);
            }
        }
    }

    fn page_of(&self, address: Address) -> Address {
        address.align_down(self.process.page_size())
    }
}
