//! Figures by call stack.

use crate::packed::{PROCESS_PEAKS, id_of, real};
use crate::{
    Amount, At, CallsiteId, Error, EventKind, HeapChange, Metric, Process, Recording, Site, Sites,
    Upid, key,
};
use ptally_base::Diagnostic;
use ptally_ledger::SiteId;
use rustc_hash::FxHashMap;
use std::borrow::Cow;
use std::cmp::Reverse;

/// One site's figure.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    /// Whose it is.
    pub site: Site,
    /// The figure.
    pub amount: Amount,
}

/// Which part of a recording a profile covers. The default is all of it.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// As `--process` takes it. `peak` is then each selected image's own.
    pub process: Option<String>,
    /// The moment for `live`, `mapped`, `resident` and `pinned`, and the end for the others.
    pub at: At,
}

impl Filter {
    /// Selects one image, at its end.
    pub fn of_process(upid: Upid) -> Self {
        Self {
            process: Some(format!("upid:{upid}")),
            at: At::End,
        }
    }
}

fn includes(processes: &[Process], upid: Upid) -> bool {
    processes
        .binary_search_by_key(&upid, |process| process.upid)
        .is_ok()
}

/// The heap's figures, each summed up to its own moment.
pub(crate) struct HeapTotals {
    allocated: Amounts,
    live: Amounts,
    peak: Amounts,
}

/// An amount for each site, in the order of [`crate::Sites::all`].
type Amounts = Vec<Amount>;

/// `totals` stay empty until there is something to add.
#[inline]
fn add(totals: &mut Amounts, sites: &Sites, site: SiteId, amount: Amount) {
    if let Some(index) = sites.index_of(site) {
        if totals.is_empty() {
            totals.resize(sites.all().len(), Amount::default());
        }
        totals[index] += amount;
    }
}

/// What the program did not free.
#[inline]
fn kept(change: &HeapChange) -> Amount {
    Amount::from(change.allocated) - change.freed.into()
}

/// The same, less what ended with its image.
#[inline]
fn held(change: &HeapChange) -> Amount {
    kept(change) - change.ended.into()
}

fn plain(value: i64) -> Amount {
    Amount {
        value,
        ..Amount::default()
    }
}

/// Whether `site` is of one of `processes`, and has something.
fn counts(processes: &[Process], site: &Site, amount: &Amount) -> bool {
    (amount.value != 0 || amount.count != 0) && includes(processes, site.upid)
}

impl Recording {
    /// Fails unless the recording can tell `metric` for at least one of `processes`.
    pub fn require(&self, metric: Metric, processes: &[Process]) -> Result<(), Error> {
        let (name, event) = (metric.name(), metric.event());
        let has_pages = |site: &Site| site.is_of_pages() && includes(processes, site.upid);
        if metric == Metric::Resident && self.sites()?.all().iter().any(has_pages) {
            return Ok(());
        }
        if !self.has_event(event)? {
            let event = event.name();
            return Err(Error::Absent(
                Diagnostic::new(format!("the recording has no `{name}` figures"))
                    .help(format!("record with `-e {event}`")),
            ));
        }
        let unseen = |process: &Process| process.heap_unseen.is_some() && process.heap_peak == 0;
        match processes.first() {
            Some(first)
                if event == EventKind::Heap && metric != Metric::Mapped && processes.iter().all(unseen) =>
            {
                Err(Error::Absent(Diagnostic::new(format!("the heap of {} was not seen: {}",
                    first.name,
                    first.heap_unseen.as_deref().unwrap_or_default(),)).help("`ptally explain` on this recording or on the running process shows its memory from outside")))
            }
            _ => Ok(()),
        }
    }

    /// The sites with a non-zero figure, in order of id.
    pub fn profile(&self, metric: Metric, filter: &Filter) -> Result<Vec<Sample>, Error> {
        let sample = |(site, amount): (&Site, Amount)| Sample {
            site: site.clone(),
            amount,
        };
        Ok(self.figures(metric, filter)?.map(sample).collect())
    }

