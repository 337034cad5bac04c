//! Finds the holders in a target's memory.

use super::Stage;
use anyhow::Result;
use ptally_ledger::Explanation;
use ptally_process::{Module, Target};

/// How a process is read.
pub struct Reading<'a> {
    /// Whether it is stopped while its memory is copied.
    pub pauses: bool,
    /// Whether the rest of its ledger is wanted too.
    pub wants_ledger: bool,
    /// Is told how far the work has come.
    pub progress: &'a (dyn Fn(Stage) + Sync),
}

type Opener<'a> = &'a dyn Fn(&Module) -> Option<ptally_binary::Module>;

struct Host<'a> {
    binary: Opener<'a>,
    has_run: &'a dyn Fn() -> bool,
    reading: &'a Reading<'a>,
}

impl ptally_holders::Host for Host<'_> {
    fn binary(&self, module: &Module) -> Option<ptally_binary::Module> {
        (self.binary)(module)
    }

    fn has_run(&self) -> bool {
        (self.has_run)()
    }

    fn progress(&self, stage: Stage) {
        (self.reading.progress)(stage);
    }
}

impl Reading<'_> {
    pub(super) fn read(
        &self,
        target: &dyn Target,
        binary: Opener,
        has_run: &dyn Fn() -> bool,
    ) -> Result<Explanation> {
        let host = Host {
            binary,
            has_run,
            reading: self,
        };
        let holders = Some(ptally_holders::find(target, &host)?);
        let snapshot = target.snapshot();
        let ledger = match self.wants_ledger {
            true => ptally_ledger::explain(target, &Default::default()),
            false => Explanation {
                pid: snapshot.pid,
                name: snapshot.name.clone(),
                ..Explanation::default()
            },
        };
        Ok(Explanation { holders, ..ledger })
    }
}
