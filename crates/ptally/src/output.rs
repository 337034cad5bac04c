//! Where a command's result goes: stdout, or a file that appears whole or not at all.

use crate::failure;
use anyhow::{Context, Result, bail};
use ptally_store::Recording;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

/// The permissions of a file that tells of a program: its command line, paths and symbols.
pub const PRIVATE: u32 = 0o600;
/// The permissions of any other file.
pub const PUBLIC: u32 = 0o666;

/// Lets `fill` write to `path`, or to `stdout` if there is none or it is `-`.
///
/// An existing file is replaced only with `force`, and a recording never. Like a recording, the
/// file is readable by its owner only.
pub fn write(
    path: Option<&Path>,
    force: bool,
    stdout: &mut dyn Write,
    fill: impl FnOnce(&mut dyn Write) -> Result<()>,
) -> Result<()> {
    write_with_mode(PRIVATE, path, force, stdout, fill)
}

/// Fails if writing to `path` would destroy a recording, or without `force` anything.
/// Devices, pipes and empty files have nothing to lose.
pub fn check_replaceable(path: &Path, force: bool) -> Result<()> {
    match fs::metadata(path) {
        Ok(_) if Recording::is_database(path) => bail!(
            "{} is a recording, which this would destroy\nhelp: choose another name",
            path.display()
        ),
        Ok(found) if found.is_file() && found.len() > 0 && !force => bail!(
            "{} exists\nhelp: choose another name, or pass --force to replace it",
            path.display()
        ),
        _ => Ok(()),
    }
}

/// As [`write`], with the permissions `mode`, less the umask.
pub fn write_with_mode(
    mode: u32,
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
        fill(&mut out).map_err(|error| match failure::io_kind(&error) {
            Some(_) => error.context(cannot_write()),
            None => error,
        })?;
        out.flush().with_context(cannot_write)
    };
    if fs::metadata(path).is_ok_and(|found| !found.is_file()) {
        let device = File::options().write(true).open(path);
        return write_to(device.with_context(cannot_write)?);
    }
    check_replaceable(path, force)?;
    // Through a link, such as /dev/stdout, it is the file behind it that gets replaced.
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let partial = target.with_added_extension(format!("{}.partial", std::process::id()));
    let file = File::options()
        .write(true)
        .create_new(true)
        .mode(mode)
        .open(&partial)
        .with_context(cannot_write)?;
    let written =
        write_to(file).and_then(|()| fs::rename(&partial, &target).with_context(cannot_write));
    if written.is_err() {
        let _ = fs::remove_file(&partial);
    }
    written
}
