//! Runs the commands of every `console` block, and compares their output with the page's.

use crate::support::{Scratch, in_project, output};
use crate::{pages_with, shell};

const END_OF_OUTPUT: &str = "-- end of output --";

/// Each command of `session`, with the lines shown for it. `...` stands for lines left out, and
/// without it the output must be whole.
fn commands(session: &str) -> Vec<(&str, Vec<&str>)> {
    let mut commands: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in session.lines().filter(|line| !line.is_empty()) {
        match line.strip_prefix("$ ") {
            Some(command) => commands.push((command, Vec::new())),
            None => commands.last_mut().unwrap().1.push(line),
        }
    }
    commands
}

/// Words must be equal, and numbers close: RSS varies with the system's libraries.
fn is_like(shown: &str, printed: &str) -> bool {
    const MIB: f64 = (1 << 20) as f64;
    let slack = if shown.contains("outside the heap") || shown.contains(" smaller)") {
        3.0
    } else {
        0.25
    };
    let number = |word: &str| {
        word.trim_matches(['(', ')', '%', ':'])
            .replace(',', "")
            .parse::<f64>()
            .ok()
    };
    let are_alike = |(a, b): (&str, &str)| match (number(a), number(b)) {
        (Some(a), Some(b)) if a < MIB => (a - b).abs() <= (0.03 * a).max(slack),
        (Some(a), Some(b)) => (a - b).abs() <= (0.03 * a).max(slack * MIB),
        _ => a == b,
    };
    // A pid is any number, and a time any time. They end their lines.
    let before = |mark| Some((shown.split_once(mark)?.0, printed.split_once(mark)?.0));
    let varying = ["(pid ", "status 0 after ", "blocks, at "];
    let (shown, printed) = varying
        .into_iter()
        .find_map(before)
        .unwrap_or((shown, printed));
    let (shown, printed) = (shown.split_whitespace(), printed.split_whitespace());
    shown.clone().count() == printed.clone().count() && shown.zip(printed).all(are_alike)
}

#[test]
fn the_pages_show_what_their_commands_print() {
    for (_, session) in pages_with("console") {
        let (commands, scratch) = (commands(&session), Scratch::new());
        std::os::unix::fs::symlink(in_project("examples"), scratch.path("examples")).unwrap();
        let step = |(command, _): &(&str, _)| format!("{command}\necho '{END_OF_OUTPUT}'\n");
        let ran = output(&mut shell(
            &scratch,
            &commands.iter().map(step).collect::<String>(),
        ));
        let outputs = String::from_utf8_lossy(&ran.stdout);
        assert!(ran.status.success(), "{outputs}");
        for ((command, shown), output) in commands.iter().zip(outputs.split(END_OF_OUTPUT)) {
            let mut printed = output.lines().filter(|line| !line.is_empty());
            let is_whole = shown.len() == printed.clone().count();
            assert!(
                is_whole || shown.contains(&"..."),
                "`{command}` printed\n{output}"
            );
            for line in shown.iter().filter(|line| **line != "...") {
                assert!(
                    printed.any(|p| is_like(line, p)),
                    "`{command}` did not print\n{line}\nbut\n{output}"
                );
            }
        }
    }
}