    /// The figure of each stack, over all selected threads and processes, largest first.
    pub fn by_stack(
        &self,
        metric: Metric,
        filter: &Filter,
    ) -> Result<Vec<(CallsiteId, Amount)>, Error> {
        self.largest_stacks(metric, filter, usize::MAX)
    }

    /// The first `count` of [`Self::by_stack`].
    pub fn largest_stacks(
        &self,
        metric: Metric,
        filter: &Filter,
        count: usize,
    ) -> Result<Vec<(CallsiteId, Amount)>, Error> {
        let (sites, (amounts, processes)) = (self.sites()?.all(), self.counted(metric, filter)?);
        // Places in `sites`, which are far less to move than their figures.
        let mut all: Vec<_> = (0..amounts.len() as u32)
            .filter(|&at| counts(&processes, &sites[at as usize], &amounts[at as usize]))
            .map(|at| (sites[at as usize].callsite, at))
            .collect();
        // Sites are made soon after their stacks, so they are nearly in this order already.
        all.sort();
        let of_stack = |start: u32| {
            let rest = &all[start as usize..];
            let own = rest.iter().take_while(|site| site.0 == rest[0].0);
            let amount: Amount = own.map(|site| amounts[site.1 as usize]).sum();
            (rest[0].0, amount)
        };
        let is_first = |&at: &u32| at == 0 || all[at as usize - 1].0 != all[at as usize].0;
        let starts = (0..all.len() as u32).filter(is_first);
        let mut order: Vec<_> = (starts.map(|at| (Reverse(of_stack(at).1.value), at))).collect();
        if count < order.len() {
            order.select_nth_unstable(count);
            order.truncate(count);
        }
        order.sort_unstable();
        Ok(order.into_iter().map(|(_, at)| of_stack(at)).collect())
    }

    /// The sum of [`Self::profile`].
    pub fn total(&self, metric: Metric, filter: &Filter) -> Result<Amount, Error> {
        Ok(self
            .figures(metric, filter)?
            .map(|(_, amount)| amount)
            .sum())
    }

