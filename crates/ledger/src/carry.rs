//! Carries a walk forward, by recorded events, to a moment at which none could be made.
//!
//! The kernel tells the RSS of that moment, and the hooks what was allocated and mapped. Requested
//! is not resident, so no row gains more than RSS did. What events do not cover is `unexplained`.

mod untouched;

use crate::{Entry, Explanation, SiteId, StackBytes, path, touched};
use ptally_process::How;
use std::collections::BTreeMap;
use untouched::{Place, Spare};

/// The name of the rows for mapped pages that no walk saw. A walk might have put them elsewhere.
pub const NOT_WALKED: &str = "(not walked)";
/// Allocators take larger blocks from the kernel, and not from their free pages.
const LARGEST_REUSING: u64 = 128 << 10;
/// glibc's header. In a small heap, the rest of the metadata does not grow with the blocks.
const LARGEST_HEADER: u64 = 8;

const ARENAS_USED: &str = "runtime/python/arenas/used";
const ARENAS_FREE: [&str; 2] = [
    "runtime/python/arenas/free/blocks",
    "runtime/python/arenas/free/pools",
];

/// The live blocks of one stack.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Held {
    /// Where they were allocated.
    pub stack: SiteId,
    /// Their requested bytes.
    pub requested: u64,
    /// How many there are.
    pub blocks: u64,
    /// What the allocator adds to each, on average.
    pub rounding: u64,
    /// They lie in CPython's arenas, and not in the heap.
    pub are_small_objects: bool,
}

/// What a process holds at a moment, by the recorded events.
#[derive(Clone, Debug, Default)]
pub struct Holdings {
    /// Its blocks.
    pub stacks: Vec<Held>,
    /// The bytes of its direct anonymous mappings, by who made them.
    pub anonymous: BTreeMap<String, u64>,
    /// The bytes of all its direct mappings, by site.
    pub mapped: Vec<(SiteId, u64)>,
    /// The bytes of its direct mappings of files.
    pub files: u64,
    /// The bytes of the arenas that its small objects lie in.
    pub arenas: u64,
    /// What its page faults tell, if they are sampled.
    pub touched: Option<Touched>,
}

/// The pages outside the hooked heap that a process has touched so far, kept or not.
#[derive(Clone, Debug, Default)]
pub struct Touched {
    /// Up to when.
    pub ts: u64,
    /// Their bytes, for every site that is from a page fault.
    pub by_stack: BTreeMap<SiteId, u64>,
    /// The site of pages whose first touch was not seen.
    pub unseen: SiteId,
}

impl Touched {
    fn has(&self, site: SiteId) -> bool {
        site == self.unseen || self.by_stack.contains_key(&site)
    }
}

