//! Where a recording goes.

use ptally_store::{Error, Writer};
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Where to write the recording; FOLDER/ gets a fresh name there [default: ./]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace FILE if it exists
    #[arg(long)]
    force: bool,
}

impl Args {
    /// Creates the file, by default under the program's `name`.
    pub fn reserve(&self, name: &str) -> Result<PathBuf, Error> {
        let folder = match self.output.as_deref() {
            None => Path::new(""),
            Some(folder)
                if folder.as_os_str().as_encoded_bytes().ends_with(b"/") && folder.is_dir() =>
            {
                folder
            }
            Some(path) => return Writer::reserve(path, self.force).map(|()| path.to_owned()),
        };
        let name = name.replace(|c: char| !c.is_alphanumeric() && !"+-_.".contains(c), "_");
        let name = name.trim_start_matches(['-', '.']);
        let mut attempt = 1;
        loop {
            let path = folder.join(if attempt == 1 {
                format!("{name}.ptally")
            } else {
                format!("{name}.{attempt}.ptally")
            });
            match Writer::reserve(&path, false) {
                Err(Error::Exists(_) | Error::NotAFile(_)) => attempt += 1,
                reserved => return reserved.map(|()| path),
            }
        }
    }
}
