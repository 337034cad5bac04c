//! One figure by stack and by function, the largest first.

use super::{Line, Reader, Stack};
use ptally_ledger::SiteId;
use ptally_store::{Amount, CallsiteId, Error, Filter, Metric, WaitReason};
use rustc_hash::{FxHashMap, FxHashSet};
use std::cell::OnceCell;
use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::rc::Rc;

/// A stack's figure.
#[derive(Clone, Debug)]
pub struct StackRow {
    /// The stack.
    pub stack: Stack,
    /// The sum of `sites`.
    pub amount: Amount,
    /// The sites that read as `stack`, each with its value.
    pub sites: Vec<(SiteId, u64)>,
}

/// A function's figure.
#[derive(Clone, Debug)]
pub struct FunctionRow {
    /// Its line that has nine tenths of `own`, or else the function at no line in particular.
    pub line: Rc<Line>,
    /// Of the stacks that lead with it.
    pub own: Amount,
    /// Of all that have it.
    pub total: Amount,
}

/// The stacks that have some of one metric.
#[derive(Clone, Debug)]
pub struct Ranking {
    /// What is counted.
    pub metric: Metric,
    /// Of all the stacks.
    pub total: Amount,
    /// The largest first. There is one for each call site, so some may read the same.
    pub rows: Vec<StackRow>,
}

impl Ranking {
    /// Fails with [`Error::Absent`] if the recording does not hold `metric`.
    pub fn of(reader: &mut Reader, metric: Metric, filter: &Filter) -> Result<Self, Error> {
        let figures = reader.recording.figures(metric, filter)?;
        Self::of_sites(
            reader,
            metric,
            figures.map(|(site, amount)| (site.id, amount)),
        )
    }

    /// Ranks the stacks of some sites by their bytes.
    pub fn of_bytes(
        reader: &mut Reader,
        metric: Metric,
        sites: impl IntoIterator<Item = (SiteId, u64)>,
    ) -> Result<Self, Error> {
        let amount = |bytes: u64| Amount {
            value: bytes.cast_signed(),
            ..Amount::default()
        };
        let sites = sites.into_iter().map(|(site, bytes)| (site, amount(bytes)));
        Self::of_sites(reader, metric, sites)
    }

    /// Ranks the stacks of some sites.
    pub fn of_sites(
        reader: &mut Reader,
        metric: Metric,
        amounts: impl IntoIterator<Item = (SiteId, Amount)>,
    ) -> Result<Self, Error> {
        let (sites, mut rows) = (reader.recording.sites()?, Vec::new());
        let mut known = FxHashMap::<CallsiteId, usize>::default();
        for (id, amount) in amounts {
            let Some(site) = sites.get(id).filter(|_| amount.value > 0) else {
                continue;
            };
            let at = *known.entry(site.callsite).or_insert(rows.len());
            if at == rows.len() {
                rows.push(StackRow {
                    stack: reader.stack(site.callsite, metric)?,
                    amount: Amount::default(),
                    sites: Vec::with_capacity(1),
                });
            }
            rows[at].amount += amount;
            rows[at].sites.push((id, amount.value.unsigned_abs()));
        }
        Ok(Self::of_rows(metric, rows))
    }

    pub(crate) fn of_rows(metric: Metric, mut rows: Vec<StackRow>) -> Self {
        // This moves each row once.
        rows.sort_by_cached_key(|row| Reverse(row.amount.value));
        Self {
            metric,
            total: rows.iter().map(|row| row.amount).sum(),
            rows,
        }
    }

    /// Shows the same stacks as another `reader` does.
    pub(crate) fn read_again(&mut self, reader: &mut Reader) -> Result<(), Error> {
        let sites = reader.recording.sites()?;
        for row in &mut self.rows {
            if let Some(site) = row.sites.first().and_then(|&(site, _)| sites.get(site)) {
                row.stack = reader.stack(site.callsite, self.metric)?;
            }
        }
        Ok(())
    }

