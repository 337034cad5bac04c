//! What the whole stack of a wait says about it, beyond the lines that are shown.

use super::line::{Line, Role};
use ptally_base::Language;
use ptally_store::WaitReason::{self, Condition, Pipe, Socket};
use std::rc::Rc;

/// So many named functions above a wait may say what it is.
const NEAR: usize = 16;
/// How the functions begin by which pools lend a connection, in lower case and without underscores.
const CHECKOUTS: [&str; 5] = ["checkout", "borrow", "lease", "getconn", "acquireconn"];
/// How the system calls begin that hand data on.
const OUTPUT_CALLS: [&str; 3] = ["write", "pwrite", "send"];
/// The functions that hand something on, and those that take something.
const GIVES: [&str; 9] = [
    "put", "putFirst", "putLast", "offer", "push", "enqueue", "send", "sendall", "write",
];
const TAKES: [&str; 9] = [
    "get", "take", "pop", "dequeue", "recv", "receive", "read", "readinto", "readline",
];

/// A wait's reason and circumstances.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Wait {
    pub reason: WaitReason,
    /// The system call.
    pub call: Option<Rc<Line>>,
    /// Whether it is for one of a pool's connections.
    pub is_checkout: bool,
    /// Whether it is for room to write, send or put something.
    pub is_output: bool,
    /// How many source frames of others call the user's code. A framework's handler has many.
    pub framing: usize,
}

impl Wait {
    /// `lines` are leaf first, and lack that of `reason`.
    pub fn of(reason: WaitReason, lines: &[Rc<Line>]) -> Self {
        let near = (lines.iter()).filter(|line| line.is_named && line.role != Role::Interpreter);
        let callers = without_launcher(lines).iter();
        let callers = callers.skip_while(|line| line.role != Role::Client);
        let call = lines.first().filter(|line| line.role == Role::Kernel);
        let writes = |call: &Rc<Line>| OUTPUT_CALLS.iter().any(|it| call.name.starts_with(it));
        let is_foreign = |line: &&Rc<Line>| line.role != Role::Client && line.language.is_some();
        Self {
            reason,
            call: call.cloned(),
            is_checkout: reason == Condition && near.take(NEAR).any(|line| lends(&line.name)),
            is_output: call.is_some_and(writes)
                || (matches!(reason, Condition | Socket | Pipe) && gives(lines)),
            framing: callers.filter(is_foreign).count(),
        }
    }
}

fn own_name(function: &str) -> &str {
    function.rsplit(['.', ':']).next().unwrap_or_default()
}

/// What calls a Java program's `main` launches it, and is no framework.
fn without_launcher(lines: &[Rc<Line>]) -> &[Rc<Line>] {
    let is_main =
        |line: &Line| line.language == Some(Language::Java) && own_name(&line.name) == "main";
    let outermost = lines.iter().rposition(|line| line.role == Role::Client);
    (outermost.filter(|&at| is_main(&lines[at]))).map_or(lines, |at| &lines[..=at])
}

/// Whether the nearest function that moves something hands it on. Of the user's functions only the
/// innermost tells, and not if it is the outermost too: a thread named `send` awaits what to send.
fn gives(lines: &[Rc<Line>]) -> bool {
    let mut own = (0..lines.len()).filter(|&at| lines[at].role == Role::Client);
    let end = (own.next()).map_or(lines.len(), |at| at + usize::from(own.next().is_some()));
    let near = (lines[..end].iter()).filter(|line| line.is_named && line.role != Role::Interpreter);
    let direction = |line: &Rc<Line>| direction(&line.name, line.language.is_none());
    near.take(NEAR).find_map(direction) == Some(true)
}

/// Whether `function` gives or takes, if its name tells. A native one has a prefix, as in `queue_put`.
fn direction(function: &str, is_native: bool) -> Option<bool> {
    let own = own_name(function);
    let verb = (own.rsplit('_').next().filter(|_| is_native)).unwrap_or(own);
    let gives = GIVES.contains(&verb);
    (gives || TAKES.contains(&verb)).then_some(gives)
}

fn lends(function: &str) -> bool {
    let own = own_name(function).replace('_', "").to_ascii_lowercase();
    CHECKOUTS.iter().any(|start| own.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_functions_verb_tells_whether_it_gives_or_takes() {
        for (name, is_native, gives) in [
            ("Queue.put", false, Some(true)),
            ("secure_write", true, Some(true)),
            ("mpsc::SyncSender::send", true, Some(true)),
            ("queue_pop", true, Some(false)),
            ("Client._send", false, None),
            ("write_loop", true, None),
            ("WalWriterMain", true, None),
        ] {
            assert_eq!(direction(name, is_native), gives, "{name}");
        }
    }

    #[test]
    fn a_checkout_is_known_by_the_functions_own_name() {
        for name in ["Pool._get_conn", "Bag.borrow", "db::Pool::check_out"] {
            assert!(lends(name), "{name}");
        }
        for name in ["Checkout.run", "release", "Queue.get", ""] {
            assert!(!lends(name), "{name}");
        }
    }
}
