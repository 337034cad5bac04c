//! Names one frame in the code cache, and finds its caller.

use super::Reader;
use super::blobs::{Blob, Compiled, Kind, Role};
use super::instructions::{HOST, x86_64};
use super::route::{Caller, Route};
use super::scopes::Scopes;
use crate::frames::{MachineFrame, Named, Step, Thread};
use ptally_process::{Address, WORD};
use std::collections::hash_map::Entry;
use std::sync::Arc;

/// Where an interpreted frame has its caller's stack pointer and its method, in words below its
/// frame pointer.
const CALLER_SP_SLOT: u64 = 1;
const METHOD_SLOT: u64 = 3;
/// A method has at most 65,535 local variables, and as many operands.
const LARGEST_FRAME: u64 = 1 << 20;
/// The stub through which C++ calls Java lies this close around its one call.
const CALL_STUB_REACH: u64 = 160;
/// What a route costs to remember, roughly.
const ROUTE_BYTES: usize = 200;

/// The step, or in `Err` why the walk ends.
type Outcome = Result<Step, Step>;

pub(super) struct Walk<'a, 't> {
    pub reader: &'a mut Reader,
    pub frame: &'a MachineFrame,
    pub registers: &'a [u64],
    pub thread: &'a mut Thread<'t>,
    pub names: &'a mut Vec<Named>,
}

impl From<Caller> for Step {
    fn from(Caller { pc, sp, fp }: Caller) -> Self {
        Self::Caller { pc, sp, fp }
    }
}

impl Walk<'_, '_> {
    pub fn step(mut self) -> Outcome {
        let pc = self.frame.pc;
        let blob = self.blob(pc).ok_or(Step::Lost)?;
        let (role, name) = match &blob.kind {
            Kind::Compiled(compiled) => return self.compiled(&blob, compiled),
            Kind::Other(role, name) => (*role, Named::Stub(name.clone())),
        };
        let reach = u64::from(self.frame.is_interrupted) * CALL_STUB_REACH;
        let outcome = match role {
            // Both keep a frame pointer, and the unwinder checks where that leads.
            _ if pc.abs_diff(self.reader.blobs.call_return) <= reach => {
                self.names.push(Named::Stub(self.reader.call_stub.clone()));
                Ok(Step::Native)
            }
            Role::Upcall => Ok(Step::Native),
            Role::Interpreter => self.interpreted(),
            Role::Continuation => self.reach_carrier(),
            Role::Adapter | Role::Stub => self.stub(&blob, role),
        };
        if self.names.is_empty() {
            self.names.push(name);
        }
        outcome
    }

    fn blob(&mut self, pc: u64) -> Option<Arc<Blob>> {
        (self.reader.blobs).at(pc, &self.reader.layout, self.thread)
    }

    fn word(&mut self, at: u64) -> Option<u64> {
        (self.thread.stack)(at)
    }

    fn slot(&mut self, fp: u64, slot: u64) -> Option<u64> {
        self.word(fp.wrapping_sub(slot * WORD))
    }

    fn register(&self, number: u8) -> u64 {
        (self.registers.get(usize::from(number)).copied()).unwrap_or(0)
    }

    /// Whether `address` could be in this frame, or just above it.
    fn is_near(&self, address: u64) -> bool {
        address.is_multiple_of(WORD) && address.wrapping_sub(self.frame.sp) < LARGEST_FRAME
    }

    /// Whether a call can have come from `caller`.
    fn is_plausible(&mut self, caller: &Caller) -> bool {
        self.is_near(caller.sp)
            && self.blob(caller.pc).is_some_and(|blob| match blob.kind {
                Kind::Other(Role::Interpreter, _) => self.is_near(caller.fp),
                _ => caller.pc > blob.code.start,
            })
    }

    /// The caller of a whole frame that ends at `end`.
    fn above(&mut self, end: u64) -> Result<Caller, Step> {
        let caller = Caller::above(end, &mut self.thread.stack).ok_or(Step::BeyondCopy)?;
        let is_java = self.reader.blobs.holds(caller.pc);
        is_java.then_some(caller).ok_or(Step::Lost)
    }

