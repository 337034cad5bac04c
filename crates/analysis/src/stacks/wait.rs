//! What the whole stack of a wait says about it, beyond the lines that are shown.

use super::line::{Line, Role};
use ptally_store::WaitReason;
use std::rc::Rc;

/// So many named functions above a wait may say what it is.
const NEAR: usize = 16;
/// How the functions begin by which pools lend a connection, in lower case and without underscores.
const CHECKOUTS: [&str; 5] = ["checkout", "borrow", "lease", "getconn", "acquireconn"];

/// A wait's reason and circumstances.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Wait {
    pub reason: WaitReason,
    /// The system call.
    pub call: Option<Rc<Line>>,
    /// Whether it is for one of a pool's connections.
    pub is_checkout: bool,
    /// How many source frames of others call the user's code. A framework's handler has many.
    pub framing: usize,
}

impl Wait {
    /// `lines` are leaf first, and lack that of `reason`.
    pub fn of(reason: WaitReason, lines: &[Rc<Line>]) -> Self {
        let near = (lines.iter()).filter(|line| line.is_named && line.role != Role::Interpreter);
        let callers = lines.iter().skip_while(|line| line.role != Role::Client);
        let is_foreign = |line: &&Rc<Line>| line.role != Role::Client && line.language.is_some();
        Self {
            reason,
            call: (lines.first().filter(|line| line.role == Role::Kernel)).cloned(),
            is_checkout: reason == WaitReason::Condition
                && near.take(NEAR).any(|line| lends(&line.name)),
            framing: callers.filter(is_foreign).count(),
        }
    }
}

fn lends(function: &str) -> bool {
    let own = function.rsplit(['.', ':']).next().unwrap_or_default();
    let own = own.replace('_', "").to_ascii_lowercase();
    CHECKOUTS.iter().any(|start| own.starts_with(start))
}

#[cfg(test)]
mod tests {
    use super::*;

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
