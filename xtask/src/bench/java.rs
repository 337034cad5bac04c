//! What recording costs a JVM, whose stacks get their Java frames.

use super::heap::DEFAULT;
use super::{Bench, measure, project_file, succeed, workloads};
use anyhow::Result;

pub fn run(bench: &Bench) -> Result<()> {
    let mut compile = bench.command(&["javac", "-d", "."]);
    succeed(compile.arg(project_file("xtask/workloads/Invoices.java")))?;
    // On one core the JVM would choose another collector, and compile at times that differ more.
    let workload = workloads::words("java -XX:+UseG1GC -Xbatch -Xmx256m Invoices 10000");
    println!("CPU time against the bare run, of a job that makes 10,000 Deflaters.\n");
    println!("| Recording | The program | With ptally's threads |");
    println!("|---|--:|--:|");
    for (name, wrapper) in [
        ("control", bench.command(&["env"])),
        ("default", bench.record(DEFAULT, "java.ptally")),
        ("cpu", bench.record("-q -e cpu --hz 999", "java.ptally")),
        ("exact", bench.record("-q --exact", "java.ptally")),
    ] {
        if bench.wants(name) {
            let (own, total) = measure::slowdown(bench, wrapper, &workload)?;
            println!("| {name} | {own:.3}x | {total:.3}x |");
        }
    }
    Ok(())
}
