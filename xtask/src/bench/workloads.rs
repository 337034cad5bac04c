//! The programs that are recorded.

use super::{Bench, project_file, succeed};
use anyhow::Result;

pub fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

/// Builds them, and gives each one's name and command.
pub fn all(bench: &Bench) -> Result<Vec<(&'static str, Vec<String>)>> {
    for source in ["churn.c", "index.cpp"] {
        bench.compile(source)?;
    }
    for input in ["records.py", "messages.js", "orders.sql", "heavy.cpp"] {
        std::fs::copy(
            project_file("xtask/workloads").join(input),
            bench.path(input),
        )?;
    }
    // heaptrack follows no children, so the compiler proper is run directly.
    succeed(&mut bench.command(&words("c++ -std=c++17 -E heavy.cpp -o heavy.ii")))?;
    let answer = |question| {
        Ok::<_, anyhow::Error>(
            String::from_utf8(bench.command(question).output()?.stdout)?
                .trim()
                .to_owned(),
        )
    };
    let compiler = answer(&["c++", "-print-prog-name=cc1plus"][..])?;
    let python = answer(&["python3", "-c", "import sys; print(sys.executable)"])?;
    let node = answer(&["node", "-p", "process.execPath"])?;
    Ok(vec![
        ("churn", words("./churn 1")),
        ("churn-2-threads", words("./churn 2")),
        ("index", words("./index")),
        ("python", vec![python, "records.py".to_owned()]),
        ("node", vec![node, "messages.js".to_owned()]),
        (
            "sqlite",
            vec![
                "sqlite3".to_owned(),
                ":memory:".to_owned(),
                ".read orders.sql".to_owned(),
            ],
        ),
        (
            "cc1plus",
            [
                vec![compiler],
                words("-quiet -fpreprocessed -std=c++17 -O1 heavy.ii -o /dev/null"),
            ]
            .concat(),
        ),
    ])
}

/// The command for `times` as much work, if the workload `name` can do that.
pub fn repeated(name: &str, mut command: Vec<String>, times: usize) -> Option<Vec<String>> {
    match name {
        "churn" | "index" | "python" | "node" => command.push(times.to_string()),
        "sqlite" => command.extend(vec![command.last()?.clone(); times - 1]),
        _ => return None,
    }
    Some(command)
}
