//! Where a recording goes.

use ptally_store::{Error, Writer};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Where to write the recording [default: a fresh name in this folder]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
}

impl Args {
    /// Creates the file, by default under the program's `name`.
    pub fn reserve(&self, name: &str) -> Result<PathBuf, Error> {
        if let Some(path) = &self.output {
            return Writer::reserve(path, self.force).map(|()| path.clone());
        }
        let name = name.replace(|c: char| !c.is_alphanumeric() && !"+-_.".contains(c), "_");
        let name = name.trim_start_matches(['-', '.']);
        let mut attempt = 1;
        loop {
            let path = if attempt == 1 {
                format!("{name}.ptally")
            } else {
                format!("{name}.{attempt}.ptally")
            };
            match Writer::reserve(Path::new(&path), false) {
                Err(Error::Exists(_) | Error::NotAFile(_)) => attempt += 1,
                reserved => return reserved.map(|()| path.into()),
            }
        }
    }
}
