//! The live view. It redraws in place and changes no mode of the terminal, so there is nothing to
//! restore however ptally ends, and the last picture stays.

use crate::render::tree::mark;
use ptally_analysis::watch::{History, Poll, Series};
use ptally_base::printable;
use ptally_base::units::{Unit, change, duration, size};
use ptally_ledger::{Tree, path};
use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::time::Duration;

const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[K";
const ERASE_BELOW: &str = "\x1b[J";
const BOLD: &str = "\x1b[1m";
const YELLOW: &str = "\x1b[33m";
const PLAIN: &str = "\x1b[m";
const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];
/// The columns that the figures and a row's name need; the graph gets what is left.
const WIDTH_WITHOUT_GRAPH: usize = 68;
const FINDINGS_SHOWN: usize = 2;
/// A row that has gained this share of RSS since the start is coloured.
const NOTABLE_GROWTH_PERCENT: u64 = 2;
/// A row with less than this share of RSS, in size and in growth, is not shown apart.
const SMALLEST_PER_MILLE: u64 = 2;

/// A line and its style.
type Line = (&'static str, String);

pub fn draw(poll: &Poll, history: &History, period: Duration, url: Option<String>) -> String {
    let (width, height) = terminal_size::terminal_size().map_or((80, 24), |(width, height)| {
        (width.0.into(), height.0.into())
    });
    let graph_width = usize::saturating_sub(width, WIDTH_WITHOUT_GRAPH).clamp(8, 60);
    let mut lines = heading(poll, history, period, url);
    let columns = format!(
        "{:>10} {:>11} {:>11}  {:<graph_width$}  ROW",
        "RESIDENT", "CHANGE", "PER MINUTE", "HISTORY"
    );
    lines.extend([("", String::new()), (BOLD, columns)]);
    let footer = footer(poll);
    let room = usize::saturating_sub(height, lines.len() + footer.len() + 1);
    lines.extend(table(history, room, graph_width));
    lines.extend(footer);

    let has_colour = std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty());
    // At the first poll, what the screen held scrolls up instead of being overwritten.
    let mut frame = match history.is_new() {
        true => "\n".repeat(height) + HOME,
        false => HOME.to_owned(),
    };
    for (style, text) in lines.iter().take(height.saturating_sub(1)) {
        let text = fitted(&printable(text), width);
        frame += &match has_colour && !style.is_empty() {
            true => format!("{ERASE_LINE}{style}{text}{PLAIN}\n"),
            false => format!("{ERASE_LINE}{text}\n"),
        };
    }
    frame + ERASE_BELOW
}

fn fitted(text: &str, width: usize) -> String {
    match text.chars().count() > width {
        true => text
            .chars()
            .take(width.saturating_sub(1))
            .chain(['…'])
            .collect(),
        false => text.to_owned(),
    }
}

fn heading(poll: &Poll, history: &History, period: Duration, url: Option<String>) -> Vec<Line> {
    let ledger = &poll.ledger;
    let (length, period) = (duration(history.length()), duration(period));
    let title = format!(
        "{} (pid {}), watched for {length}, every {period}",
        ledger.name, ledger.pid
    );
    let mut figures = vec![
        format!("PSS {}", size(ledger.pss)),
        format!("swap {}", size(ledger.swapped)),
    ];
    figures.extend(
        ledger
            .peak_rss
            .map(|peak| format!("peak RSS {}", size(peak))),
    );
    if let Some(cgroup) = &ledger.cgroup {
        let limit = cgroup.limit.map(|limit| format!(" of {}", size(limit)));
        figures.push(format!(
            "cgroup {}{}",
            size(cgroup.charge),
            limit.unwrap_or_default()
        ));
        figures.extend(cgroup.ancestor.as_ref().map(|above| {
            let at_least = if above.is_out_of_view {
                "at least "
            } else {
                ""
            };
            let (usage, limit) = (size(above.usage), size(above.bytes));
            format!("enclosing cgroup {at_least}{usage} of {limit}")
        }));
    }
    let mut lines = vec![(BOLD, title), ("", figures.join(", "))];
    if let Some(group) = poll.group.as_ref().filter(|group| group.processes > 1) {
        let pss = size(group.pss);
        lines.push((
            "",
            format!(
                "one of {} processes, whose PSS is {pss} in all",
                group.processes
            ),
        ));
    }
    if let Some(group) = poll.group.as_ref().filter(|group| group.unreadable > 0) {
        let count = group.unreadable;
        lines.push((
            "",
            format!("{count} more may not be read, and are left out"),
        ));
    }
    lines.extend(url.map(|url| ("", format!("serving {url}"))));
    lines
}

