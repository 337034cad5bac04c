//! Measures commands on a machine whose speed varies from one second to the next.

use super::Bench;
use anyhow::{Context, Result, ensure};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

/// What a run took, with all the processes that it waited for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Cost {
    /// Seconds from start to end.
    pub wall: f64,
    /// Seconds of user and system time.
    pub cpu: f64,
    /// The highest RSS of any one process, in MiB.
    pub peak_mib: f64,
}

/// Runs `command` with its output discarded. It must succeed.
pub fn run(command: &mut Command) -> Result<Cost> {
    let start = Instant::now();
    let spawned = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn();
    let pid = spawned
        .with_context(|| format!("cannot run {command:?}; scripts/setup installs the peers"))?
        .id();
    let mut status = 0;
    // SAFETY: all zeros is a valid `rusage`, and `wait4` only fills it and `status` in.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::wait4(pid as libc::pid_t, &mut status, 0, &mut usage);
        usage
    };
    ensure!(status == 0, "{command:?} failed with wait status {status}");
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    let cpu = seconds(usage.ru_utime) + seconds(usage.ru_stime);
    Ok(Cost {
        wall: start.elapsed().as_secs_f64(),
        cpu,
        peak_mib: usage.ru_maxrss as f64 / 1024.0,
    })
}

/// Runs each of `count` commands `runs` times, in turn, and gives each one's lowest figures.
pub fn best_of(
    runs: usize,
    count: usize,
    mut command: impl FnMut(usize) -> Command,
) -> Result<Vec<Cost>> {
    let mut best = vec![
        Cost {
            wall: f64::MAX,
            cpu: f64::MAX,
            peak_mib: f64::MAX
        };
        count
    ];
    for _ in 0..runs {
        for (index, best) in best.iter_mut().enumerate() {
            let cost = run(&mut command(index))?;
            *best = Cost {
                wall: best.wall.min(cost.wall),
                cpu: best.cpu.min(cost.cpu),
                peak_mib: best.peak_mib.min(cost.peak_mib),
            };
        }
    }
    Ok(best)
}

/// The middle one of `figures`, of which there must be some.
pub fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures[figures.len() / 2]
}

/// The 95% confidence interval of the [`median`], from the ranks alone.
pub fn median_interval(figures: impl Iterator<Item = f64>) -> (f64, f64) {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    let count = figures.len() as f64;
    let outside = (count / 2.0 - 0.98 * count.sqrt()) as usize;
    (figures[outside], figures[figures.len() - 1 - outside])
}

/// The most memory, in MiB, that `command` and its descendants hold together, as PSS.
pub fn tree_memory(command: &mut Command) -> Result<f64> {
    most_of_tree(command, &["Pss:"])
}

/// The same without the pages of files, which the kernel can drop.
pub fn tree_memory_without_files(command: &mut Command) -> Result<f64> {
    most_of_tree(command, &["Pss_Anon:", "Pss_Shmem:"])
}

fn most_of_tree(command: &mut Command, fields: &[&str]) -> Result<f64> {
    fn kib(pid: &str, fields: &[&str]) -> f64 {
        let read = |path: String| std::fs::read_to_string(path).unwrap_or_default();
        let size = |line: &str| {
            let value = fields.iter().find_map(|field| line.strip_prefix(field))?;
            value.trim_end_matches("kB").trim().parse::<f64>().ok()
        };
        let own: f64 = (read(format!("/proc/{pid}/smaps_rollup")).lines())
            .filter_map(size)
            .sum();
        let children = read(format!("/proc/{pid}/task/{pid}/children"));
        let children = children.split_whitespace().map(|child| kib(child, fields));
        own + children.sum::<f64>()
    }
    let mut child = command
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()?;
    let mut most = 0.0;
    while child.try_wait()?.is_none() {
        most = kib(&child.id().to_string(), fields).max(most);
        std::thread::sleep(Duration::from_millis(5));
    }
    Ok(most / 1024.0)
}

