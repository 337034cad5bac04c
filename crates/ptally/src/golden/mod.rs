//! What the commands print for the made-up runs of [`fixture`], against the files in `expected/`.
//! `UPDATE_EXPECT=1` rewrites those.

mod fixture;

use crate::{Cli, Command, failure};
use clap::Parser;
use expect_test::expect_file;
use std::fs;
use std::path::Path;
use std::process::ExitCode;
use tempfile::TempDir;

/// What `ptally WORDS` prints, or its error. A word with a suffix names a file in `folder`.
fn run(folder: &Path, words: &str) -> String {
    let folder = format!("{}/", folder.display());
    let argument = |word: &str| match [".ptally", ".json", ".txt"]
        .iter()
        .any(|end| word.ends_with(end))
    {
        true => folder.clone() + word,
        false => word.to_owned(),
    };
    let arguments = ["ptally"].into_iter().chain(words.split(' ')).map(argument);
    let mut out = Vec::new();
    let outcome = match Cli::try_parse_from(arguments).unwrap().command {
        Command::Explain(args) => args.run(&mut out),
        Command::Map(args) => args.run(&mut out),
        Command::Report(args) => args.run(&mut out),
        Command::Sql(args) => args.run(&mut out),
        Command::Export(args) => args.run(&mut out),
        Command::Diff(args) => args.run(&mut out),
        Command::Watch(args) => args.run().map(drop),
        Command::Check(args) => args.check(&mut out).map(|code| {
            let code = (0..=2).find(|&known| ExitCode::from(known) == code);
            out.extend(format!("(exit {})\n", code.unwrap()).bytes());
        }),
        _ => panic!("`{words}` makes no report"),
    };
    let error = outcome.err().map(|error| failure::describe(&error));
    (String::from_utf8(out).unwrap() + &error.unwrap_or_default()).replace(&folder, "")
}

fn files() -> TempDir {
    let folder = TempDir::new().unwrap();
    let path = |name| folder.path().join(name);
    for (name, leak) in [("steady.ptally", 0), ("leaky.ptally", 1)] {
        crate::output::write_recording(&path(name), false, &fixture::server(leak)).unwrap();
    }
    let json = run(folder.path(), "explain steady.ptally --json");
    fs::write(path("steady.json"), json).unwrap();
    folder
}

fn check(name: &str, commands: &[&str]) {
    let folder = files();
    let section = |words: &&str| format!("$ ptally {words}\n{}", run(folder.path(), words));
    let sections: Vec<_> = commands.iter().map(section).collect();
    expect_file![format!("expected/{name}.txt")].assert_eq(&sections.join("\n"));
}

#[test]
fn explain() {
    check(
        "explain",
        &[
            "explain leaky.ptally",
            "explain leaky.ptally --at 2s --brief",
            "explain steady.json --all",
            "explain steady.json --at peak",
        ],
    );
}

#[test]
fn map() {
    check(
        "map",
        &[
            "map leaky.ptally",
            "map leaky.ptally --no-fold",
            "map leaky.ptally --address 0x401234",
            "map leaky.ptally --address 0x10",
            "map steady.json",
        ],
    );
}

#[test]
fn report() {
    check(
        "report",
        &[
            "report leaky.ptally",
            "report leaky.ptally --all --top 2",
            "report leaky.ptally --metric allocated",
            "export leaky.ptally --format folded --metric peak",
            "report steady.json",
        ],
    );
}

#[test]
fn diff() {
    check(
        "diff",
        &[
            "diff steady.ptally leaky.ptally",
            "diff leaky.ptally --from 2s --to 8s --metric live,syscall-time",
            "diff steady.json leaky.ptally --all",
            "diff leaky.ptally --to 1h",
        ],
    );
}

#[test]
fn budgets() {
    check(
        "check",
        &[
            "check steady.ptally --max rss=80M heap/live=50M peak-heap=50M",
            "check leaky.ptally --max rss=80M --baseline steady.ptally --max-growth live=10% stacks=0",
            "check steady.json --max files=20M peak-heap=1G",
            "check steady.json --max heep=1G",
        ],
    );
}

#[test]
fn every_command_has_the_same_error_for_a_bad_file() {
    let folder = files();
    let path = |name| folder.path().join(name);
    let recording = fs::read(path("leaky.ptally")).unwrap();
    fs::write(path("cut.ptally"), &recording[..4096]).unwrap();
    fs::write(
        path("cut.json"),
        &fs::read(path("steady.json")).unwrap()[..200],
    )
    .unwrap();
    fs::write(path("prose.txt"), "Dear diary\n").unwrap();
    fs::write(path("empty.ptally"), "").unwrap();
    let mut errors = String::new();
    for file in [
        "cut.ptally",
        "empty.ptally",
        "missing.ptally",
        "cut.json",
        "prose.txt",
        "missing.txt",
    ] {
        let error = run(folder.path(), &format!("explain {file}"));
        for words in [
            "map @",
            "report @",
            "sql @ SELECT(1)",
            "export @ --format folded",
            "diff @ leaky.ptally",
            "check @ --max rss=1G",
            "watch @",
        ] {
            assert_eq!(
                run(folder.path(), &words.replace('@', file)),
                error,
                "{words}"
            );
        }
        // How long a recording is depends on its schema.
        errors += &error.replace(&recording.len().to_string(), "N");
    }
    expect_file!["expected/errors.txt"].assert_eq(&errors);
}

#[test]
fn the_help_tells_what_each_command_is_for() {
    for command in crate::described_cli().get_subcommands() {
        assert!(command.get_about().is_some(), "{}", command.get_name());
    }
}