fn footer(poll: &Poll) -> Vec<Line> {
    let mut lines = Vec::new();
    for finding in poll.ledger.findings.iter().take(FINDINGS_SHOWN) {
        lines.push((
            YELLOW,
            format!("{:>10}  {}", size(finding.bytes), finding.text),
        ));
        lines.push(("", format!("{:>10}  remedy: {}", "", finding.remedy)));
    }
    lines.extend(
        poll.ledger
            .notes
            .first()
            .map(|note| ("", format!("note: {note}"))),
    );
    if !lines.is_empty() {
        lines.insert(0, ("", String::new()));
    }
    lines
}

/// The paths of the `room` rows that are largest or have changed most, each with its parents.
fn choose(tree: &Tree, room: usize) -> BTreeSet<&str> {
    /// A change counts this many times a row's size, since change is what one watches for.
    const WEIGHT_OF_CHANGE: u64 = 8;
    let weight = |row: &Tree| {
        let [first, now] = row.resident;
        now.max(now.abs_diff(first) * WEIGHT_OF_CHANGE)
    };
    let least = tree.resident[1] / 1000 * SMALLEST_PER_MILLE;
    let mut rows: Vec<_> = tree
        .rows()
        .skip(1)
        .filter(|row| weight(row) > least)
        .collect();
    rows.sort_by_key(|row| (Reverse(weight(row)), &row.path));
    let mut shown = BTreeSet::new();
    for row in rows {
        let with_parents = path::ancestors(&row.path).chain([&*row.path]);
        let new: Vec<_> = with_parents.filter(|path| !shown.contains(path)).collect();
        if shown.len() + new.len() < room {
            shown.extend(new);
        }
    }
    shown
}

/// Leaves only the `shown` rows below `row`, the largest first.
fn prune(row: &mut Tree, shown: &BTreeSet<&str>) {
    row.children.retain(|child| shown.contains(&*child.path));
    row.children.sort_by_key(|child| Reverse(child.resident[1]));
    row.children
        .iter_mut()
        .for_each(|child| prune(child, shown));
}

/// The rows that fit the screen, as a tree.
fn table(history: &History, room: usize, graph_width: usize) -> Vec<Line> {
    let mut tree = Tree {
        name: "RSS".to_owned(),
        ..history.change.clone()
    };
    prune(&mut tree, &choose(&history.change, room));
    let line = |(branches, row): (String, &Tree)| {
        let (series, [first, now]) = (history.rows.get(&row.path)?, row.resident);
        let is_growing = now > first + tree.resident[1] / 100 * NOTABLE_GROWTH_PERCENT;
        let text = format!(
            "{:>10} {:>11} {:>11}  {}  {branches}{}{}",
            size(now),
            Unit::Bytes.format_signed(change(first, now)),
            Unit::Bytes.format_signed(history.rate(series)),
            graph(series, graph_width),
            row.name,
            mark(row),
        );
        Some((if is_growing { YELLOW } else { "" }, text))
    };
    tree.lines().into_iter().filter_map(line).collect()
}

/// The latest polls as bars between their least and their most.
fn graph(series: &Series, width: usize) -> String {
    /// The bars span at least this share of the row, so that a page's change is no cliff.
    const LEAST_SPAN_PERCENT: u64 = 2;
    let shown = series
        .recent
        .iter()
        .skip(series.recent.len().saturating_sub(width))
        .copied();
    let (low, high) = (
        shown.clone().min().unwrap_or(0),
        shown.clone().max().unwrap_or(0),
    );
    let span = (high - low).max(high / 100 * LEAST_SPAN_PERCENT) + 1;
    let bars: String = shown
        .map(|bytes| BARS[((bytes - low) * BARS.len() as u64 / span) as usize])
        .collect();
    format!("{bars:>width$}")
}