    /// The stacks cut to `depth` lines, with those that then read the same as one. A caller that
    /// calls from several lines loses its line number.
    pub fn stacks(&self, depth: usize) -> Vec<StackRow> {
        let (mut merged, mut known) = (Vec::<StackRow>::new(), FxHashMap::default());
        for row in &self.rows {
            let lines = &row.stack.lines;
            let names = lines.iter().take(depth).map(|line| line.name.as_str());
            // A runtime parks the threads that wait for one lock in several ways: of those at a
            // Java monitor, one has a timeout.
            let reason = row.stack.wait.as_ref().map(|wait| wait.reason);
            let is_source_lock = reason == Some(WaitReason::Lock)
                && lines.first().is_some_and(|line| line.language.is_some());
            let via =
                (row.stack.via.as_ref()).filter(|via| !is_source_lock || via.language.is_some());
            let key = (
                lines.first().map(|line| &line.place),
                via.map(|via| &via.name),
                reason,
                names.collect::<Vec<_>>(),
            );
            let same = match known.entry(key) {
                Entry::Occupied(at) => &mut merged[*at.get()],
                Entry::Vacant(new) => {
                    new.insert(merged.len());
                    merged.push(StackRow {
                        stack: row.stack.cut(depth),
                        amount: row.amount,
                        sites: row.sites.clone(),
                    });
                    continue;
                }
            };
            for (kept, other) in same.stack.lines.iter_mut().zip(lines) {
                if kept.place != other.place && kept.place != kept.function().1 {
                    *kept = Rc::new(kept.without_number());
                }
            }
            let other_via = row.stack.via.as_ref().map(|via| &via.name);
            same.stack.via.take_if(|via| Some(&via.name) != other_via);
            same.stack.has_more |= lines.len() > depth;
            same.amount += row.amount;
            same.sites.extend(&row.sites);
        }
        merged.sort_by_key(|row| Reverse(row.amount.value));
        merged
    }

    /// The functions that stacks lead with, the largest first.
    pub fn functions(&self) -> Vec<FunctionRow> {
        let (mut by_line, mut lines) = (FxHashMap::<&Line, usize>::default(), Vec::new());
        for row in &self.rows {
            if let Some(first) = row.stack.lines.first() {
                let at = *by_line.entry(first).or_insert(lines.len());
                lines.resize(lines.len().max(at + 1), (first, Amount::default()));
                lines[at].1 += row.amount;
            }
        }
        lines.sort_by_key(|(_, amount)| Reverse(amount.value));
        let (mut known, mut functions) = (FxHashMap::default(), Vec::new());
        for &(line, amount) in &lines {
            let at = *known.entry(line.function()).or_insert(functions.len());
            functions.extend((at == functions.len()).then(|| FunctionRow {
                line: Rc::clone(line),
                own: Amount::default(),
                total: Amount::default(),
            }));
            functions[at].own += amount;
        }
        for (line, amount) in lines {
            let function = &mut functions[known[&line.function()]];
            let is_part = i128::from(amount.value) * 10 < i128::from(function.own.value) * 9;
            if is_part && Rc::ptr_eq(line, &function.line) {
                function.line = Rc::new(line.without_number());
            }
        }
        let (mut of_line, mut seen) = (FxHashMap::default(), FxHashSet::<usize>::default());
        for row in &self.rows {
            seen.clear();
            for line in &row.stack.lines {
                let find = || known.get(&line.function()).copied();
                let at = *of_line.entry(Rc::as_ptr(line)).or_insert_with(find);
                if let Some(at) = at.filter(|&at| seen.insert(at)) {
                    functions[at].total += row.amount;
                }
            }
        }
        functions.sort_by_key(|function| Reverse(function.own.value));
        functions
    }
}

/// The resident bytes of some sites, whose stacks are read only if they are asked for.
pub(crate) struct Held {
    sites: Vec<(SiteId, u64)>,
    ranking: OnceCell<Rc<Ranking>>,
}

impl Held {
    /// `None` if none of `sites` has any.
    pub fn of(sites: impl Iterator<Item = (SiteId, u64)>) -> Option<Self> {
        let sites: Vec<_> = sites.filter(|site| site.1.cast_signed() > 0).collect();
        let ranking = OnceCell::new();
        (!sites.is_empty()).then_some(Self { sites, ranking })
    }

    pub fn total(&self) -> u64 {
        (self.sites.iter().map(|site| site.1)).fold(0, u64::saturating_add)
    }

    /// `reader` must be the same each time.
    pub fn ranking(&self, reader: &mut Reader) -> Result<&Rc<Ranking>, Error> {
        if let Some(ranking) = self.ranking.get() {
            return Ok(ranking);
        }
        let ranking = Ranking::of_bytes(reader, Metric::Resident, self.sites.iter().copied())?;
        Ok(self.ranking.get_or_init(|| ranking.into()))
    }
}
