//! Gathers stacks that have one cause.
//!
//! Stacks that lead with the same line are one, whoever calls it. Several lines that are called
//! from one function are one too, at that function, unless one of them has most of their bytes.

use super::{Line, Ranking, StackRow};
use ptally_ledger::SiteId;
use rustc_hash::FxHashMap;
use std::cmp::Reverse;
use std::fmt;
use std::rc::Rc;

/// A common caller is among this many lines from the first.
const FARTHEST: usize = 5;
/// With fewer lines, each is worth naming. Nearly all have the root of a stack in common.
const FEWEST_PATHS: usize = 3;
const FEWEST_PATHS_FROM_ROOT: usize = 4;
/// A line counts as a path from this share of its caller's bytes, and stands alone from that one.
const PATH_PERCENT: i128 = 4;
const ALONE_PERCENT: i128 = 60;
const MOST_CALLERS: usize = 8;

/// Stacks with one cause.
pub struct Blamed {
    /// The line that they lead with, or their common caller.
    pub line: Rc<Line>,
    /// Whether it is the latter.
    pub is_caller: bool,
    /// The stacks.
    pub stacks: Ranking,
}

/// Such as `at job.py:24 load`, or `on several paths from server.cc handle`.
impl fmt::Display for Blamed {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let place = match self.line.place.as_str() {
            _ if self.is_caller => "on several paths from",
            "" => "in",
            _ => "at",
        };
        write!(f, "{place} {}", self.line)
    }
}

impl Blamed {
    /// The sites of its stacks, each with its value.
    pub fn sites(&self) -> Vec<(SiteId, u64)> {
        let rows = self.stacks.rows.iter();
        rows.flat_map(|row| row.sites.iter().copied()).collect()
    }
}

/// The stacks that lead with one line.
struct Path<'a> {
    rows: Vec<&'a StackRow>,
    value: i64,
}

/// What lies below one function.
struct Below<'a> {
    line: &'a Line,
    /// By path: its index, and the bytes that it has below the function.
    paths: Vec<(usize, i64)>,
    nearest: usize,
    is_root: bool,
}

impl Below<'_> {
    fn value(&self) -> i128 {
        self.paths.iter().map(|path| i128::from(path.1)).sum()
    }

    /// Leaves out a path that stands alone, and tells whether the rest are one cause.
    fn settle(&mut self) -> bool {
        let is_over = |value: i64, percent, all| i128::from(value) * 100 >= all * percent;
        let all = self.value();
        (self.paths).retain(|&(_, value)| !is_over(value, ALONE_PERCENT, all));
        let all = self.value();
        let small = self.paths.iter().map(|path| path.1);
        let small = small.filter(|&value| !is_over(value, PATH_PERCENT, all));
        let large = self.paths.len() - small.clone().count();
        // Many small paths together count as the large ones that they would make.
        let paths = large + (small.map(i128::from).sum::<i128>() * 8 / all.max(1)) as usize;
        let fewest = [FEWEST_PATHS, FEWEST_PATHS_FROM_ROOT][usize::from(self.is_root)];
        paths >= fewest && !(self.paths.iter()).any(|path| is_over(path.1, ALONE_PERCENT, all))
    }
}

/// The causes of `ranking` that have `least` or more, the largest first.
pub fn blame(ranking: &Ranking, least: u64) -> Vec<Blamed> {
    if ranking.total.value.unsigned_abs() < least {
        return Vec::new();
    }
    let (mut paths, mut known) = (Vec::<Path>::new(), FxHashMap::default());
    for row in ranking
        .rows
        .iter()
        .filter(|row| !row.stack.lines.is_empty())
    {
        let at = *known.entry(&row.stack.lines[0]).or_insert(paths.len());
        paths.extend((at == paths.len()).then(|| Path {
            rows: Vec::new(),
            value: 0,
        }));
        paths[at].rows.push(row);
        paths[at].value = paths[at].value.saturating_add(row.amount.value);
    }
    let gather = |line: Line, is_caller, rows: &[&StackRow]| Blamed {
        line: Rc::new(line),
        is_caller,
        stacks: Ranking::of_rows(ranking.metric, rows.iter().copied().cloned().collect()),
    };
    let mut causes = Vec::new();
    while causes.len() < MOST_CALLERS
        && let Some(caller) = common_caller(&paths, least)
    {
        let take = |&(at, _): &(usize, i64)| {
            paths[at].value = 0;
            std::mem::take(&mut paths[at].rows)
        };
        let rows: Vec<_> = caller.paths.iter().flat_map(take).collect();
        causes.push(gather(caller.line.without_number(), true, &rows));
    }
    for path in (paths.iter()).filter(|path| path.value.unsigned_abs() >= least.max(1)) {
        let line = Line::clone(&path.rows[0].stack.lines[0]);
        causes.push(gather(line, false, &path.rows));
    }
    causes.sort_by_key(|cause| Reverse(cause.stacks.total.value));
    causes
}

/// The nearest function that has about as much below it as any.
fn common_caller<'a>(paths: &[Path<'a>], least: u64) -> Option<Below<'a>> {
    let (mut callers, mut known) = (Vec::<Below>::new(), FxHashMap::default());
    // The index of each line's function, which spares most of the comparing of names.
    let mut of_line = FxHashMap::default();
    for (index, path) in paths.iter().enumerate() {
        for &row in &path.rows {
            let lines = &row.stack.lines;
            let mut inner = [0; FARTHEST];
            for (distance, line) in lines.iter().take(FARTHEST).enumerate() {
                let find = || *known.entry(line.function()).or_insert(callers.len());
                let at = *of_line.entry(Rc::as_ptr(line)).or_insert_with(find);
                inner[distance] = at;
                if inner[..distance].contains(&at) {
                    continue;
                }
                callers.extend((at == callers.len()).then(|| Below {
                    line,
                    paths: Vec::new(),
                    nearest: distance,
                    is_root: false,
                }));
                let below = &mut callers[at];
                below.nearest = below.nearest.min(distance);
                below.is_root |= distance + 1 == lines.len();
                match below.paths.last_mut() {
                    Some((last, sum)) if *last == index => {
                        *sum = sum.saturating_add(row.amount.value);
                    }
                    _ => below.paths.push((index, row.amount.value)),
                }
            }
        }
    }
    callers.retain_mut(|below| {
        // A line that is mostly reached from elsewhere is not this caller's.
        (below.paths).retain(|&(at, value)| value >= paths[at].value / 5 * 4);
        below.settle() && below.value() >= i128::from(least)
    });
    if callers.iter().any(|below| !below.is_root) {
        callers.retain(|below| !below.is_root);
    }
    let most = callers.iter().map(Below::value).max()?;
    // What calls a common caller has all of its bytes, and says less.
    callers.retain(|below| below.value() * 3 >= most * 2);
    (callers.into_iter()).min_by_key(|below| (below.value(), below.nearest))
}
