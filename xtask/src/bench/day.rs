//! The size of a day's recording, and the time to report on it.
//!
//! The stacks and the ledger come from a real recording of the C++ compiler. A day of a busy
//! service is made up over them, and goes through the recorder's own writer and thinning. Only its
//! end is written snapshot by snapshot, since thinning would have merged the rest long before.

use super::heap::EXACT;
use super::{Bench, measure, workloads};
use anyhow::{Context, Result, ensure};
use ptally_ledger::SiteId;
use ptally_store::{
    At, Batch, Blocks, Filter, HeapChange, Ledger, Metric, MetricChange, PerfSample, Process,
    Reason, Recording, Value, Writer, key,
};
use std::time::{Duration, Instant};

const SECOND: u64 = 1_000_000_000;
const DAY: u64 = 86_400 * SECOND;
/// The time between snapshots, and between ledgers, once a recording is some minutes old.
const PERIOD: u64 = SECOND / 10 * 8;
const LEDGER_PERIOD: u64 = 10 * SECOND;
/// Each period has this many heap samples, and CPU samples of two busy threads.
const HEAP_SAMPLES: usize = 290;
const CPU_SAMPLES: u64 = 2 * 99 * PERIOD / SECOND;
/// The length of that end, and of the snapshots before it.
const STRETCH: u64 = 600 * SECOND;
/// The writer would drop CPU samples that are older than this.
const SAMPLES_KEPT: u64 = 2600 * SECOND;
const STACKS_IN_LEDGER: usize = 3000;
const INTERVAL: i64 = 32 << 10;

pub fn run(bench: &Bench) -> Result<()> {
    let compile = workloads::all(bench)?
        .into_iter()
        .find(|(name, _)| *name == "cc1plus");
    let (_, compile) = compile.context("no compiler among the workloads")?;
    measure::run(bench.record(EXACT, "real.ptally").args(compile))?;
    let real = Recording::open(&bench.path("real.ptally"))?;
    let (allocated, largest, writing) = write_day(bench, &real)?;
    let share = writing.as_nanos() as f64 / STRETCH as f64 * 100.0;

    let day = Recording::open(&bench.path("day.ptally"))?;
    let stacks = day.by_stack(Metric::Allocated, &Filter::default())?;
    let total: i64 = stacks.iter().map(|(_, amount)| amount.value).sum();
    ensure!(total == allocated, "{allocated} bytes became {total}");
    let report = [
        bench.ptally.as_os_str(),
        "report".as_ref(),
        "day.ptally".as_ref(),
    ];
    let cost = measure::best_of(bench.runs, 1, |_| bench.command(&report))?[0];
    println!("| Stacks | Snapshots kept | Largest size on disk | Writing, of one core | Report |");
    println!("|--:|--:|--:|--:|--:|");
    println!(
        "| {} | {} | {:.0} MB | {share:.2}% | {:.2} s, {:.0} MiB |",
        stacks.len(),
        day.snapshots()?.len(),
        largest / 1e6,
        cost.wall,
        cost.peak_mib
    );
    Ok(())
}

