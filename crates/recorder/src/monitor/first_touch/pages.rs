//! What the page faults of one image have told so far.

use crate::cpu::{TOUCH_PERIOD, Touch};
use crate::model::{Model, Place};
use crate::stacks::Frame;
use ptally_ledger::SiteId;
use ptally_ledger::carry::Touched;
use ptally_ledger::touched::Touches;
use ptally_os::linux::vitals;
use ptally_process::{Address, Runs};
use ptally_store::{CallsiteId, TOUCHED_HEAP, UNSEEN_TOUCH_HEAP, Upid, Utid};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// The two records of one fault are written within this many nanoseconds.
const SAME_FAULT: u64 = 100_000;
const PAGES_PER_WORD: u64 = u64::BITS as u64;

pub(super) struct Pages {
    page_size: u64,
    /// A bit for each page that has had a fault, in words by their index.
    faulted: FxHashMap<u64, u64>,
    /// By page: the stack and the time of its latest fault, if that was sampled.
    sampled: FxHashMap<u64, (SiteId, u64)>,
    sites: FxHashMap<(Utid, CallsiteId), SiteId>,
    totals: Touched,
}

impl Pages {
    pub fn new(upid: Upid, now: u64, model: &mut Model) -> Self {
        let main = model.processes.get(upid).row.pid.main_thread();
        let nowhere = Place {
            upid,
            utid: model.processes.thread(upid, main, "", now),
            callsite: model.stacks.intern([Frame::Truncated]),
        };
        Self {
            page_size: vitals::page_size(),
            faulted: FxHashMap::default(),
            sampled: FxHashMap::default(),
            sites: FxHashMap::default(),
            totals: Touched {
                ts: now,
                by_stack: BTreeMap::new(),
                unseen: model.new_site(nowhere, Some(UNSEEN_TOUCH_HEAP.into()), None),
            },
        }
    }

    /// `is_unhooked` tells whether an address is sure to lie outside the hooked heap.
    pub fn add(&mut self, touch: &Touch, is_unhooked: impl Fn(u64) -> bool, model: &mut Model) {
        let page = touch.address / self.page_size;
        *self.faulted.entry(page / PAGES_PER_WORD).or_default() |= 1 << (page % PAGES_PER_WORD);
        let Some(place) = touch.place else {
            // The page was given back, and is now another's.
            if (self.sampled.get(&page)).is_some_and(|&(_, time)| time + SAME_FAULT < touch.time) {
                self.sampled.remove(&page);
            }
            return;
        };
        let site = *(self.sites.entry((place.utid, place.callsite)))
            .or_insert_with(|| model.new_site(place, Some(TOUCHED_HEAP.into()), None));
        self.sampled.insert(page, (site, touch.time));
        let faults = u64::from(is_unhooked(touch.address)) * u64::from(TOUCH_PERIOD);
        *self.totals.by_stack.entry(site).or_default() += faults * self.page_size;
    }

    /// For a ledger that is carried forward.
    pub fn totals(&self) -> Touched {
        Touched {
            ts: ptally_os::now(),
            ..self.totals.clone()
        }
    }

    /// For a walk.
    pub fn touches(&self) -> Touches {
        let address = |page: u64| Address(page.saturating_mul(self.page_size));
        let mut words: Vec<_> = self.faulted.iter().map(|(&at, &bits)| (at, bits)).collect();
        words.sort_unstable();
        let mut faulted = Runs::default();
        for (index, mut bits) in words {
            let mut page = index * PAGES_PER_WORD;
            while bits != 0 {
                let gap = bits.trailing_zeros();
                let run = (bits >> gap).trailing_ones();
                let start = page + u64::from(gap);
                page = start + u64::from(run);
                faulted.push(address(start)..address(page));
                bits = bits.checked_shr(gap + run).unwrap_or(0);
            }
        }
        Touches {
            faulted,
            sampled: (self.sampled.iter())
                .map(|(&page, &(site, _))| (address(page), site))
                .collect(),
            period: TOUCH_PERIOD,
            unseen: self.totals.unseen,
        }
    }
}