    /// The route from this frame's address, and the caller that it leads to.
    fn follow(&mut self, blob: &Blob, registers: &mut [u64]) -> (Option<u64>, Option<Caller>) {
        let Reader {
            routes,
            scopes,
            remembered_bytes,
            ..
        } = &mut *self.reader;
        let id = match &blob.kind {
            Kind::Compiled(compiled) => compiled.id,
            Kind::Other(..) => blob.code.start,
        };
        let route = match routes.entry((id, self.frame.pc)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacancy) => {
                let described = scopes.get(&id).map(|scopes| |pc| scopes.at(pc).is_some());
                let described = described.as_ref().map(|it| it as &dyn Fn(u64) -> bool);
                let (pc, memory) = (self.frame.pc, self.thread.memory);
                let Some(route) = Route::find(HOST, pc, &blob.code, described, memory) else {
                    return (None, None);
                };
                *remembered_bytes += ROUTE_BYTES;
                vacancy.insert(route)
            }
        };
        let mut caller = route.caller(HOST, registers, blob.frame_bytes, self.thread.stack);
        // An adapter moves the return address down, below the arguments that it rearranges.
        if let (Some(caller), Kind::Other(Role::Adapter, _)) = (&mut caller, &blob.kind) {
            caller.sp = caller.sp.max(self.frame.sp);
        }
        // The JVM's own code calls stubs too, as it calls any function.
        let is_function = route.returns() && matches!(blob.kind, Kind::Other(Role::Stub, _));
        let described = route.described;
        let is_believed = |it: &Caller| match self.reader.blobs.holds(it.pc) {
            true => self.is_plausible(it),
            false => is_function && self.is_near(it.sp) && Address(it.pc).is_plausible(),
        };
        (described, caller.filter(is_believed))
    }

    /// The caller of code that has not touched the stack.
    fn before_frame(&mut self) -> Option<Caller> {
        let MachineFrame { sp, fp, .. } = *self.frame;
        let (pc, sp) = match HOST.link {
            Some(link) => (self.register(link), sp),
            None => (self.word(sp)?, sp.wrapping_add(WORD)),
        };
        Some(Caller { pc, sp, fp }).filter(|caller| self.is_plausible(caller))
    }

    fn scopes(&mut self, blob: &Blob, compiled: &Compiled) -> Option<&Scopes> {
        Some(match self.reader.scopes.entry(compiled.id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(vacancy) => {
                let scopes = Scopes::read(compiled, &blob.code, self.thread.memory)?;
                self.reader.remembered_bytes += scopes.size() + ROUTE_BYTES;
                vacancy.insert(scopes)
            }
        })
    }

    /// Names the methods of `scope`, or else the one that was compiled.
    fn name_compiled(&mut self, compiled: &Compiled, scope: Option<u32>) {
        let Reader {
            layout,
            methods,
            scopes,
            ..
        } = &mut *self.reader;
        let found = (scope.zip(scopes.get_mut(&compiled.id)))
            .and_then(|(scope, all)| all.frames(scope, compiled, methods, layout, self.thread));
        match found {
            Some(frames) => self.names.extend_from_slice(frames),
            None => {
                let method = methods.get(compiled.method, layout, self.thread);
                (self.names).extend(method.map(|method| method.frame(None, true)));
            }
        }
    }

    fn compiled(&mut self, blob: &Blob, compiled: &Compiled) -> Outcome {
        let MachineFrame {
            mut pc,
            sp,
            is_interrupted,
            ..
        } = *self.frame;
        if !is_interrupted && compiled.deopt_handlers.contains(&pc) {
            pc = (self.word(sp.wrapping_add(compiled.original_pc))).ok_or(Step::BeyondCopy)?;
        }
        let next = (self.scopes(blob, compiled)).and_then(|scopes| scopes.next(pc));
        let mut scope = next.map(|(_, scope)| scope);
        let mut caller = None;
        if is_interrupted || !(compiled.is_native || next.is_some_and(|(at, _)| at == pc)) {
            let described;
            (described, caller) = self.follow(blob, &mut self.registers.to_vec());
            if described.is_some() || caller.is_some() {
                scope = described.and_then(|pc| self.scopes(blob, compiled)?.at(pc));
            }
            if is_interrupted && (pc < blob.built_at || blob.frame_bytes == 0) {
                scope = None;
                caller = caller.or_else(|| self.before_frame());
            }
        }
        self.name_compiled(compiled, scope);
        match caller {
            Some(caller) => Ok(caller.into()),
            None => Ok(self.above(sp.wrapping_add(blob.frame_bytes))?.into()),
        }
    }

    fn stub(&mut self, blob: &Blob, role: Role) -> Outcome {
        let MachineFrame { sp, fp, .. } = *self.frame;
        let is_calling = !self.frame.is_interrupted;
        if is_calling
            && blob.frame_bytes > 0
            && let Ok(caller) = self.above(sp.wrapping_add(blob.frame_bytes))
        {
            return Ok(caller.into());
        }
        let mut registers = self.registers.to_vec();
        let (_, mut caller) = self.follow(blob, &mut registers);
        // An adapter tells the interpreter where a compiled caller's stack pointer was.
        if let Some(found) = &mut caller
            && role == Role::Adapter
            && (self.blob(found.pc)).is_some_and(|it| matches!(it.kind, Kind::Compiled(_)))
        {
            found.sp = registers[usize::from(x86_64::R13)];
            caller = caller.filter(|it| HOST.link.is_none() && self.is_near(it.sp));
        }
        match caller {
            Some(caller) => Ok(caller.into()),
            None if is_calling && self.is_near(fp) => Ok(self.above(fp + 2 * WORD)?.into()),
            None => Err(Step::Lost),
        }
    }

    /// Names the method at `method`, at the first of `bytecodes` that is one of its own.
    fn name_interpreted(&mut self, method: u64, bytecodes: [Option<u64>; 2]) -> Option<()> {
        let Reader {
            layout, methods, ..
        } = &mut *self.reader;
        let method = methods.get(Address(method), layout, self.thread)?;
        let mut bytecodes = bytecodes.into_iter().flatten();
        let at = bytecodes.find(|at| method.code.contains(at));
        // If none is, the method has taken the place of the one that ran.
        (at.is_some() || method.code.is_empty() || self.frame.is_interrupted).then_some(())?;
        let index = at.map(|at| (at - method.code.start) as u32);
        self.names.push(method.frame(index, false));
        Some(())
    }

    fn interpreted(&mut self) -> Outcome {
        let (fp, is_interrupted) = (self.frame.fp, self.frame.is_interrupted);
        if is_interrupted && let Some(caller) = self.between_frames() {
            return Ok(caller.into());
        }
        if !self.is_near(fp) {
            return Err(Step::Lost);
        }
        let running = is_interrupted.then(|| self.register(HOST.bytecode));
        let saved = self.slot(fp, HOST.bytecode_slot);
        if let Some(method) = self.slot(fp, METHOD_SLOT) {
            self.name_interpreted(method, [running, saved]);
        }
        let caller = self.above(fp + 2 * WORD)?;
        let sp = self.slot(fp, CALLER_SP_SLOT).ok_or(Step::Lost)?;
        Ok(Caller { sp, ..caller }.into())
    }

    /// The caller, if the interpreter of x86-64 is entering or leaving a method. The frame pointer
    /// may then be any outer frame's, and a register holds the caller's stack pointer.
    fn between_frames(&mut self) -> Option<Caller> {
        HOST.link.is_none().then_some(())?;
        let MachineFrame { sp, fp, .. } = *self.frame;
        let [rax, rbx, r13] = [x86_64::RAX, x86_64::RBX, x86_64::R13].map(|it| self.register(it));
        let top = self.word(sp)?;
        let (is_entering, mut fp) = (self.is_near(r13) && r13 > sp, fp);
        let (caller_sp, addresses) = match is_entering {
            true if (sp..r13).contains(&fp) => {
                let own = self.above(fp + 2 * WORD).ok()?;
                fp = own.fp;
                (r13, [own.pc; 2])
            }
            true if top == fp => (r13, [self.word(sp + WORD)?; 2]),
            true => (r13, [top, rax]),
            false if self.is_near(rbx) && self.word(fp.wrapping_sub(WORD)) != Some(rbx) => {
                (rbx, [r13, top])
            }
            false => return None,
        };
        let mut callers = addresses.into_iter().map(|pc| Caller {
            pc,
            sp: caller_sp,
            fp,
        });
        let caller = callers.find(|caller| self.is_plausible(caller))?;
        if is_entering {
            self.name_interpreted(rbx, [None; 2]);
        }
        Some(caller)
    }

    /// A virtual thread's outer frames stay in the heap until it returns to them. Above the stub
    /// that would fetch them lie arguments or room for them, and then its carrier's frames.
    fn reach_carrier(&mut self) -> Outcome {
        const MOST_WORDS: u64 = 8192;
        const ENTRY: &str = "jdk.internal.vm.Continuation.run";
        let mut found = Err(Step::Lost);
        for end in (2..MOST_WORDS).map(|words| self.frame.sp.wrapping_add(words * WORD)) {
            let caller = Caller::above(end, &mut self.thread.stack).ok_or(Step::BeyondCopy)?;
            match self.blob(caller.pc).as_deref() {
                Some(
                    blob @ Blob {
                        kind: Kind::Compiled(compiled),
                        ..
                    },
                ) => {
                    let scope = self.scopes(blob, compiled).and_then(|it| it.at(caller.pc));
                    self.name_compiled(compiled, scope);
                }
                Some(Blob {
                    kind: Kind::Other(Role::Interpreter, _),
                    ..
                }) if caller.fp > end => {
                    let saved = self.slot(caller.fp, HOST.bytecode_slot);
                    let method = self.slot(caller.fp, METHOD_SLOT).unwrap_or(0);
                    self.name_interpreted(method, [saved, None]);
                }
                _ => {}
            }
            let innermost = self.names.drain(..).next();
            if matches!(innermost, Some(Named::Function(frame)) if frame.function == ENTRY) {
                found = Ok(caller.into());
                break;
            }
        }
        self.names.push(Named::Stub(self.reader.frozen.clone()));
        found
    }
}
