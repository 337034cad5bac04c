//! The examples of the README and of docs/, taken from those pages and run; and the built-in help.
#![cfg(all(target_os = "linux", target_arch = "x86_64"))]

mod commands;
mod help;
mod sessions;
mod snippets;
#[path = "../support/mod.rs"]
mod support;

use std::path::PathBuf;
use std::process::Command;
use support::{PTALLY, Scratch, in_project};

/// The kinds of fenced block that the tests here run, and `text`, which is only for show.
const LANGUAGES: [&str; 8] = [
    "sh", "console", "c", "rust", "rules", "ini", "promql", "text",
];

struct Page {
    path: PathBuf,
    text: String,
}

impl Page {
    fn all() -> Vec<Self> {
        let docs = std::fs::read_dir(in_project("docs")).unwrap();
        let paths = docs
            .map(|entry| entry.unwrap().path())
            .chain([in_project("README.md")]);
        let read = |path| Self {
            text: std::fs::read_to_string(&path).unwrap(),
            path,
        };
        paths
            .filter(|path| path.extension().is_some_and(|ending| ending == "md"))
            .map(read)
            .collect()
    }

    /// The language and the text of each fenced block.
    fn fenced(&self) -> impl Iterator<Item = (&str, &str)> {
        let blocks = self.text.split("\n```").skip(1).step_by(2);
        blocks.map(|block| block.split_once('\n').unwrap())
    }

    /// Its blocks in `language`, joined.
    fn code(&self, language: &str) -> String {
        let blocks = self.fenced().filter(|&(own, _)| own == language);
        blocks.map(|(_, text)| format!("{text}\n")).collect()
    }
}

/// Each page that has code in `language`, with that code. There is at least one.
fn pages_with(language: &str) -> Vec<(Page, String)> {
    let mut pages: Vec<_> = Page::all()
        .into_iter()
        .map(|page| (page.code(language), page))
        .map(|(code, page)| (page, code))
        .collect();
    pages.retain(|(_, code)| !code.is_empty());
    assert!(!pages.is_empty(), "no page has a block of {language}");
    pages
}

/// Runs `script` until a command fails, with ptally on the PATH and stderr joined to stdout.
fn shell(scratch: &Scratch, script: &str) -> Command {
    let folder = std::path::Path::new(PTALLY).parent().unwrap().display();
    let script = format!("exec 2>&1; PATH='{folder}':$PATH\n{script}");
    scratch.command("bash", &["-eo", "pipefail", "-c", &script])
}

fn ptally(scratch: &Scratch, line: &str) -> Command {
    scratch.ptally(&line.split(' ').collect::<Vec<_>>())
}

#[test]
fn no_block_is_of_a_kind_that_goes_untried() {
    for page in Page::all() {
        for (language, text) in page.fenced() {
            assert!(
                LANGUAGES.contains(&language),
                "{}:\n{text}",
                page.path.display()
            );
        }
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let title = heading.trim_start_matches('#').trim().to_lowercase();
        title
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    for page in Page::all() {
        let links = page
            .text
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() {
                page.path.clone()
            } else {
                page.path.with_file_name(file)
            };
            let has_heading = || {
                let text = std::fs::read_to_string(&target).unwrap();
                text.lines()
                    .any(|line| line.starts_with('#') && anchor(line) == heading)
            };
            assert!(
                target.exists() && (heading.is_empty() || has_heading()),
                "{}: {link}",
                page.path.display()
            );
        }
    }
}

#[test]
fn the_architecture_page_names_each_crate_and_only_paths_that_exist() {
    let page = std::fs::read_to_string(in_project("docs/architecture.md")).unwrap();
    for entry in std::fs::read_dir(in_project("crates")).unwrap() {
        let name = entry.unwrap().file_name();
        assert!(
            page.contains(&format!("| `{}` |", name.display())),
            "{name:?}"
        );
    }
    // A path there is CRATE/PATH, for crates/CRATE/src/PATH.
    let paths = page
        .split('`')
        .skip(1)
        .step_by(2)
        .filter_map(|code| code.split_once('/'));
    for (name, rest) in
        paths.filter(|(name, _)| in_project("crates").join(name).join("src").exists())
    {
        assert!(
            in_project(&format!("crates/{name}/src/{rest}")).exists(),
            "{name}/{rest}"
        );
    }
}
