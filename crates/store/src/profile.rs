//! Figures by call stack.

use crate::packed::{PROCESS_PEAKS, id_of, real};
use crate::{
    Amount, At, CallsiteId, Error, EventKind, Metric, Process, Recording, Site, Sites, Upid, key,
};
use ptally_base::Diagnostic;
use ptally_ledger::SiteId;
use rustc_hash::FxHashMap;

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

/// A site's heap figures, each summed up to its own moment.
#[derive(Clone, Copy, Default)]
pub(crate) struct HeapTotals {
    allocated: Amount,
    live: Amount,
    peak: Amount,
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

fn plain(value: i64) -> Amount {
    Amount {
        value,
        ..Amount::default()
    }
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
        let figures = self.figures(metric, filter)?;
        let mut totals: Vec<_> = figures
            .map(|(site, amount)| (site.callsite, amount))
            .collect();
        // Sites are made soon after their stacks, so they are nearly in this order already.
        totals.sort_by_key(|&(callsite, _)| callsite);
        totals.dedup_by(|(callsite, amount), (kept, total)| {
            (callsite == kept).then(|| *total += *amount).is_some()
        });
        totals.sort_by_key(|&(_, amount)| std::cmp::Reverse(amount.value));
        Ok(totals)
    }

    fn figures(
        &self,
        metric: Metric,
        filter: &Filter,
    ) -> Result<impl Iterator<Item = (&Site, Amount)>, Error> {
        let processes = self.select(filter.process.as_deref())?;
        let amounts = self.amounts(metric, filter, &processes)?;
        let counts = move |(site, amount): &(&Site, Amount)| {
            (amount.value != 0 || amount.count != 0) && includes(&processes, site.upid)
        };
        Ok(self.sites()?.all().iter().zip(amounts).filter(counts))
    }

    fn amounts(
        &self,
        metric: Metric,
        filter: &Filter,
        processes: &[Process],
    ) -> Result<Amounts, Error> {
        self.require(metric, processes)?;
        let until = self.time_of(filter.at)?;
        let whole = |figure: fn(&HeapTotals) -> Amount| {
            Ok(self.whole_heap_totals()?.iter().map(figure).collect())
        };
        let so_far = |figure: fn(&HeapTotals) -> Amount| {
            Ok(self.heap_totals(until, until)?.iter().map(figure).collect())
        };
        match (metric, filter.at) {
            (Metric::Resident | Metric::Pinned, at) => self.ledger_amounts(metric, processes, at),
            (Metric::Peak, _) if filter.process.is_some() => self.own_peak_amounts(processes),
            (Metric::Peak, _) => whole(|totals| totals.peak),
            (Metric::Live, At::End) => whole(|totals| totals.live),
            (Metric::Allocated, At::End) => whole(|totals| totals.allocated),
            // Before the end, images that have ended hold nothing.
            (Metric::Live, _) => so_far(|totals| totals.peak),
            (Metric::Allocated, _) => so_far(|totals| totals.allocated),
            (Metric::Cpu, At::Peak | At::Time(_)) => {
                let sites = self.sites()?;
                let mut totals = vec![Amount::default(); sites.all().len()];
                for sample in self.cpu_samples_over_time()? {
                    if let Some(index) = sites.index_of(sample.site).filter(|_| sample.ts <= until)
                    {
                        totals[index].value = totals[index].value.saturating_add(sample.value);
                    }
                }
                Ok(totals)
            }
            _ => {
                let (sites, mut totals) = (self.sites()?, Amounts::new());
                self.each_change(metric, 0..=until, None, |change| {
                    add(&mut totals, sites, change.site, plain(change.value));
                })?;
                Ok(totals)
            }
        }
    }

    /// Most views want all three heap figures, so one pass finds them and they are kept.
    fn whole_heap_totals(&self) -> Result<&[HeapTotals], Error> {
        if let Some(totals) = self.heap_totals.get() {
            return Ok(totals);
        }
        let totals = self.heap_totals(self.time_of(At::End)?, self.time_of(At::Peak)?)?;
        Ok(self.heap_totals.get_or_init(|| totals))
    }

    fn heap_totals(&self, until: u64, peak: u64) -> Result<Vec<HeapTotals>, Error> {
        let sites = self.sites()?;
        let mut totals = vec![HeapTotals::default(); sites.all().len()];
        self.each_heap_change(0..=until, |change| {
            if let Some(index) = sites.index_of(change.site) {
                let totals = &mut totals[index];
                let kept = Amount::from(change.allocated) - change.freed.into();
                totals.allocated += change.allocated.into();
                totals.live += kept;
                if change.ts <= peak {
                    totals.peak += kept - change.ended.into();
                }
            }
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
                    let kept = Amount::from(change.allocated) - change.freed.into();
                    add(&mut totals, sites, change.site, kept);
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
