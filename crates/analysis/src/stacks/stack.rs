//! Which of a stack's functions are shown.

use super::line::{Line, Role};
use super::wait::Wait;
use super::wrappers::Wrappers;
use ptally_store::{EventKind, Frame, Metric, WaitReason};
use std::fmt;
use std::rc::Rc;

/// Stands for the functions of Python's import machinery. No function can have this name.
const IMPORT: &str = "import";

/// A stack as a view shows it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stack {
    /// The line to look at, and then its callers.
    pub lines: Vec<Rc<Line>>,
    /// What that line called, if the rest happened in code that is not the user's.
    pub via: Option<Rc<Line>>,
    /// Whether further callers were cut off.
    pub has_more: bool,
    /// If it is that of a wait.
    pub(super) wait: Option<Wait>,
}

/// Such as `job.py:24 load (in read_csv) ← main`.
impl fmt::Display for Stack {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.head())?;
        (self.lines.iter().skip(1)).try_for_each(|caller| write!(f, " ← {}", caller.name))?;
        f.write_str(if self.has_more { " ← …" } else { "" })
    }
}

impl Stack {
    /// Its first line, and what that called.
    pub fn head(&self) -> String {
        let head = match (self.lines.first(), &self.via) {
            (Some(first), Some(via)) => format!("{first} (in {})", via.name),
            (Some(first), None) => first.to_string(),
            (None, _) => "(no stack)".to_owned(),
        };
        match self.wait.as_ref().map(|wait| wait.reason.frame()) {
            Some(reason) if reason != head => format!("{reason} {head}"),
            _ => head,
        }
    }

    /// What it waited for, if it is a stack of the metric `wait`.
    pub fn reason(&self) -> WaitReason {
        let whole = || WaitReason::of_frame(&self.lines.first()?.name);
        let reason = self.wait.as_ref().map(|wait| wait.reason);
        reason.or_else(whole).unwrap_or(WaitReason::Unknown)
    }

    /// The system call in which it waited.
    pub(crate) fn call(&self) -> Option<&str> {
        Some(&self.wait.as_ref()?.call.as_ref()?.name)
    }

    /// Whether it waited for one of a pool's connections.
    pub(crate) fn is_checkout(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_checkout)
    }

    /// Whether it waited for room to write, send or put something.
    pub(crate) fn is_output(&self) -> bool {
        self.wait.as_ref().is_some_and(|wait| wait.is_output)
    }

    /// Whether it waited for room in a queue.
    pub(crate) fn is_put(&self) -> bool {
        self.reason() == WaitReason::Condition && self.is_output()
    }

    /// Whether it waited for a process to end, and not for a thread.
    pub(crate) fn is_for_process(&self) -> bool {
        /// Libraries that wait for it by way of a socket, a pipe or another thread.
        const INDIRECT: [&str; 5] = [
            "execSync",
            "execFileSync",
            "spawnSync",
            "ProcessImpl.waitFor",
            "communicate",
        ];
        let is_indirect = |via: &Rc<Line>| INDIRECT.iter().any(|name| via.name.ends_with(name));
        match self.reason() {
            WaitReason::Cpu | WaitReason::Throttled => false,
            WaitReason::Child => self.call().is_some_and(|it| it.starts_with("wait")),
            _ => self.via.as_ref().is_some_and(is_indirect),
        }
    }

    /// How many source frames of others called the user's code that waited.
    pub(crate) fn framing(&self) -> usize {
        self.wait.as_ref().map_or(0, |wait| wait.framing)
    }

    /// Whether it has only the code of a runtime, or of a standard library.
    pub(crate) fn is_runtime(&self) -> bool {
        (self.lines.first()).is_some_and(|it| matches!(it.role, Role::Standard | Role::Interpreter))
    }

    pub(crate) fn without_reason(&self) -> Self {
        Self {
            wait: None,
            ..self.clone()
        }
    }

    /// Whether it leads with the user's own code.
    pub(crate) fn is_own(&self) -> bool {
        (self.lines.first()).is_some_and(|line| line.role == Role::Client)
    }

    /// `all` begins with the line of `reason`.
    fn of_wait(reason: WaitReason, all: &[Rc<Line>]) -> Self {
        let mut stack = match &all[1..] {
            [] => Self::whole(all.to_vec()),
            inner => Self::arranged(inner, Some(&Wrappers::default())),
        };
        // Only names tell what a wait is for.
        let first = stack.lines.first().cloned();
        (stack.lines).retain(|line| {
            line.is_named || line.role == Role::Truncated || Some(line) == first.as_ref()
        });
        stack.wait = Some(Wait::of(reason, &all[1..]));
        stack
    }

    /// All of `lines`, which are leaf first.
    pub(super) fn whole(lines: Vec<Rc<Line>>) -> Self {
        Self {
            lines,
            ..Self::default()
        }
    }

    /// `frames`, leaf first, where their recording is not at hand. They are arranged for `metric`,
    /// or else all shown.
    pub(crate) fn of_frames<'a>(
        frames: impl Iterator<Item = &'a Frame>,
        metric: Option<Metric>,
    ) -> Self {
        let all: Vec<_> = frames
            .flat_map(|frame| Line::all_of(frame, ""))
            .map(Rc::new)
            .collect();
        match metric.map(Metric::event) {
            None => Self::whole(all),
            Some(event) => Self::arranged(
                &all,
                (event == EventKind::Heap).then_some(&Wrappers::default()),
            ),
        }
    }

    /// What is worth reading of `all`, which are leaf first. The stack of an allocation comes with
    /// `wrappers`.
    pub(super) fn arranged(all: &[Rc<Line>], wrappers: Option<&Wrappers>) -> Self {
        let leaf = all.first().filter(|line| line.role == Role::Kernel);
        if let Some(reason) = leaf.and_then(|line| WaitReason::of_frame(&line.name)) {
            return Self::of_wait(reason, all);
        }
        let (known, mark) = match all.split_last() {
            Some((root, rest)) if root.role == Role::Truncated => (rest, Some(root)),
            _ => (all, None),
        };
        let lines = without_start_up(known);
        // The allocator's page faults and system calls are those of whoever allocates.
        if wrappers.is_none()
            && let [call, inner @ ..] = lines
            && call.role == Role::Kernel
            && !inner.is_empty()
        {
            return Self {
                via: Some(Rc::clone(call)),
                ..Self::arranged(&all[1..], Some(&Wrappers::default()))
            };
        }
        let skipped = wrappers.map_or(0, |wrappers| wrappers.count_named(lines));
        let lines = &lines[skipped.min(lines.len().saturating_sub(1))..];
        if lines.is_empty() {
            return Self::whole(all.to_vec());
        }
        let has_source = lines.iter().any(|line| line.language.is_some());
        // Where the time of native code goes matters in a library too.
        let mut first = match wrappers.is_some() || has_source {
            true => first_worth_reading(lines),
            false => 0,
        };
        if first + 1 < lines.len() && wrappers.is_some_and(|all| all.serves_many(&lines[first])) {
            first += 1 + first_worth_reading(&lines[first + 1..]);
        }
        let (inside, lines) = lines.split_at(first);
        let is_own = lines[0].role == Role::Client;
        let is_shown = |line: &Line| match line.role {
            Role::Client | Role::Kernel | Role::Truncated => true,
            Role::Standard => line.language.is_some() && lines[0].role == Role::Standard,
            Role::Library => line.language.is_some() || !has_source,
            Role::Interpreter => !has_source,
        };
        let mut shown = Vec::with_capacity(if has_source { 4 } else { lines.len() });
        shown.push(Rc::clone(&lines[0]));
        for line in lines[1..].iter().filter(|line| is_shown(line)) {
            let last = &shown[shown.len() - 1];
            // Recursion, and a run of bare addresses, say nothing that their first line does not.
            let is_other = line.name != last.name || line.function() != last.function();
            if is_other && (line.is_named || last.is_named) {
                shown.push(Rc::clone(line));
            }
        }
        // What calls the user's outermost function is a framework's start-up.
        while is_own && shown.last().is_some_and(|root| root.role != Role::Client) {
            shown.pop();
        }
        shown.extend(mark.cloned());
        Self {
            lines: shown,
            via: entry_into(inside),
            ..Self::default()
        }
    }

    /// Whether it is that of a module being loaded.
    pub(crate) fn is_import(&self) -> bool {
        self.via.as_ref().is_some_and(|via| via.name == IMPORT)
    }

    /// The first `depth` lines.
    pub(crate) fn cut(&self, depth: usize) -> Self {
        Self {
            lines: self.lines.iter().take(depth).cloned().collect(),
            via: self.via.clone(),
            has_more: self.has_more || self.lines.len() > depth,
            wait: self.wait.clone(),
        }
    }
}