/// What is kept of a walk to carry it forward. The default stands for no walk at all.
#[derive(Clone, Debug, Default)]
pub struct Walk {
    totals: Explanation,
    /// The bytes of metadata for each block.
    header: u64,
    /// The makers of mappings whose pages a runtime has claimed, each with that runtime's row.
    runtimes: BTreeMap<String, String>,
    holdings: Holdings,
    /// What the walk of a running process found in use beyond `holdings`, which were copied before it.
    ahead: [(&'static str, u64); 3],
    spare: Spare,
    /// The places whose resident bytes had grown since the walk before.
    filling: Vec<Place>,
}

/// A moment without a walk.
#[derive(Debug)]
pub struct Moment {
    /// The kernel's RSS.
    pub rss: u64,
    /// At least this much of it belonged to files.
    pub file_rss: u64,
    /// And this much to shared memory.
    pub shared_rss: u64,
    /// The main thread's stack was no larger than this.
    pub stack_size: u64,
    /// What the hooks know of it.
    pub holdings: Holdings,
}

/// The rows of a ledger, and the part of RSS that is in none yet.
struct Rows {
    rows: BTreeMap<String, Entry>,
    room: i64,
}

impl Rows {
    fn of(&self, path: &str) -> u64 {
        self.rows.get(path).map_or(0, |row| row.resident)
    }

    fn room(&self) -> u64 {
        self.room.max(0).cast_unsigned()
    }

    /// Adds as much of `bytes` as there is room for.
    fn give(&mut self, path: &str, bytes: u64) {
        let bytes = bytes.min(self.room());
        self.room -= bytes.cast_signed();
        let new = || Entry {
            path: path.to_owned(),
            ..Entry::default()
        };
        self.rows
            .entry(path.to_owned())
            .or_insert_with(new)
            .resident += bytes;
    }

    /// Takes up to `bytes` from `paths`, in their order. Returns how much that was.
    fn take(&mut self, paths: &[&str], bytes: u64) -> u64 {
        let mut taken = 0;
        for path in paths {
            if let Some(row) = self.rows.get_mut(*path) {
                let part = row.resident.min(bytes - taken);
                row.resident -= part;
                taken += part;
            }
        }
        self.room += taken.cast_signed();
        taken
    }

    /// Gives each row the same share of what it wants. Returns that share.
    fn share_out(&mut self, wants: &[(String, u64)]) -> f64 {
        let share = (self.room() as f64 / sum(wants.iter().map(|want| want.1)) as f64).min(1.0);
        for (path, bytes) in wants {
            self.give(path, scaled(*bytes, share));
        }
        share
    }
}

fn sum(bytes: impl Iterator<Item = u64>) -> u64 {
    bytes.fold(0, u64::saturating_add)
}

fn scaled(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * share) as u64
}

fn ratio(part: u64, whole: u64) -> f64 {
    (part as f64 / whole.max(1) as f64).min(1.0)
}

/// One stack's blocks, from the walk to the moment.
#[derive(Default)]
struct SiteChange {
    then: Held,
    now: Held,
    walked: StackBytes,
}

impl SiteChange {
    fn kept_share(&self) -> f64 {
        ratio(self.now.requested, self.then.requested)
    }

    /// The resident bytes of the walk that are still live.
    fn kept(&self) -> u64 {
        scaled(self.walked.resident, self.kept_share())
    }

    fn gained(&self) -> u64 {
        self.now.requested.saturating_sub(self.then.requested)
    }

    fn gained_blocks(&self) -> u64 {
        self.now.blocks.saturating_sub(self.then.blocks)
    }

    fn lost_blocks(&self) -> u64 {
        self.then.blocks.saturating_sub(self.now.blocks)
    }

    /// Live all along, and not yet touched at the walk.
    fn untouched(&self) -> u64 {
        (self.now.requested.min(self.then.requested)).saturating_sub(self.kept())
    }

    fn is_in_arenas(&self) -> bool {
        self.then.are_small_objects || self.now.are_small_objects
    }

