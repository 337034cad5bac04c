//! What the recorder knows of a thread and its stacks, and telling it the rest.

use super::Local;
use super::state::{State, UNKNOWN_TID};
use crate::arch::Registers;
use crate::ring::DROPPED;
use crate::runtimes::{self, Merger, copier::Copier};
use crate::session::{self, Session};
use crate::unwind::{Memo, Walk, memo, rule};
use crate::{generation, modules, sys};
use core::sync::atomic::Ordering::Relaxed;
use ptally_wire::{self as wire, Declaration, Event, Kind, ReturnAddresses, pair};

pub const UNKNOWN_OWNER: u64 = u64::MAX;
pub const NO_CALLER: Registers = Registers {
    pc: 0,
    sp: 0,
    fp: 0,
};

pub struct StackCache {
    /// The [`epoch`] that the caches are valid for.
    pub epoch: u64,
    pub stacks_sent: u64,
    /// The thread's owner as the recorder knows it.
    pub owner_sent: u64,
    name: [u8; 16],
    walk: Walk,
    pub memo: Memo,
    /// The process has a runtime, so stacks go through `merger`.
    pub merges: bool,
    merger: Merger,
    copier: Copier,
}

/// The modules' generation and the recorder's resync count. A change voids a thread's caches.
#[inline(always)]
pub fn epoch(session: Session) -> u64 {
    pair(generation::get(), session.ring.header.resync.load(Relaxed))
}

impl StackCache {
    /// Tells the recorder what it does not know yet of the thread and of the stack of `caller`.
    /// Gives `None`, and counts the caller's event as dropped, if there is no room for that.
    pub fn update(
        &mut self,
        session: Session,
        state: &State,
        caller: Registers,
    ) -> Option<(u32, u32)> {
        let (epoch, owner) = (epoch(session), Local::get().owner.get());
        if self.epoch != epoch && !self.renew(session, state, epoch)
            || self.owner_sent != owner && !self.send_owner(session, state, owner)
        {
            return None;
        }
        let mut handle = wire::NO_STACK;
        if caller != NO_CALLER && !session.ring.would_drop(Kind::Stack, 1) {
            let key = match self.merges {
                true => self.merged_key(caller.plain()),
                false => caller.plain(),
            };
            handle = match self.memo.find(key) {
                Ok(known) => known,
                Err(vacancy) => self.send_stack(session, state, caller.plain(), (key, vacancy)),
            };
        }
        Some((state.id.load(Relaxed), handle))
    }

    /// What the memo knows a stack with source frames by. No return address looks like its `pc`,
    /// so a search by the native stack alone finds nothing.
    #[inline(always)]
    pub fn merged_key(&self, caller: Registers) -> Registers {
        let pc = caller.pc ^ self.merger.digest() as usize;
        Registers { pc, ..caller }
    }

    #[cold]
    fn renew(&mut self, session: Session, state: &State, epoch: u64) -> bool {
        self.copier.forget();
        self.walk.forget();
        self.memo.forget();
        self.merges = runtimes::any();
        if self.merges {
            self.merger.forget();
        }
        if state.image.swap(session.image, Relaxed) != session.image {
            state.id.store(session.new_id(), Relaxed);
        }
        self.name = sys::thread_name();
        let is_sent = session.is_announced()
            && self.send_name(session, state)
            && (self.owner_sent == 0 || self.send_owner(session, state, 0));
        self.epoch = if is_sent { epoch } else { 0 };
        is_sent
    }

    #[cold]
    fn send_owner(&mut self, session: Session, state: &State, owner: u64) -> bool {
        let thread = state.id.load(Relaxed);
        let is_sent =
            session.send(Event::Declared(Declaration::Scope { thread, owner })) != DROPPED;
        if is_sent {
            self.owner_sent = owner;
        }
        is_sent
    }

    fn send_name(&self, session: Session, state: &State) -> bool {
        let tid = match state.owner.load(Relaxed) as u32 {
            UNKNOWN_TID => session::pid(),
            tid => tid,
        };
        let event = Event::Thread {
            image: session.image,
            thread: state.id.load(Relaxed),
            tid,
            name: &self.name,
        };
        session.send(event) != DROPPED
    }

    /// Walks the stack, sends the frames that changed since the last walk, and returns its handle.
    #[inline(never)]
    fn send_stack(
        &mut self,
        session: Session,
        state: &State,
        caller: Registers,
        (key, vacancy): (Registers, memo::Vacancy),
    ) -> u32 {
        self.stacks_sent += 1;
        // Threads tend to get their names early, so poll ever less often.
        if self.stacks_sent > 1 && self.stacks_sent.is_power_of_two() {
            let name = sys::thread_name();
            if name[0] != 0 && core::mem::replace(&mut self.name, name) != name {
                self.send_name(session, state);
            }
        }
        let (walk, generation) = (&mut self.walk, self.epoch as u32);
        let rule_for = |pc| rule::cached(pc, generation, || modules::rule_at(session, pc));
        let kept = walk.take(caller, rule_for);
        let is_provable = !self.merges || self.merger.find(session, self.epoch, walk, rule_for);
        let handle = if is_provable || walk.left_at().is_some() {
            let proof = walk.proof().filter(|_| is_provable);
            self.memo.insert(vacancy, key, proof)
        } else {
            // It had to be walked, but need not be sent again.
            let pc = self.merger.hash(walk) as usize;
            let whole = Registers { pc, ..NO_CALLER };
            match self.memo.find(whole) {
                Ok(known) => return known,
                Err(vacancy) => self.memo.insert(vacancy, whole, Some((&[], false))),
            }
        };
        let thread = state.id.load(Relaxed);
        let end = if let Some(generated) = walk.left_at() {
            (self.copier).send(session, (thread, handle), walk, generated)
        } else if self.merges {
            let is_generated = |pc| rule_for(pc) == rule::Rule::GUESS;
            (self.merger).send(session, (thread, handle), walk, is_generated)
        } else {
            let pc = |index| walk.pc(kept + index) as u64;
            session.send(Event::Stack {
                thread,
                handle,
                kept: kept as u32,
                frames: ReturnAddresses::Indexed(walk.depth() - kept, &pc),
                is_truncated: walk.is_truncated(),
            })
        };
        Local::get().blocks.follow(session, end);
        if end == DROPPED {
            self.epoch = 0;
            return wire::NO_STACK;
        }
        handle
    }
}