/// `lines` without those that start a program or a thread, unless that leaves none.
fn without_start_up(lines: &[Rc<Line>]) -> &[Rc<Line>] {
    let is_start_up = |at: usize| {
        let (line, callee) = (&lines[at], at.checked_sub(1).map(|at| &lines[at].name));
        let calls = |start: &str| callee.is_some_and(|callee| callee.starts_with(start));
        (line.role == Role::Standard && line.language.is_none())
            || line.name == "_start"
            // A stripped program's `_start`, and the `main` that rustc writes.
            || calls("__libc_start")
            || calls("std::rt::lang_start")
    };
    let outermost = (0..lines.len()).rfind(|&at| !is_start_up(at));
    outermost.map_or(lines, |at| &lines[..=at])
}

/// The index of the innermost line that is as near to the user's own code as any.
fn first_worth_reading(lines: &[Rc<Line>]) -> usize {
    let find = |is_it: fn(&Line) -> bool| lines.iter().position(|line| is_it(line));
    let native = || {
        let first = find(|line| !matches!(line.role, Role::Standard | Role::Kernel))?;
        // An address says less than the name of a caller, unless that is the root of everything.
        let named = (first..lines.len() - 1)
            .find(|&at| lines[at].is_named && lines[at].role != Role::Standard);
        Some(named.unwrap_or(first))
    };
    find(|line| line.role == Role::Client)
        .or_else(|| find(|line| line.language.is_some() && line.role == Role::Library))
        .or_else(|| find(|line| line.language.is_some()))
        .or_else(native)
        .unwrap_or(0)
}

/// Of the lines `inside` the first one shown, that by which its author knows them.
fn entry_into(inside: &[Rc<Line>]) -> Option<Rc<Line>> {
    let source = || inside.iter().rfind(|line| line.language.is_some());
    let native = || (inside.iter()).rfind(|line| line.is_named && line.role != Role::Interpreter);
    let entry = source().or_else(native)?;
    Some(match entry.place.starts_with("<frozen importlib") {
        true => Rc::new(Line {
            name: IMPORT.to_owned(),
            place: String::new(),
            ..Line::clone(entry)
        }),
        false => Rc::clone(entry),
    })
}
