//! A process's environment. It holds secrets, so it is only asked for one variable at a time.

use crate::{Options, Process, WORD};

const MOST_VARIABLES: u64 = 1 << 14;
/// The kernel passes no longer string to a program.
const LONGEST_VALUE: u64 = 128 << 10;

impl Process<'_> {
    /// The value of the variable `name`.
    ///
    /// libc's list comes first: servers write their titles over the strings that they were started
    /// with, and glibc cuts `GLIBC_TUNABLES` there into pieces.
    pub fn variable(&self, name: &str) -> Option<String> {
        let prefix = format!("{name}=");
        let programs = self
            .modules()
            .iter()
            .filter(|module| module.is_executable());
        // A program that names the list has the only copy of it that is kept up.
        let list = (programs.chain(crate::pthreads::libc(self)))
            .flat_map(|module| ["environ", "__environ"].map(|list| self.symbol_in(module, list)))
            .find_map(|symbol| self.pointer(symbol?));
        let Some(list) = list else {
            let strings = self.target().initial_environment();
            let mut entries = strings.split(|&byte| byte == 0);
            let value = entries.find_map(|entry| entry.strip_prefix(prefix.as_bytes()))?;
            return Some(String::from_utf8_lossy(value).into_owned());
        };
        let entry = (0..MOST_VARIABLES)
            .map_while(|index| self.pointer(list + index * WORD))
            .find(|&at| {
                (0..)
                    .zip(prefix.bytes())
                    .all(|(i, byte)| self.u8(at + i) == Some(byte))
            })?;
        self.c_string(entry + prefix.len() as u64, LONGEST_VALUE)
    }

    /// The variable `name` as a list of options; see [`Options::new`].
    pub fn options(&self, name: &str, between: &'static str, assign: char) -> Options {
        Options::new(name, self.variable(name).as_deref(), between, assign)
    }
}
