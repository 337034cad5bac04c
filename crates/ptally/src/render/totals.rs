//! The totals of a recording, as text.

use anyhow::Result;
use ptally_analysis::Source;
use ptally_analysis::coverage::{Coverage, whose};
use ptally_base::printable;
use ptally_base::units::{count, elapsed, size};
use ptally_store::{Amount, At, Error, Filter, Metric, Process, Recording, key};
use std::io::Write;

/// Writes how the command ended, and its totals. The short form has only the main ones.
pub fn write(out: &mut dyn Write, source: &Source, is_short: bool) -> Result<()> {
    let (recording, coverage) = (source.require_recording()?, &source.coverage);
    let processes = recording.select(source.process.as_deref())?;
    let filter = Filter {
        process: source.process.clone(),
        at: At::End,
    };
    let total = |metric| match recording.total(metric, &filter) {
        Err(Error::Absent(_)) => Ok(None),
        total => total.map(Some),
    };
    write_headline(out, recording, &processes)?;
    // Where the hooks missed much, their figures are not called the heap's.
    let is_partial = coverage.major_heap_gaps().next().is_some();
    if !is_short {
        write_peak_rss(out, coverage)?;
    }
    if let (Some(peak), Some(live), Some(allocated)) = (
        total(Metric::Peak)?,
        total(Metric::Live)?,
        total(Metric::Allocated)?,
    ) && !(is_short && is_partial)
    {
        let peak_ts = match (&source.process, &processes[..]) {
            (None, _) => recording.number(key::HEAP_PEAK)?,
            (_, [only]) => only.heap_peak_ts,
            _ => None,
        };
        let amounts = [peak, live, allocated];
        let is_over_rss = coverage.exceeds_rss(&processes, peak);
        write_heap(
            out,
            recording,
            peak_ts,
            [is_partial, is_short, is_over_rss],
            amounts,
        )?;
    }
    if let (Some(calls), Some(engine)) = (
        total(Metric::Syscalls)?,
        recording.text(key::SYSCALL_ENGINE)?,
    ) {
        let (calls, engine) = (count(calls.value.unsigned_abs()), printable(&engine));
        writeln!(out, "  syscalls    {calls:>10}  seen with {engine}")?;
    }
    match total(Metric::Cpu)? {
        Some(samples) => write_cpu(out, recording, samples, source, is_short),
        None => Ok(()),
    }
}

fn write_peak_rss(out: &mut dyn Write, coverage: &Coverage) -> Result<()> {
    let Some(peak) = &coverage.peak_rss else {
        return Ok(());
    };
    Ok(writeln!(
        out,
        "  peak RSS    {:>10}  {}in {}",
        size(peak.bytes),
        if peak.at_most.is_none() {
            "or more, "
        } else {
            ""
        },
        printable(&whose(peak.process.as_ref()))
    )?)
}

fn write_headline(out: &mut dyn Write, recording: &Recording, processes: &[Process]) -> Result<()> {
    const LONGEST_COMMAND: usize = 100;
    let mut command = recording.text(key::COMMAND)?.unwrap_or_default();
    if let Some((cut, _)) = command.char_indices().nth(LONGEST_COMMAND) {
        command.replace_range(cut.., "…");
    }
    let length = elapsed(recording.start()?, recording.number(key::END)?.unwrap_or(0));
    let outcome = recording.text(key::OUTCOME)?.map_or_else(
        || "recorded for".to_owned(),
        |outcome| format!("{outcome} after"),
    );
    let images = if processes.len() > 1 {
        format!(", in {} process images", count(processes.len() as u64))
    } else {
        String::new()
    };
    Ok(writeln!(
        out,
        "\n{}: {} {length}{images}",
        printable(&command),
        printable(&outcome)
    )?)
}

fn write_heap(
    out: &mut dyn Write,
    recording: &Recording,
    peak_ts: Option<u64>,
    [is_partial, is_short, is_over_rss]: [bool; 3],
    [peak, live, allocated]: [Amount; 3],
) -> Result<()> {
    let interval = recording.number(key::INTERVAL)?.unwrap_or(0);
    let start = recording.start()?;
    let mut when = peak_ts.map_or(String::new(), |ts| format!(", at {}", elapsed(start, ts)));
    if is_over_rss {
        when += " (requested, and not all resident)";
    }
    if is_partial {
        writeln!(out, "  Only as far as the hooks saw:")?;
    }
    let peak_name = if is_partial {
        "their peak"
    } else {
        "peak heap"
    };
    let rows = [
        (peak_name, peak, when.as_str()),
        ("live at end", live, ""),
        ("allocated", allocated, ""),
    ];
    for (name, amount, remark) in rows.into_iter().take(if is_short { 2 } else { 3 }) {
        let (error, about) = if interval == 0 {
            (String::new(), "")
        } else {
            (format!(" ± {:<9}", size(amount.standard_error())), "about ")
        };
        let [bytes, blocks] = [amount.value, amount.count].map(|number| number.max(0) as u64);
        writeln!(
            out,
            "  {name:<11} {:>10}{error}  in {about}{} blocks{remark}",
            size(bytes),
            count(blocks)
        )?;
    }
    match interval {
        0 => Ok(()),
        _ if allocated.count == 0 => Ok(writeln!(
            out,
            "  No allocation was sampled, one in {} being taken; --exact sees them all.",
            size(interval)
        )?),
        _ if is_short => Ok(()),
        _ => Ok(writeln!(
            out,
            "  (estimated from a sample every {}; ± is one standard error)",
            size(interval)
        )?),
    }
}

fn write_cpu(
    out: &mut dyn Write,
    recording: &Recording,
    samples: Amount,
    source: &Source,
    is_short: bool,
) -> Result<()> {
    let (Some(period), Some(engine)) = (
        recording.number(key::CPU_PERIOD)?,
        recording.text(key::CPU_ENGINE)?,
    ) else {
        return Ok(());
    };
    let samples = samples.value.max(0) as u64;
    let time = elapsed(0, samples.saturating_mul(period));
    if samples > 0 || !is_short {
        let (samples, engine) = (count(samples), printable(&engine));
        writeln!(
            out,
            "  CPU time    {time:>10}  in {samples} samples, taken with {engine}"
        )?;
    }
    // Only the whole recording has this figure.
    if let (Some(in_kernel), None) = (
        recording.number(key::CPU_KERNEL_UNSAMPLED)?,
        &source.process,
    ) {
        let time = elapsed(0, in_kernel);
        writeln!(
            out,
            "  in kernel   {time:>10}  more, which this user may not sample; `ptally doctor` has the fix"
        )?;
    }
    Ok(())
}
