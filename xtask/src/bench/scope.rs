//! What entering and leaving a scope costs, with and without ptally.

use super::Bench;
use anyhow::{Result, ensure};

pub fn run(bench: &Bench) -> Result<()> {
    bench.compile("scopes.c")?;
    let ptally = bench.ptally.display().to_string();
    let record = [&ptally, "record", "-q", "--force", "-o", "scopes.ptally"];
    let rows = [
        ("absent", Vec::new()),
        ("sampled", record.to_vec()),
        ("exact", [&record[..], &["--exact"]].concat()),
    ];
    println!("| ptally | ns per scope |\n|---|---:|");
    for (name, mut words) in rows.into_iter().filter(|(name, _)| bench.wants(name)) {
        words.push("./scopes");
        let mut best = f64::MAX;
        for _ in 0..bench.runs {
            let ran = bench.command(&words).output()?;
            ensure!(ran.status.success(), "{words:?}: {}", ran.status);
            best = best.min(String::from_utf8(ran.stdout)?.trim().parse()?);
        }
        println!("| {name} | {best:.2} |");
    }
    Ok(())
}
