//! Runs the commands of docs/bigger-than-its-heap.md, and compares their output with the page's.

use crate::support::{PTALLY, Scratch, stdout_of};
use std::path::Path;

const END_OF_OUTPUT: &str = "-- end of output --";

/// Each command of the page, with the lines shown for it. `...` stands for lines left out.
fn commands(page: &str) -> Vec<(&str, Vec<&str>)> {
    let blocks = page
        .split("```console\n")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let mut commands: Vec<(&str, Vec<&str>)> = Vec::new();
    for line in blocks
        .flat_map(str::lines)
        .filter(|line| !matches!(line.trim(), "" | "..."))
    {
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
    let slack = if shown.contains("outside the heap") {
        3.0
    } else {
        0.25
    };
    let number = |word: &str| {
        word.trim_matches(['(', ')'])
            .replace(',', "")
            .parse::<f64>()
            .ok()
    };
    let are_alike = |(a, b): (&str, &str)| match (number(a), number(b)) {
        (Some(a), Some(b)) if a < MIB => (a - b).abs() <= (0.03 * a).max(slack),
        (Some(a), Some(b)) => (a - b).abs() <= (0.03 * a).max(slack * MIB),
        _ => a == b,
    };
    let (shown, printed) = (shown.split_whitespace(), printed.split_whitespace());
    shown.clone().count() == printed.clone().count() && shown.zip(printed).all(are_alike)
}

#[test]
fn the_guide_shows_what_its_commands_print() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("../..");
    let page = std::fs::read_to_string(root.join("docs/bigger-than-its-heap.md")).unwrap();
    let commands = commands(&page);
    assert!(commands.len() > 5);
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(root.join("examples"), scratch.path("examples")).unwrap();
    let mut script = format!(
        "exec 2>&1; PATH='{}':$PATH\n",
        Path::new(PTALLY).parent().unwrap().display()
    );
    script.extend(
        commands
            .iter()
            .map(|(command, _)| format!("{command}\necho '{END_OF_OUTPUT}'\n")),
    );
    let outputs = stdout_of(&mut scratch.command("bash", &["-ec", &script]));
    for ((command, shown), output) in commands.iter().zip(outputs.split(END_OF_OUTPUT)) {
        let mut printed = output.lines();
        for line in shown {
            assert!(
                printed.any(|p| is_like(line, p)),
                "`{command}` did not print\n{line}\nbut\n{output}"
            );
        }
    }
}
