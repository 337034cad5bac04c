//! The files of the loaded modules, each opened when it is first needed.

use crate::Host;
use ptally_binary::Module;
use ptally_process::Process;
use std::cell::OnceCell;

pub(crate) struct Binaries<'a> {
    pub process: &'a Process<'a>,
    host: &'a dyn Host,
    files: Vec<OnceCell<Option<Module>>>,
}

impl<'a> Binaries<'a> {
    pub fn new(process: &'a Process<'a>, host: &'a dyn Host) -> Self {
        Self {
            process,
            host,
            files: process.modules().iter().map(|_| OnceCell::new()).collect(),
        }
    }

    /// The file of the process's module of that index.
    pub fn get(&self, module: u32) -> Option<&Module> {
        let open = || self.host.binary(&self.process.modules()[module as usize]);
        self.files.get(module as usize)?.get_or_init(open).as_ref()
    }

    /// The index of the module whose image holds `address`.
    pub fn index_at(&self, address: ptally_process::Address) -> Option<u32> {
        let mut modules = self.process.modules().iter();
        Some(modules.position(|module| module.range.contains(&address))? as u32)
    }
}
