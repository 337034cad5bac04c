//! Where a recording goes, and what of the command line goes into it.

use ptally_base::Diagnostic;
use ptally_os::secrets::Masker;
use ptally_store::{Error, Reservation};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// Where to write the recording; FOLDER/ gets a fresh name there [default: ./]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,

    /// Replace FILE if it is a recording, once the command has started
    #[arg(long)]
    force: bool,

    /// Store arguments whole, without masking what looks like a password or a token
    #[arg(long)]
    keep_secrets: bool,
}

/// A recording's file.
pub struct Output {
    /// As the user knows it.
    pub name: PathBuf,
    pub reservation: Reservation,
}

impl Args {
    pub fn masker(&self) -> Masker {
        match self.keep_secrets {
            true => Masker::off(),
            false => Masker::default(),
        }
    }

    /// Creates the file, by default under the program's `name`.
    pub fn reserve(&self, name: &str) -> Result<Output, Error> {
        let reserve = |name: PathBuf, replace| {
            Reservation::for_recording(&name, replace)
                .map(|reservation| Output { name, reservation })
        };
        let folder = match self.output.as_deref() {
            None => Path::new(""),
            Some(folder)
                if folder.as_os_str().as_encoded_bytes().ends_with(b"/") && folder.is_dir() =>
            {
                folder
            }
            Some(path) => return reserve(path.to_owned(), self.force),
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
            if path.symlink_metadata().is_err() {
                match reserve(path, false) {
                    Err(Error::Exists(_) | Error::InUse(_) | Error::NotReplaceable(_)) => {}
                    reserved => return reserved,
                }
            }
            attempt += 1;
        }
    }
}

impl Output {
    /// Settles which file stays, once the writer has ended as `written` says and the command by
    /// `status`. Returns whether there is a new recording under this name.
    pub fn close(
        &self,
        written: Result<(), Error>,
        status: Option<ExitStatus>,
    ) -> anyhow::Result<bool> {
        match written {
            Ok(()) => Ok(crate::program::settle(
                &self.reservation,
                &self.name,
                status,
            )),
            Err(error @ Error::Displaced { .. }) => {
                self.reservation.confirm();
                Err(error.into())
            }
            Err(Error::Damaged(_)) => {
                self.reservation.confirm();
                anyhow::bail!(
                    Diagnostic::new(format!(
                        "{} was overwritten while it was being recorded",
                        self.name.display()
                    ))
                    .help("give -o a file that the command does not write to")
                )
            }
            Err(error) => {
                let left = if self.reservation.path().exists() {
                    self.reservation.confirm();
                    "; the snapshots written so far are whole"
                } else {
                    self.reservation.undo();
                    ""
                };
                anyhow::bail!(
                    Diagnostic::new(format!("cannot write {}: {error}", self.name.display())).help(
                        format!("check that disk's free space, and `ulimit -a`{left}")
                    )
                )
            }
        }
    }
}
