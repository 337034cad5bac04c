//! What keeps each live block alive. No I/O.
//!
//! The allocators and runtimes give the blocks. Every aligned word of a root or a block that
//! points into a block is an edge. A block is retained by its dominator, and the tree of dominators
//! is folded into rows that are named from the program's code.
//!
//! No step recurses, and each is linear or nearly so in blocks and edges, whatever their shape.
#![forbid(unsafe_code)]

mod binaries;
mod blocks;
mod classes;
mod dominators;
mod fields;
mod graph;
mod heaps;
mod naming;
mod python;
mod reader;
mod roots;
mod rows;
mod scan;
mod search;
mod sharing;
mod steps;
#[cfg(test)]
mod tests;
mod typing;

use binaries::Binaries;
use heaps::Heaps;
use ptally_base::Diagnostic;
use ptally_base::units::size;
use ptally_ledger::holders::Holders;
use ptally_process::{Module, Process, Target};
use python::Python;
use reader::Reader;
use scan::Scanner;
use steps::Steps;

/// What is needed beside the target's memory.
pub trait Host {
    /// The file of `module`, for its symbols and types.
    fn binary(&self, _module: &Module) -> Option<ptally_binary::Module> {
        None
    }

    /// Whether any thread may have run since the snapshot. This is asked once all is read.
    fn has_run(&self) -> bool {
        false
    }

    /// Is told how far the work has come.
    fn progress(&self, _stage: Stage) {}
}

/// A host with no files, for a target that cannot change.
impl Host for () {}

/// A part of the work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    /// The allocators are walked.
    Walking,
    /// The blocks are searched for pointers.
    Scanning {
        /// How many have been.
        done: u64,
        /// How many there are.
        blocks: u64,
    },
    /// The pointers are followed.
    Following,
    /// The holders are named.
    Naming,
}

/// Finds what holds each live block of `target`.
pub fn find(target: &dyn Target, host: &dyn Host) -> Result<Holders, Diagnostic> {
    let process = &Process::new(target, true);
    require_readable(process)?;
    host.progress(Stage::Walking);
    let (blocks, mut heaps) = Heaps::walk(target, process)?;
    let binaries = Binaries::new(process, host);
    let mut reader = Reader::new(target);
    let mut steps = Steps::default();
    let python = (heaps.python.take())
        .and_then(|heap| Python::survey(heap, &blocks, &mut reader, &mut heaps.notes));
    let mut scanner = Scanner {
        process,
        blocks: &blocks,
        heaps: &heaps,
        reader,
        python,
    };
    let roots = roots::find(&mut scanner, &binaries, &mut steps);
    let mut fields = fields::Fields::new(&binaries);
    let (mut graph, mut classes) = scanner.scan(&roots, &mut fields, &mut steps, host)?;
    let mut doubts = scanner.doubts();
    if host.has_run() {
        doubts.push("the process ran while it was read, and --pause holds it still".to_owned());
    }
    drop(scanner);
    let sizes = blocks.into_sizes();

    host.progress(Stage::Following);
    let kinds_of_roots = typing::run(
        &mut graph,
        &roots.all,
        &sizes,
        &mut classes,
        &mut fields,
        &mut steps,
    );
    let is_part = |block| classes.of(block).label == classes::Label::Part;
    let (forest, edges) = search::run(graph, &roots.all, is_part);
    let (forest, dominators) = dominators::find(forest, &edges);
    let sharing = sharing::find(&forest, &dominators, edges, &roots.all);
    host.progress(Stage::Naming);
    let mut holders = naming::Naming {
        forest: &forest,
        dominators: &dominators,
        sharing: &sharing,
        roots: &roots.all,
        kinds_of_roots: &kinds_of_roots,
        sizes: &sizes,
        classes: &classes,
        binaries: &binaries,
        is_in_doubt: !doubts.is_empty(),
    }
    .run(fields, steps);
    holders.notes = [&process.snapshot().notes[..], &heaps.notes].concat();
    explain_unheld(&mut holders, &doubts, process, heaps.go.is_some());
    Ok(holders)
}

fn require_readable(process: &Process) -> Result<(), Diagnostic> {
    let snapshot = process.snapshot();
    if snapshot.pages.is_none() {
        let fact = Diagnostic::new(format!(
            "cannot follow pointers without the memory of {}",
            snapshot.name
        ));
        return Err(snapshot.notes.iter().fold(fact, Diagnostic::help));
    }
    match process.modules().first() {
        Some(program) if program.is_32_bit => Err(Diagnostic::new(
            "this is a 32-bit process, whose heap is not read",
        )),
        _ => Ok(()),
    }
}

/// Says what to make of the bytes that no root holds.
fn explain_unheld(holders: &mut Holders, doubts: &[String], process: &Process, is_go: bool) {
    use ptally_ledger::holders::UNREACHABLE;
    let unexplained = holders.retained_under(ptally_ledger::path::UNEXPLAINED);
    let unreachable = holders.retained_under(UNREACHABLE);
    let mut notes = Vec::new();
    match (unexplained, doubts) {
        (0, _) => {}
        (bytes, []) => notes.push(format!(
            "{} is unexplained, not unreachable: a register may hold it, and --pause reads those",
            size(bytes)
        )),
        (bytes, _) => notes.push(format!(
            "no pointer to {} was found, but it is unexplained, not unreachable: {}",
            size(bytes),
            doubts.join("; ")
        )),
    }
    if unreachable > 0 && !(process.threads().iter()).all(|thread| thread.has_all_registers) {
        notes.push(
            "a block that only a sleeping thread's register holds may be among the unreachable; \
             --pause reads the registers"
                .to_owned(),
        );
    }
    if is_go && unreachable + unexplained > 0 {
        notes.push(
            "Go's objects that nothing holds are garbage, which the next collection frees"
                .to_owned(),
        );
    }
    holders.notes.splice(..0, notes);
}