    fn reuses_free_pages(&self) -> bool {
        self.now.requested / self.now.blocks.max(1) < LARGEST_REUSING
    }
}

fn mapping_row(owner: &str) -> String {
    format!("mmap/{}", path::escape(owner))
}

/// The makers of mappings that show in no row of their own, in a process with a runtime.
fn runtimes_makers(walked: &Explanation, holdings: &Holdings) -> Vec<(String, String)> {
    let names = (walked.entries.iter()).filter_map(|entry| entry.path.strip_prefix("runtime/"));
    let rows = names.map(|name| format!("runtime/{}", name.split('/').next().unwrap_or(name)));
    let Some(runtime) = rows.max_by_key(|row| walked.resident_under(row)) else {
        return Vec::new();
    };
    let claimed = walked.resident_under(&runtime);
    (holdings.anonymous.iter())
        .filter(|&(owner, &bytes)| {
            walked.resident_under(&mapping_row(owner)) < bytes.min(claimed) / 2
        })
        .map(|(owner, _)| (owner.clone(), runtime.clone()))
        .collect()
}

/// The bytes of each row that blocks may have which were allocated while `walked` was taken.
fn ahead_of_events(walked: &Explanation) -> [(&'static str, u64); 3] {
    let hooks = walked.hooks.unwrap_or_default();
    let beyond = |path, known| walked.resident_under(path).saturating_sub(known);
    let with_stacks = sum(walked.stacks.iter().map(|one| one.resident));
    let unrecorded = beyond(path::UNRECORDED, hooks.unseen).min(hooks.unsettled);
    let unsampled = beyond(path::REQUESTED, with_stacks).min(hooks.unsettled - unrecorded);
    let torn = beyond(path::UNSPLIT, hooks.unseen) * u64::from(hooks.unsettled > 0);
    [
        (path::UNRECORDED, unrecorded),
        (path::REQUESTED, unsampled),
        (path::UNSPLIT, torn),
    ]
}

impl Walk {
    /// Its RSS.
    pub fn rss(&self) -> u64 {
        self.totals.rss
    }

    /// Keeps what is needed of `walked`, at which the process had `holdings`. The walk `before`
    /// it may know a runtime that has shut down since.
    pub fn new(walked: &Explanation, holdings: Holdings, before: &Self) -> Self {
        let mut runtimes = before.runtimes.clone();
        runtimes.extend(runtimes_makers(walked, &holdings));
        let blocks = sum(walked.heaps.iter().map(|heap| heap.live_blocks));
        Self {
            totals: Explanation {
                rss: walked.rss,
                pss: walked.pss,
                private: walked.private,
                anonymous: walked.anonymous,
                swapped: walked.swapped,
                entries: walked.entries.clone(),
                stacks: walked.stacks.clone(),
                ..Explanation::default()
            },
            header: (walked.resident_under(path::METADATA) / blocks.max(1)).min(LARGEST_HEADER),
            runtimes,
            holdings,
            ahead: ahead_of_events(walked),
            spare: Spare::of(walked),
            filling: untouched::filling(walked, &before.totals),
        }
    }

    fn changes(&self, now: &Holdings) -> BTreeMap<SiteId, SiteChange> {
        let mut changes = BTreeMap::<SiteId, SiteChange>::new();
        for &held in &self.holdings.stacks {
            changes.entry(held.stack).or_default().then = held;
        }
        for &held in &now.stacks {
            changes.entry(held.stack).or_default().now = held;
        }
        let is_of_pages = |site| (now.touched.as_ref()).is_some_and(|its| its.has(site));
        for &walked in (self.totals.stacks.iter()).filter(|one| !is_of_pages(one.stack)) {
            changes.entry(walked.stack).or_default().walked = walked;
        }
        changes
    }

    /// The stacks of first touches in `carried`. Those that the walk lacks share what it lacks
    /// past the hooks, and get no more than they touched.
    fn carry_touches(&self, now: &Touched, carried: &Explanation) -> BTreeMap<SiteId, u64> {
        let walked = &self.totals;
        let stacks = walked.stacks.iter().filter(|one| now.has(one.stack));
        let mut sums: BTreeMap<_, _> = stacks.map(|one| (one.stack, one.resident)).collect();
        let (before, after) = (
            touched::past_the_hooks(walked),
            touched::past_the_hooks(carried),
        );
        let all = sum(sums.values().copied());
        let kept = ratio(all.saturating_sub(before.saturating_sub(after)), all);
        (sums.values_mut()).for_each(|bytes| *bytes = scaled(*bytes, kept));
        let then = self.holdings.touched.as_ref();
        let found = sums.clone();
        // A later walk lacks the pages that were given back before it.
        let counted = match then {
            Some(then) if then.ts <= now.ts => &then.by_stack,
            _ => &found,
        };
        let gains = now.by_stack.iter().map(|(&site, &bytes)| {
            (
                site,
                bytes.saturating_sub(counted.get(&site).map_or(0, |&its| its)),
            )
        });
        let room = after.saturating_sub(before);
        let share = ratio(room, sum(gains.clone().map(|gain| gain.1)));
        for (site, bytes) in gains {
            *sums.entry(site).or_default() += scaled(bytes, share);
        }
        // A walk from before the sampling has no stacks for what it found.
        let whole = after + all.saturating_sub(before);
        let unseen = whole.saturating_sub(sum(sums.values().copied()));
        *sums.entry(now.unseen).or_default() += unseen;
        sums
    }

    /// What was shared at the walk is taken to be so still, as are files mapped since.
    fn private_part(&self, carried: &Entry) -> Option<u64> {
        self.totals.private?;
        let is_backed = |kind: &&str| path::is_under(&carried.path, kind);
        let rows = &self.totals.entries;
        let shared = match rows.binary_search_by(|row| row.path.cmp(&carried.path)) {
            Ok(index) => rows[index].resident - rows[index].private?,
            Err(_) if ["files", "shared"].iter().any(is_backed) => carried.resident,
            Err(_) => 0,
        };
        Some(carried.resident.saturating_sub(shared))
    }

    /// The ledger of `moment`, with no name or pid. There is none if RSS has fallen by more than
    /// the events and a purge can account for.
    pub fn carry_to(&self, moment: &Moment) -> Option<Explanation> {
        let (walked, then, now) = (&self.totals, &self.holdings, &moment.holdings);
        let entries = walked.entries.iter().map(|e| (e.path.clone(), e.clone()));
        let mut rows = Rows {
            rows: entries.collect(),
            room: moment.rss.cast_signed() - walked.rss.cast_signed(),
        };
        let changes = self.changes(now);
        let sum_of = |is_in_arenas, part: &dyn Fn(&SiteChange) -> u64| {
            let changes = changes.values();
            sum(changes
                .filter(|change| change.is_in_arenas() == is_in_arenas)
                .map(part))
        };
        let total = |part: &dyn Fn(&SiteChange) -> u64| sum_of(false, part);
        let objects_gained = sum_of(true, &|change| {
            change.gained() + change.gained_blocks() * change.now.rounding
        });
        let objects_lost = sum_of(true, &|change| {
            change.walked.resident - change.kept() + change.lost_blocks() * change.then.rounding
        });
        let objects_freed = rows.take(&[ARENAS_USED], objects_lost);
        let fragmented = rows.of(path::FRAGMENTED);

        let lost = total(&|change| change.walked.resident - change.kept());
        let lost_rounding = total(&|change| change.lost_blocks() * change.then.rounding);
        let freed = rows.take(&[path::REQUESTED, path::LIVE], lost)
            + rows.take(&[path::ROUNDING], lost_rounding)
            + rows.take(
                &[path::METADATA],
                total(&SiteChange::lost_blocks) * self.header,
            );
        let (mut mapped, mut untouched) = (Vec::new(), Vec::new());
        let in_variables = self.spare.in_variables(moment.stack_size);
        let mut elsewhere = in_variables + self.spare.thread_stacks;
        let bytes_of = |holdings: &Holdings, owner| holdings.anonymous.get(owner).map_or(0, |&b| b);
        for (owner, &before) in &then.anonymous {
            let (row, after) = (mapping_row(owner), bytes_of(now, owner));
            rows.take(&[&row], scaled(rows.of(&row), 1.0 - ratio(after, before)));
            // A mapping with no row is a runtime's, and may be resident under that name.
            let bytes = before.min(after).saturating_sub(rows.of(&row));
            match rows.of(&row) {
                0 => elsewhere = elsewhere.saturating_add(bytes),
                _ => untouched.push((Place::Mappings(row), bytes)),
            }
        }
        for (owner, &after) in &now.anonymous {
            let bytes = after.saturating_sub(bytes_of(then, owner));
            let row = match self.runtimes.get(owner) {
                Some(runtime) => format!("{runtime}/{NOT_WALKED}"),
                None => format!("mmap/{NOT_WALKED}/{}", path::escape(owner)),
            };
            mapped.push((row, bytes));
        }
        // New arenas may also hold objects that have come and gone.
        let in_arenas = format!("runtime/python/{NOT_WALKED}");
        let more_arenas = now.arenas.saturating_sub(then.arenas);
        mapped.push((
            in_arenas.clone(),
            more_arenas.saturating_sub(objects_gained),
        ));
        let [files, shared] = ["files", "shared"].map(|kind| format!("{kind}/{NOT_WALKED}"));
        let backed = walked.rss.saturating_sub(walked.anonymous);
        let walked_shared = walked.resident_under("shared").min(backed);
        rows.give(&shared, moment.shared_rss.saturating_sub(walked_shared));
        rows.give(
            &files,
            moment.file_rss.saturating_sub(backed - walked_shared),
        );
        let more_files = now.files.saturating_sub(then.files);
        let more_files = more_files.saturating_sub(rows.of(&files) + rows.of(&shared));
        mapped.push((files.clone(), more_files));

        let rounding = total(&|change| change.gained_blocks() * change.now.rounding);
        let gained = [
            (path::REQUESTED, total(&SiteChange::gained)),
            (path::ROUNDING, rounding),
            (ARENAS_USED, objects_gained),
            (
                path::METADATA,
                total(&SiteChange::gained_blocks) * self.header,
            ),
        ]
        .map(|(path, bytes)| (path.to_owned(), bytes));
        let wanted = sum(gained.iter().chain(&mapped).map(|want| want.1));
        let mut unplaced = total(&SiteChange::gained).min(wanted.saturating_sub(rows.room()));
        for (path, bytes) in self.ahead {
            unplaced -= rows.take(&[path], bytes.min(unplaced));
        }
        let small = total(&|change| change.gained() * u64::from(change.reuses_free_pages()));
        let reused = small.min(wanted.saturating_sub(rows.room()));
        rows.take(&[path::CACHED, path::RELEASABLE, path::FRAGMENTED], reused);
        let reused = objects_gained.min(wanted.saturating_sub(rows.room()));
        rows.take(&ARENAS_FREE, reused);
        // Large new blocks and mappings that are not all resident may not be so at all.
        if wanted - wanted / 10 > rows.room() {
            let large = total(&SiteChange::gained) - small;
            let sure = sum(gained.iter().map(|want| want.1)).saturating_sub(large);
            let doubtful = rows.room().saturating_sub(sure);
            rows.give(path::UNEXPLAINED, doubtful.min(in_variables));
        }
        let gained_share = rows.share_out(&gained);
        rows.share_out(&mapped);
        let in_heap = changes.iter().filter(|(_, change)| !change.is_in_arenas());
        let in_heap = in_heap.map(|(&site, change)| (Place::Blocks(site), change.untouched()));
        untouched.extend(in_heap.filter(|one| one.1 > 0));
        let placed = untouched::place(rows.room(), untouched, elsewhere, &self.filling);
        rows.give(path::REQUESTED, placed.in_blocks);
        let mut newly_touched = BTreeMap::new();
        for (place, bytes) in placed.each {
            match place {
                Place::Blocks(site) => _ = newly_touched.insert(site, bytes),
                Place::Mappings(row) => rows.give(&row, bytes),
            }
        }
        // Only a walk could tell what has become of the freed blocks' pages.
        rows.give(&in_arenas, objects_freed);
        rows.give(path::UNSPLIT, freed);
        rows.give(path::UNEXPLAINED, u64::MAX);
        rows.take(&[path::RELEASABLE], rows.room.unsigned_abs());
        if rows.room < 0 {
            return None;
        }

        let arenas_share = ratio(
            sum(ARENAS_FREE.iter().map(|row| rows.of(row))),
            sum(ARENAS_FREE.iter().map(|row| walked.resident_under(row))),
        );
        let pinned_share = ratio(rows.of(path::FRAGMENTED), fragmented);
        let stacks = changes.iter().map(|(&stack, change)| StackBytes {
            stack,
            resident: change.kept()
                + scaled(change.gained(), gained_share)
                + newly_touched.get(&stack).map_or(0, |&bytes| bytes),
            pinned: match change.is_in_arenas() {
                true => scaled(change.walked.pinned, arenas_share * change.kept_share()),
                false => scaled(change.walked.pinned, pinned_share * change.kept_share()),
            },
            ..StackBytes::default()
        });
        let anonymous = (moment.rss).saturating_sub(backed + rows.of(&files) + rows.of(&shared));
        let entries = rows.rows.into_values().map(|entry| Entry {
            how: entry.how.max(How::Estimated),
            private: self.private_part(&entry),
            ..entry
        });
        let entries: Vec<_> = entries.filter(|e| e.resident + e.swapped > 0).collect();
        let mut carried = Explanation {
            rss: moment.rss,
            pss: (walked.pss + moment.rss).saturating_sub(walked.rss),
            anonymous,
            swapped: walked.swapped,
            carried_from: Some(walked.rss),
            private: Entry::private_of(&entries),
            entries,
            mapped: now.mapped.clone(),
            stacks: stacks.filter(|s| s.resident + s.pinned > 0).collect(),
            ..Explanation::default()
        };
        if let Some(now) = &now.touched {
            let sums = self.carry_touches(now, &carried);
            carried.stacks.extend(touched::stacks_of(sums));
            carried.stacks.sort_unstable_by_key(|one| one.stack);
        }
        Some(carried)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Stacks 0 and on, each with its MiB and its number of blocks, and the MiB mapped by `pool`.
    fn holdings(stacks: &[(u64, u64)], pool: u64) -> Holdings {
        let held = (0..).zip(stacks).map(|(stack, &(mib, blocks))| Held {
            are_small_objects: false,
            stack: SiteId(stack),
            requested: mib * MIB,
            blocks,
            rounding: 0,
        });
        Holdings {
            arenas: 0,
            stacks: held.collect(),
            anonymous: [("pool".to_owned(), pool * MIB)].into(),
            ..Holdings::default()
        }
    }

    /// Carries a walk of 4 MiB of files, 30 free, and 20 resident of stack 0's 60.
    fn carried(rss: u64, now: Holdings) -> Option<Explanation> {
        let rows = [("files", 4), (path::FRAGMENTED, 30), (path::REQUESTED, 20)];
        let entries = rows.map(|(path, mib)| Entry {
            path: path.to_owned(),
            resident: mib * MIB,
            ..Entry::default()
        });
        let walked = Explanation {
            rss: 54 * MIB,
            anonymous: 50 * MIB,
            entries: entries.into(),
            stacks: vec![StackBytes {
                resident: 20 * MIB,
                ..StackBytes::default()
            }],
            ..Explanation::default()
        };
        Walk::new(&walked, holdings(&[(60, 1)], 0), &Walk::default()).carry_to(&Moment {
            rss: rss * MIB,
            file_rss: 4 * MIB,
            shared_rss: 0,
            stack_size: 0,
            holdings: now,
        })
    }

    #[track_caller]
    fn check(rss: u64, now: Holdings, rows: &str, stacks: &[u64]) {
        let ledger = carried(rss, now).unwrap();
        let mib = |bytes: u64| (bytes + MIB / 2) / MIB;
        let text =
            |e: &Entry| format!("{} {}", e.path.rsplit('/').next().unwrap(), mib(e.resident));
        let shown = ledger.entries.iter().filter(|e| mib(e.resident) > 0);
        assert_eq!(shown.map(text).collect::<Vec<_>>().join(", "), rows);
        assert_eq!(ledger.resident_under(""), rss * MIB);
        assert!(ledger.entries.iter().all(|e| e.how == How::Estimated));
        let resident = ledger.stacks.iter().map(|stack| mib(stack.resident));
        assert_eq!(resident.collect::<Vec<_>>(), stacks);
    }

    #[test]
    fn a_new_block_gets_the_growth_before_an_old_untouched_one() {
        let now = || holdings(&[(60, 1), (120, 1)], 0);
        check(
            174,
            now(),
            "files 4, fragmented 30, requested 140",
            &[20, 120],
        );
        check(
            104,
            now(),
            "files 4, fragmented 30, requested 70",
            &[20, 50],
        );
        check(
            184,
            now(),
            "files 4, fragmented 30, requested 150",
            &[30, 120],
        );
    }

    #[test]
    fn blocks_that_were_allocated_during_the_walk_are_not_counted_against_themselves() {
        // The live set had 4 MiB when it was copied, 11 when it was walked, and has 19 now.
        let exact = [
            (path::REQUESTED, 4),
            (path::UNRECORDED, 5),
            (path::UNSPLIT, 2),
        ];
        let sampled = [
            (path::REQUESTED, 9),
            (path::UNRECORDED, 0),
            (path::UNSPLIT, 2),
        ];
        for (rows, unsettled, unseen, expected) in
            [(exact, 5, 0, 19), (sampled, 5, 0, 19), (exact, 0, 5, 12)]
        {
            let entry = |(path, mib): (&str, u64)| Entry {
                path: path.to_owned(),
                resident: mib * MIB,
                ..Entry::default()
            };
            let walked = Explanation {
                rss: 11 * MIB,
                anonymous: 11 * MIB,
                entries: rows.map(entry).into(),
                stacks: vec![StackBytes {
                    resident: 4 * MIB,
                    ..StackBytes::default()
                }],
                hooks: Some(crate::HookCoverage {
                    unsettled: unsettled * MIB,
                    unseen: unseen * MIB,
                    ..Default::default()
                }),
                ..Explanation::default()
            };
            let walk = Walk::new(&walked, holdings(&[(4, 4096)], 0), &Walk::default());
            let now = Moment {
                rss: 19 * MIB,
                file_rss: 0,
                shared_rss: 0,
                stack_size: 0,
                holdings: holdings(&[(19, 19 * 1024)], 0),
            };
            let ledger = walk.carry_to(&now).unwrap();
            let figures = [
                ledger.stacks[0].resident,
                ledger.resident_under(path::REQUESTED),
            ];
            assert_eq!(figures.map(|bytes| bytes.div_ceil(MIB)), [expected; 2]);
        }
    }

    #[test]
    fn stacks_that_touched_pages_since_the_walk_share_the_growth() {
        let now = |first, second| Holdings {
            touched: Some(Touched {
                ts: 1,
                by_stack: [(SiteId(1), first * MIB), (SiteId(2), second * MIB)].into(),
                unseen: SiteId(3),
            }),
            ..holdings(&[], 0)
        };
        let stacks = |now| {
            let stacks = carried(94, now).unwrap().stacks.into_iter();
            let mib = |one: StackBytes| (one.stack.0, (one.resident + MIB / 2) / MIB);
            stacks.map(mib).collect::<Vec<_>>()
        };
        assert_eq!(stacks(now(60, 20)), [(1, 30), (2, 10)]);
        assert_eq!(stacks(now(6, 2)), [(1, 6), (2, 2), (3, 32)]);
    }

    #[test]
    fn small_blocks_fill_free_pages() {
        let now = holdings(&[(60, 1), (50, 1 << 20)], 0);
        check(84, now, "files 4, fragmented 10, requested 70", &[20, 50]);
    }

    #[test]
    fn a_reservation_takes_nothing_from_the_heap() {
        let now = holdings(&[(60, 1), (10, 1)], 4096);
        let rows = "files 4, fragmented 30, requested 30, pool 90";
        check(154, now, rows, &[20, 10]);
    }

    #[test]
    fn a_runtimes_new_mappings_stay_its_own_after_it_has_shut_down() {
        let ledger = |path: &str| Explanation {
            rss: 2 * MIB,
            anonymous: 2 * MIB,
            entries: vec![Entry {
                path: path.to_owned(),
                resident: 2 * MIB,
                ..Entry::default()
            }],
            ..Explanation::default()
        };
        let first = Walk::new(
            &ledger("runtime/v8/old"),
            holdings(&[], 8),
            &Walk::default(),
        );
        let last = Walk::new(&ledger(path::RELEASABLE), holdings(&[], 0), &first);
        let moment = Moment {
            rss: 112 * MIB,
            file_rss: 0,
            shared_rss: 10 * MIB,
            stack_size: 0,
            holdings: holdings(&[], 200),
        };
        let peak = last.carry_to(&moment).unwrap();
        let rows = ["runtime/v8", "shared", "mmap", "files"];
        assert_eq!(
            rows.map(|row| peak.resident_under(row) / MIB),
            [100, 10, 0, 0]
        );
    }

    #[test]
    fn growth_that_no_event_covers_is_unexplained() {
        let rows = "files 4, fragmented 30, requested 60, unexplained 60";
        check(154, holdings(&[(60, 1)], 0), rows, &[60]);
    }

    #[test]
    fn growth_that_could_lie_in_several_places_goes_to_none() {
        // Stack 0 has 20 MiB resident of 60. Returns the MiB that 40 more leave to it and to nobody.
        let placed = |label: &str, spare: u64, stack: u64, now: &[(u64, u64)], is_filling| {
            let mut region = ptally_process::Region {
                end: ptally_process::Address(spare * MIB),
                ..Default::default()
            };
            region.protection.write = true;
            let walked = Explanation {
                rss: 20 * MIB,
                anonymous: 20 * MIB,
                entries: vec![Entry {
                    path: path::REQUESTED.to_owned(),
                    resident: 20 * MIB,
                    ..Entry::default()
                }],
                stacks: vec![StackBytes {
                    resident: 20 * MIB,
                    ..StackBytes::default()
                }],
                regions: vec![crate::MapRegion {
                    region,
                    label: label.to_owned(),
                    parts: Vec::new(),
                }],
                ..Explanation::default()
            };
            let then = || holdings(&[(60, 1)], 0);
            let first = Walk::new(&walked, then(), &Walk::default());
            let second = Walk::new(&walked, then(), &first);
            let moment = Moment {
                rss: 60 * MIB,
                file_rss: 0,
                shared_rss: 0,
                stack_size: stack * MIB,
                holdings: holdings(now, 0),
            };
            let ledger = if is_filling { first } else { second }.carry_to(&moment);
            let ledger = ledger.unwrap();
            let heap = ledger.resident_under("heap");
            assert_eq!(sum(ledger.stacks.iter().map(|one| one.resident)), heap);
            [heap, ledger.resident_under(path::UNEXPLAINED)].map(|bytes| bytes / MIB)
        };
        let same = [(60, 1)];
        assert_eq!(placed("bss: app", 0, 0, &same, false), [60, 0]);
        assert_eq!(placed("bss: app", 50, 0, &same, false), [20, 40]);
        assert_eq!(placed("bss: app", 10, 0, &same, false), [50, 10]);
        assert_eq!(placed("stack: worker", 8, 0, &same, false), [52, 8]);
        assert_eq!(placed("bss: app", 0, 6, &same, false), [54, 6]);
        assert_eq!(placed("bss: app", 50, 0, &same, true), [60, 0]);
        assert_eq!(
            placed("bss: app", 50, 0, &[(60, 1), (40, 1)], false),
            [60, 0]
        );
        assert_eq!(
            placed("bss: app", 50, 0, &[(60, 1), (200, 1)], false),
            [20, 40]
        );
    }

    #[test]
    fn freed_blocks_leave_or_stay_as_rss_says() {
        check(34, holdings(&[], 0), "files 4, fragmented 30", &[]);
        check(
            54,
            holdings(&[], 0),
            "files 4, fragmented 30, unsplit 20",
            &[],
        );
        assert_eq!(carried(10, holdings(&[], 0)), None);
    }
}
