//! What a process calls itself: its arguments, or the title that it wrote over them.

use crate::secrets::Masker;
use ptally_process::Pid;
use std::path::Path;

/// Linux keeps so much of the name of a thread.
pub const SHORT_NAME_BYTES: usize = 15;

/// The arguments of `pid` without their secrets, with a NUL between each two.
fn arguments_of(pid: Pid, masker: &mut Masker) -> Option<String> {
    let arguments = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    let arguments = String::from_utf8_lossy(&arguments);
    masker.learn_environment_of(pid);
    Some(masker.mask(arguments.trim_end_matches(['\0', ' '])))
}

/// The title of `pid` without its secrets and its program's folder, if the system tells it.
pub fn of(pid: Pid, masker: &mut Masker) -> Option<String> {
    let masked = arguments_of(pid, masker)?;
    let words: Vec<_> = masked.split('\0').filter(|word| !word.is_empty()).collect();
    let (first, rest) = words.split_first()?;
    Some([&[without_folder(first)], rest].concat().join(" "))
}

/// The name in `arguments`, which have a NUL between each two. Some programs rewrite them into one.
pub fn name_in(arguments: &str) -> &str {
    let first = arguments.split('\0').next().unwrap_or_default();
    without_folder(first.split(" -").next().unwrap_or_default())
}

/// The name of `pid`, if that fits the kernel's `short` one.
pub fn whole_name(pid: Pid, short: &str, masker: &mut Masker) -> Option<String> {
    let arguments = arguments_of(pid, masker)?;
    let name = name_in(&arguments).trim_end();
    (!name.is_empty() && fits(name, short)).then(|| name.to_owned())
}

/// Whether `name` begins with `short`, or is a title of that program, as `php-fpm: pool www` is of
/// `php-fpm8.2`.
pub fn fits(name: &str, short: &str) -> bool {
    let title = name.split_once(": ").filter(|it| !it.0.is_empty());
    name.starts_with(short.trim_end())
        || title.is_some_and(|(program, _)| short.starts_with(program))
}

/// The program in a name, such as `nginx` in `nginx: worker process`.
pub fn program_in(name: &str) -> &str {
    name.split([':', ' ']).next().unwrap_or_default()
}

/// The name of a fork of `parent`. A worker is not what its parent's title says.
pub fn of_fork(parent: &str) -> &str {
    match parent.contains(": ") {
        true => program_in(parent),
        false => parent,
    }
}

/// A first argument without its program's folder. It may be a title with paths of its own, such as
/// `/usr/bin/redis-server unixsocket:/run/r.sock`.
fn without_folder(first: &str) -> &str {
    let program = match first.split_once(' ') {
        Some((word, _)) if !Path::new(first).is_file() => word,
        _ => first,
    };
    &first[program.rfind('/').map_or(0, |slash| slash + 1)..]
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_fork_has_its_own_title_and_not_its_parents() {
        assert_eq!(super::of_fork("nginx: master process"), "nginx");
        assert_eq!(super::of_fork("my tool"), "my tool");
        assert!(super::fits("php-fpm: pool www", "php-fpm8.2"));
        assert!(!super::fits("php-fpm: pool www", "sh"));
    }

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
