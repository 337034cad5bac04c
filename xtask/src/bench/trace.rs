//! What tracing system calls costs, beside strace.

use super::{Bench, measure};
use anyhow::Result;

const CALLS: u32 = 100_000;
/// `strace -k` would take minutes for as many.
const CALLS_FOR_STRACE_STACKS: u32 = 1_000;

pub fn run(bench: &Bench) -> Result<()> {
    bench.compile("calls.c")?;
    let ptally = bench.ptally.to_string_lossy();
    let mut tracers = vec![
        ("strace", "-f -o /dev/null", CALLS),
        ("strace", "-f -k -o /dev/null", CALLS_FOR_STRACE_STACKS),
        ("ptally", "trace -o /dev/null", CALLS),
        ("ptally", "trace -k -o /dev/null", CALLS),
        ("ptally", "trace -k --seccomp -e %file -o /dev/null", CALLS),
        (
            "ptally",
            "record -q -e syscalls --force -o calls.ptally",
            CALLS,
        ),
        (
            "ptally",
            "record -q -e syscalls --syscall-engine ptrace --force -o calls.ptally",
            CALLS,
        ),
        // The control.
        ("env", "--", CALLS),
    ];
    let baseline = tracers[0];
    tracers.retain(|tracer| *tracer == baseline || bench.wants(tracer.1));
    let costs = measure::best_of(bench.runs, tracers.len(), |index| {
        let (program, flags, calls) = tracers[index];
        let mut command = bench.command(&[if program == "ptally" {
            &ptally
        } else {
            program
        }]);
        command
            .args(flags.split(' '))
            .arg("./calls")
            .arg(calls.to_string());
        command
    })?;
    println!(
        "| Tracer | µs a call, with start-up | Wall time to strace's | CPU time to strace's |"
    );
    println!("|---|--:|--:|--:|");
    for ((program, flags, calls), cost) in tracers.iter().zip(&costs) {
        let scale = f64::from(CALLS) / f64::from(*calls);
        let micros = cost.wall * 1e6 / f64::from(*calls);
        let (wall, cpu) = (
            cost.wall * scale / costs[0].wall,
            cost.cpu * scale / costs[0].cpu,
        );
        println!("| `{program} {flags}` | {micros:.1} | {wall:.2}x | {cpu:.2}x |");
    }
    Ok(())
}