/// Returns the bytes that were allocated, the most that the file and its log ever took, and the
/// time that it took to write the last [`STRETCH`].
fn write_day(bench: &Bench, real: &Recording) -> Result<(i64, f64, Duration)> {
    let path = bench.path("day.ptally");
    Writer::reserve(&path, true)?;
    let mut writer = Writer::start(&path)?;
    let (process, last) = real.find_ledger(None, At::End)?;
    let mut explanation = real.explanation(last.id)?;
    explanation.stacks.truncate(STACKS_IN_LEDGER);
    writer.write(&beginning(real, &process)?)?;

    let sites = real.sites()?.all();
    let mut noise = 1_u64;
    // Some stacks are always busy, and the others seldom.
    let mut draw_site = || {
        noise = noise
            .wrapping_mul(6_364_136_223_846_793_005)
            .wrapping_add(1);
        let uniform = (noise >> 11) as f64 / (1_u64 << 53) as f64;
        (uniform.powi(4) * sites.len() as f64) as usize
    };
    let (mut allocated, mut largest, mut writing) = (0, 0.0, Duration::ZERO);
    // By site, since the last snapshot: heap samples, those that were freed, and CPU samples.
    let (mut sums, mut batch) = (vec![[0; 3]; sites.len()], Batch::default());
    let mut written = 0;
    for (count, ts) in (1_usize..).zip((PERIOD..=DAY).step_by(PERIOD as usize)) {
        for _ in 0..HEAP_SAMPLES {
            let [made, freed, _] = &mut sums[draw_site()];
            // A stack frees none or two, by turns.
            (*made, *freed) = (*made + 1, *freed + 2 * i64::from(count.is_multiple_of(2)));
        }
        for sample in 0..CPU_SAMPLES {
            let index = draw_site();
            sums[index][2] += 1;
            batch
                .perf_samples
                .extend((DAY - ts < SAMPLES_KEPT).then(|| PerfSample {
                    ts: ts - sample * PERIOD / CPU_SAMPLES,
                    utid: sites[index].utid,
                    callsite: sites[index].callsite,
                    ..PerfSample::default()
                }));
        }
        let is_late = DAY - ts < STRETCH;
        if !is_late && ts != PERIOD && ts % STRETCH != 0 {
            continue;
        }
        batch.snapshots.push(ts);
        batch.metadata.push((key::END, Value::Number(ts)));
        for (site, sums) in sites.iter().zip(&mut sums) {
            let ([made, freed, value], site) = (std::mem::take(sums), site.id);
            allocated += made * INTERVAL;
            (batch.heap_changes).extend((made > 0).then(|| change(ts, site, made, freed)));
            batch
                .metric_changes
                .extend((value > 0).then_some(MetricChange {
                    ts,
                    site,
                    metric: Metric::Cpu,
                    value,
                }));
        }
        batch
            .ledgers
            .extend((ts % LEDGER_PERIOD < PERIOD).then(|| Ledger {
                upid: process.upid,
                ts,
                reason: Reason::Periodic,
                explanation: explanation.clone(),
            }));
        let started = Instant::now();
        writer.write(&std::mem::take(&mut batch))?;
        written += 1;
        if written % Writer::WRITES_BETWEEN_THINNINGS == 0 {
            writer.thin(true)?;
        }
        writing += started.elapsed() * u32::from(is_late);
        let on_disk = bench.file_bytes("day.ptally")? + bench.file_bytes("day.ptally-wal")?;
        largest = on_disk.max(largest);
    }
    writer.finish()?;
    Ok((allocated, largest, writing))
}

/// The real recording's subjects, at time 0.
fn beginning(real: &Recording, process: &Process) -> Result<Batch> {
    let table = real.stack_table()?;
    let numbers = [
        (key::START, 0),
        (key::INTERVAL, INTERVAL as u64),
        (key::HEAP_PEAK, PERIOD),
        (key::CPU_PERIOD, SECOND / 99),
    ];
    let texts = [
        (key::COMMAND, "a simulated day"),
        (key::EVENTS, "heap,cpu"),
        (key::CPU_ENGINE, "perf"),
    ];
    let numbers = numbers.map(|(key, number)| (key, Value::Number(number)));
    let texts = texts.map(|(key, text)| (key, Value::Text(text.to_owned())));
    Ok(Batch {
        metadata: numbers.into_iter().chain(texts).collect(),
        processes: vec![Process {
            start_ts: 0,
            end_ts: None,
            ..process.clone()
        }],
        threads: real.threads()?,
        mappings: real.mappings()?,
        frames: table.frames,
        callsites: table.callsites,
        sites: real.sites()?.all().to_vec(),
        ..Batch::default()
    })
}

fn change(ts: u64, site: SiteId, samples: i64, freed: i64) -> HeapChange {
    let blocks = |samples: i64| Blocks {
        size: samples * INTERVAL,
        count: samples * INTERVAL / 200,
        variance: (samples * INTERVAL * INTERVAL) as f64 * 0.994,
    };
    HeapChange {
        ts,
        site,
        allocated: blocks(samples),
        freed: blocks(freed),
        ended: Blocks::default(),
        samples: samples as u64,
    }
}
