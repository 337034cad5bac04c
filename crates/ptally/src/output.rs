//! Where a command's result goes: stdout, or a file that appears whole or not at all.

use anyhow::{Context, Result, bail};
use ptally_store::Recording;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::Path;

/// Lets `fill` write to `path`, or to `stdout` if there is none or it is `-`.
///
/// An existing file is replaced only with `force`, and a recording never.
pub fn write(
    path: Option<&Path>,
    force: bool,
    stdout: &mut dyn Write,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    let Some(path) = path.filter(|path| *path != Path::new("-")) else {
        return fill(stdout);
    };
    let cannot_write = || format!("cannot write {}", path.display());
    let write_to = |file: File| {
        let mut out = BufWriter::with_capacity(1 << 16, file);
        fill(&mut out)?;
        out.flush().with_context(cannot_write)
    };
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => {
            return write_to(
                File::options()
                    .write(true)
                    .open(path)
                    .with_context(cannot_write)?,
            );
        }
        Ok(_) if Recording::is_database(path) => bail!(
            "{} is a recording, which this would destroy\nhelp: choose another name",
            path.display()
        ),
        Ok(found) if found.len() > 0 && !force => bail!(
            "{} exists\nhelp: choose another name, or pass --force to replace it",
            path.display()
        ),
        _ => {}
    }
    // Through a link, such as /dev/stdout, it is the file behind it that gets replaced.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let partial = target.with_added_extension(format!("{}.partial", std::process::id()));
    let file = File::create_new(&partial).with_context(cannot_write)?;
    let written =
        write_to(file).and_then(|()| fs::rename(&partial, &target).with_context(cannot_write));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written
}
