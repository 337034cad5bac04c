//! What a process calls itself: its arguments, or the title that it wrote over them.

use crate::secrets::Masker;
use ptally_process::Pid;
use std::path::Path;

/// The title of `pid` without its secrets and its program's folder, if the system tells it.
pub fn of(pid: Pid, masker: &mut Masker) -> Option<String> {
    let arguments = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let arguments = String::from_utf8_lossy(&arguments);
    masker.learn_environment_of(pid);
    let masked = masker.mask(arguments.trim_end_matches(['\0', ' ']));
    let words: Vec<_> = masked.split('\0').filter(|word| !word.is_empty()).collect();
    let (first, rest) = words.split_first()?;
    Some([&[without_folder(first)], rest].concat().join(" "))
}

/// A first argument without its program's folder. It may be a title with paths of its own, such as
/// `/usr/bin/redis-server unixsocket:/run/r.sock`.
pub fn without_folder(first: &str) -> &str {
    let program = match first.split_once(' ') {
        Some((word, _)) if !Path::new(first).is_file() => word,
        _ => first,
    };
    &first[program.rfind('/').map_or(0, |slash| slash + 1)..]
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_the_program_loses_its_folder() {
        for (first, short) in [
            ("/usr/bin/python3", "python3"),
            (
                "/bin/redis unixsocket:/run/r.sock",
                "redis unixsocket:/run/r.sock",
            ),
            (
                "nginx: master process /usr/sbin/nginx",
                "nginx: master process /usr/sbin/nginx",
            ),
        ] {
            assert_eq!(super::without_folder(first), short);
        }
    }
}