    /// What [`Self::profile`] has, one at a time.
    pub fn figures(
        &self,
        metric: Metric,
        filter: &Filter,
    ) -> Result<impl Iterator<Item = (&Site, Amount)> + use<'_>, Error> {
        let (sites, (amounts, processes)) = (self.sites()?.all(), self.counted(metric, filter)?);
        let all = (0..amounts.len()).map(move |at| (&sites[at], amounts[at]));
        Ok(all.filter(move |(site, amount)| counts(&processes, site, amount)))
    }

    /// The amounts of all sites, and the processes that `filter` selects.
    fn counted(
        &self,
        metric: Metric,
        filter: &Filter,
    ) -> Result<(Cow<'_, [Amount]>, Vec<Process>), Error> {
        let processes = self.select(filter.process.as_deref())?;
        let amounts = self.amounts(metric, filter, &processes)?;
        Ok((amounts, processes))
    }

    fn amounts(
        &self,
        metric: Metric,
        filter: &Filter,
        processes: &[Process],
    ) -> Result<Cow<'_, [Amount]>, Error> {
        self.require(metric, processes)?;
        let until = self.time_of(filter.at)?;
        let whole = || self.whole_heap_totals();
        Ok(match (metric, filter.at) {
            (Metric::Resident | Metric::Pinned, at) => {
                self.ledger_amounts(metric, processes, at)?.into()
            }
            (Metric::Peak, _) if filter.process.is_some() => {
                self.own_peak_amounts(processes)?.into()
            }
            (Metric::Peak, _) => Cow::from(&whole()?.peak),
            (Metric::Live, At::End) => Cow::from(&whole()?.live),
            (Metric::Allocated, At::End) => Cow::from(&whole()?.allocated),
            // Before the end, images that have ended hold nothing.
            (Metric::Live, _) => self.heap_amounts(until, held)?.into(),
            (Metric::Allocated, _) => self.heap_amounts(until, |one| one.allocated.into())?.into(),
            (Metric::Cpu, At::Peak | At::Time(_)) => {
                let sites = self.sites()?;
                let mut totals = vec![Amount::default(); sites.all().len()];
                for sample in self.cpu_samples_over_time()? {
                    if let Some(index) = sites.index_of(sample.site).filter(|_| sample.ts <= until)
                    {
                        totals[index].value = totals[index].value.saturating_add(sample.value);
                    }
                }
                totals.into()
            }
            _ => {
                let (sites, mut totals) = (self.sites()?, Amounts::new());
                self.each_change(metric, 0..=until, None, |change| {
                    add(&mut totals, sites, change.site, plain(change.value));
                })?;
                totals.into()
            }
        })
    }

    /// Most views want all three heap figures, so one pass finds them and they are kept.
    fn whole_heap_totals(&self) -> Result<&HeapTotals, Error> {
        if let Some(totals) = self.heap_totals.get() {
            return Ok(totals);
        }
        let (sites, peak) = (self.sites()?, self.time_of(At::Peak)?);
        let none = || vec![Amount::default(); sites.all().len()];
        let mut totals = HeapTotals {
            allocated: none(),
            live: none(),
            peak: none(),
        };
        self.each_heap_change(0..=self.time_of(At::End)?, |change| {
            if let Some(index) = sites.index_of(change.site) {
                totals.allocated[index] += change.allocated.into();
                totals.live[index] += kept(&change);
                if change.ts <= peak {
                    totals.peak[index] += held(&change);
                }
            }
        })?;
        Ok(self.heap_totals.get_or_init(|| totals))
    }

    fn heap_amounts(
        &self,
        until: u64,
        figure: impl Fn(&HeapChange) -> Amount,
    ) -> Result<Amounts, Error> {
        let (sites, mut totals) = (self.sites()?, Amounts::new());
        self.each_heap_change(0..=until, |change| {
            add(&mut totals, sites, change.site, figure(&change));
        })?;
        Ok(totals)
    }

    /// By site, what was live at the peak of the site's own image, for all of `processes`.
    pub fn own_peaks(&self, processes: &[Process]) -> Result<FxHashMap<SiteId, Amount>, Error> {
        let ids = self.sites()?.all().iter().map(|site| site.id);
        let peaks = ids.zip(self.own_peak_amounts(processes)?);
        Ok(peaks
            .filter(|&(_, peak)| peak != Amount::default())
            .collect())
    }

    fn own_peak_amounts(&self, processes: &[Process]) -> Result<Amounts, Error> {
        let (sites, mut totals) = (self.sites()?, Amounts::new());
        PROCESS_PEAKS.each(self.tables(), "", [], |_, rows| {
            for &[site, value, count, variance] in rows {
                let variance = real(variance);
                add(
                    &mut totals,
                    sites,
                    id_of(site)?,
                    Amount {
                        value,
                        count,
                        variance,
                    },
                );
            }
            Ok(())
        })?;
        // An image's own peak is written when it ends. Until then the nearest snapshot serves.
        let running = processes.iter().filter(|process| process.end_ts.is_none());
        let peaks: FxHashMap<_, _> = running
            .filter_map(|process| Some((process.upid, process.heap_peak_ts?)))
            .collect();
        if let Some(&last) = peaks.values().max()
            && self.number(key::COMPLETE)? != Some(1)
        {
            self.each_heap_change(0..=last, |change| {
                let peak = (sites.get(change.site)).and_then(|site| peaks.get(&site.upid));
                if peak.is_some_and(|&peak| change.ts <= peak) {
                    add(&mut totals, sites, change.site, kept(&change));
                }
            })?;
        }
        Ok(totals)
    }

    fn ledger_amounts(
        &self,
        metric: Metric,
        processes: &[Process],
        at: At,
    ) -> Result<Amounts, Error> {
        let sites = self.sites()?;
        let (ledgers, start, mut totals) = (self.ledgers()?, self.start()?, Amounts::new());
        for process in processes {
            if let Some(ledger) = at.choose(&ledgers, process.upid, start) {
                for stack in self.ledger_stacks(ledger.id)? {
                    let bytes = match metric {
                        Metric::Pinned => stack.pinned,
                        _ => stack.resident,
                    };
                    add(&mut totals, sites, stack.stack, plain(bytes.cast_signed()));
                }
            }
        }
        Ok(totals)
    }
}