/// The median ratio of `wrapped`'s CPU time to `bare`'s, as [`side_by_side`] measures them.
pub fn cpu_ratio(runs: usize, wrapped: &Command, bare: &Command) -> Result<f64> {
    let pairs = side_by_side(runs, wrapped, bare)?;
    Ok(median(pairs.iter().map(|(wrapped, bare)| wrapped / bare)))
}

/// For each run, the CPU times of `wrapped` and of `bare`, with both running at once on one core.
///
/// They then meet the same noise, so a difference of one percent shows. Time spent waiting does
/// not, and the wall time must be measured too.
pub fn side_by_side(runs: usize, wrapped: &Command, bare: &Command) -> Result<Vec<(f64, f64)>> {
    let pinned = |command: &Command| {
        let mut pinned = Command::new("taskset");
        pinned
            .args(["--cpu-list", "0"])
            .arg(command.get_program())
            .args(command.get_args());
        pinned.envs(
            command
                .get_envs()
                .filter_map(|(name, value)| Some((name, value?))),
        );
        pinned.current_dir(command.get_current_dir().unwrap_or(".".as_ref()));
        pinned
    };
    let mut pairs = Vec::new();
    for _ in 0..runs {
        let (wrapped, bare) = std::thread::scope(|scope| {
            let other = scope.spawn(|| run(&mut pinned(wrapped)));
            let bare = run(&mut pinned(bare));
            (
                other.join().ok().context("a measuring thread panicked"),
                bare,
            )
        });
        pairs.push((wrapped??.cpu, bare?.cpu));
    }
    Ok(pairs)
}

/// `wrapper` around `workload`, whose own CPU time each run adds to the file `log`.
fn timed(bench: &Bench, mut wrapper: Command, workload: &[String], log: &str) -> Command {
    /// Runs its arguments, and appends their own CPU time to the file `$0`.
    const TIMED: &str = r#"TIMEFORMAT='%3U %3S'; { time "$@" >/dev/null 2>&1; } 2>>"$0""#;
    let _ = std::fs::remove_file(bench.path(log));
    wrapper.args(["bash", "-c", TIMED, log]).args(workload);
    wrapper
        .env("PYTHONMALLOC", "malloc")
        .env("PYTHONHASHSEED", "0");
    wrapper
}

/// The seconds of each run in the `log` of [`timed`].
fn seconds(bench: &Bench, log: &str) -> Result<Vec<f64>> {
    let text = std::fs::read_to_string(bench.path(log))?.replace(',', ".");
    let run = |line: &str| line.split(' ').map(|part| Ok(part.parse::<f64>()?)).sum();
    text.lines().map(run).collect()
}

/// The ratios of the program's own CPU time, and of all CPU time, under `wrapper`.
pub fn slowdown(bench: &Bench, wrapper: Command, workload: &[String]) -> Result<(f64, f64)> {
    let wrapped = timed(bench, wrapper, workload, "wrapped.log");
    let bare = timed(bench, bench.command(&["env"]), workload, "bare.log");
    let total = cpu_ratio(bench.runs, &wrapped, &bare)?;
    let runs = (seconds(bench, "wrapped.log")?.into_iter()).zip(seconds(bench, "bare.log")?);
    Ok((median(runs.map(|(wrapped, bare)| wrapped / bare)), total))
}

/// The CPU time of `wrapper` itself as a share of the program's, with no other run beside them.
pub fn wrappers_share(bench: &Bench, wrapper: Command, workload: &[String]) -> Result<f64> {
    let mut wrapped = timed(bench, wrapper, workload, "alone.log");
    let totals = (0..bench.runs).map(|_| Ok(run(&mut wrapped)?.cpu));
    let totals = totals.collect::<Result<Vec<_>>>()?;
    let runs = totals.into_iter().zip(seconds(bench, "alone.log")?);
    Ok(median(runs.map(|(all, own)| all / own - 1.0)))
}
