//! One Go program's profile, turned into the changes of its sites.

use crate::heap::peak::{Draw, Peak};
use crate::heap::tally::{Tally, Weighed, add, weight};
use crate::model::{Model, Place};
use crate::modules::ModuleId;
use crate::space::NOW;
use crate::stacks::Frame;
use crate::unwind::note_mapping;
use ptally_binary::{GoProfileVariables, GoUnwind};
use ptally_frames::Memory;
use ptally_os::linux::tasks;
use ptally_process::Address;
use ptally_runtimes::go::profile::{Bucket, Counts};
use ptally_store::{Blocks, CallsiteId, GO_HEAP, Upid};
use rustc_hash::FxHashMap;
use std::fs::{self, File};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::PathBuf;
use std::rc::Rc;

/// The memory for one pass over a profile.
type Pages<'a> = ptally_runtimes::blocks::Blocks<'a, 4096>;

const OFF: &str = "it is a Go program whose heap profile is off, as the linker leaves it when nothing \
    reads it. `runtime.MemProfileRate = 512 << 10` at the start of `main` switches it on";
const UNKNOWN: &str = "it is a Go program whose heap profile is not laid out as in a known version";
/// Reading a profile is to take one part in so many of the time.
const PACE: u64 = 200;
/// Far more than the runtime's table has places. A list that is longer is a loop.
const MOST_BUCKETS: usize = 1 << 20;
/// No version of Go cuts a stack that is shorter.
const LEAST_CUT_DEPTH: usize = 32;

pub(super) enum Found {
    Go(Box<Program>),
    /// It is still ptally's child, before its exec.
    NotYet,
    Other,
}

/// A bucket, and what has been added to its site.
struct Followed {
    counters: u64,
    size: u64,
    site: u32,
    /// `allocated` leaves out the garbage that is yet to be freed, so that it is never live.
    counted: Counts,
    /// How many objects that garbage is.
    uncounted: u64,
    /// What `counted` was written as: allocated, and freed.
    written: [Blocks; 2],
}

pub(super) struct Program {
    pub upid: Upid,
    pub tally: Tally,
    /// Mean bytes between samples; 0 until the profile has been read.
    pub rate: u64,
    /// Why it has no figures, or no more of them.
    pub unseen: Option<&'static str>,
    pub is_calm: bool,
    pub is_closed: bool,
    /// It stays bound to its image, so a later one under the same pid is never read.
    memory: Rc<File>,
    module: ModuleId,
    bias: u64,
    variables: GoProfileVariables,
    newest: u64,
    buckets: Vec<Followed>,
    sites: FxHashMap<CallsiteId, u32>,
    next_read: u64,
}

impl Program {
    pub fn find(upid: Upid, model: &mut Model, now: u64) -> Found {
        let pid = model.processes.get(upid).row.pid;
        let link = PathBuf::from(format!("/proc/{pid}/exe"));
        let identity = |path: &_| fs::metadata(path).map(|file| (file.dev(), file.ino())).ok();
        let (Ok(path), Some(file)) = (link.read_link(), identity(&link)) else {
            return Found::Other;
        };
        if Some(file) == identity(&PathBuf::from("/proc/self/exe")) {
            return Found::NotYet;
        }
        let module = model.modules.open(&path, None, [link.clone()]);
        let object = model.modules.get(module).object.clone();
        let Some(object) = object.filter(|object| object.is_go()) else {
            return Found::Other;
        };
        let mappings = tasks::code_mappings(pid.main_thread()).unwrap_or_default();
        let Some(code) = (mappings.iter()).find(|code| code.executable && code.path == path) else {
            return Found::NotYet;
        };
        let (space, thread) = (model.processes.space_mut(upid), pid.main_thread());
        note_mapping(space, &mut model.modules, thread, code, Some(link), now);
        let bias = space.find(code.range.start, NOW).map(|found| found.bias);
        let why = match (
            File::open(format!("/proc/{pid}/mem")),
            object.go_profile_variables(),
            bias,
        ) {
            (Ok(memory), Some(variables), Some(bias)) => {
                return Found::Go(Box::new(Self {
                    upid,
                    tally: Tally::default(),
                    rate: 0,
                    unseen: Some(crate::heap::lifecycle::GO),
                    is_calm: false,
                    is_closed: false,
                    memory: Rc::new(memory),
                    module,
                    bias,
                    variables,
                    newest: 0,
                    buckets: Vec::new(),
                    sites: FxHashMap::default(),
                    next_read: 0,
                }));
            }
            (Err(error), ..) => format!("it is a Go program whose memory cannot be read: {error}"),
            _ => UNKNOWN.to_owned(),
        };
        model.processes.row_mut(upid).heap_unseen = Some(why);
        Found::Other
    }

    pub fn tick(&mut self, tree: &mut Peak, model: &mut Model, now: u64) {
        if !model.processes.running().contains(&self.upid) {
            self.close(tree, model, now);
        } else if now >= self.next_read {
            let start = ptally_os::linux::vitals::thread_cpu_time();
            let is_first = self.buckets.is_empty();
            self.read(tree, model, now);
            // The first pass also inflates and indexes the program's tables.
            let cost = ptally_os::linux::vitals::thread_cpu_time() - start;
            self.next_read = now + if is_first { 0 } else { cost * PACE };
        }
    }

    pub fn close(&mut self, tree: &mut Peak, model: &mut Model, now: u64) {
        if std::mem::replace(&mut self.is_closed, true) {
            return;
        }
        self.read(tree, model, now);
        for bucket in &mut self.buckets {
            bucket.counted.allocated += bucket.uncounted;
            bucket.counted.freed += bucket.uncounted;
        }
        self.write(tree, now);
        if !model.processes.running().contains(&self.upid) {
            self.tally.end(tree, now);
        }
    }

    fn read(&mut self, tree: &mut Peak, model: &mut Model, now: u64) -> Option<()> {
        self.is_calm = true;
        let file = Rc::clone(&self.memory);
        let file = |at: Address, buffer: &mut [u8]| file.read_exact_at(buffer, at.0).ok();
        let memory = Pages::of(&file);
        let rate = memory.field(self.bias, self.variables.rate)?;
        let newest = memory.field(self.bias, self.variables.buckets)?;
        let why_not = match rate.cast_signed() {
            ..=0 => Some(OFF),
            _ if self.follow_new(&memory, newest, model, now).is_none() => Some(UNKNOWN),
            _ => None,
        };
        let mut understood = self.buckets.is_empty();
        for bucket in self.buckets.iter_mut().filter(|_| why_not.is_none()) {
            let Some(counts) = Counts::read(&memory, bucket.counters, bucket.size) else {
                continue;
            };
            understood = true;
            // What has been written cannot be taken back.
            let counted = &mut bucket.counted;
            counted.freed = counted.freed.max(counts.freed);
            counted.allocated = counted
                .allocated
                .max(counted.freed)
                .max(counts.freed + counts.in_use);
            bucket.uncounted = counts.allocated.saturating_sub(counted.allocated);
        }
        // A process that ends during the pass fails every read.
        Pages::of(&file).field(self.bias, self.variables.rate)?;
        let why_not = why_not.or((!understood).then_some(UNKNOWN));
        let has_figures = self.tally.peak.size > 0;
        self.unseen = why_not.filter(|&why| !has_figures || why == OFF);
        if why_not.is_none() {
            self.rate = rate;
            self.write(tree, now);
        }
        Some(())
    }

    /// Adds the buckets from `newest` down to those that are known.
    fn follow_new(
        &mut self,
        memory: &Pages,
        newest: u64,
        model: &mut Model,
        now: u64,
    ) -> Option<()> {
        let (mut new, mut at) = (Vec::new(), newest);
        let mut seen = rustc_hash::FxHashSet::default();
        while at != self.newest {
            let fits = self.buckets.len() + new.len() < MOST_BUCKETS && seen.insert(at);
            let bucket = Bucket::read(memory, at).filter(|_| fits)?;
            at = bucket.older;
            new.push((
                bucket.counters,
                bucket.size,
                self.site_of(&bucket, model, now)?,
            ));
        }
        self.newest = newest;
        let follow = |(counters, size, site)| Followed {
            counters,
            size,
            site,
            counted: Counts::default(),
            uncounted: 0,
            written: Default::default(),
        };
        self.buckets.extend(new.into_iter().rev().map(follow));
        Some(())
    }

    fn site_of(&mut self, bucket: &Bucket, model: &mut Model, now: u64) -> Option<u32> {
        let (upid, module) = (self.upid, self.module);
        let object = model.modules.get(module).object.as_ref()?;
        let in_file = bucket.stack.iter().map(|pc| pc.wrapping_sub(self.bias));
        let calls = object.go_profile_stack(&in_file.collect::<Vec<_>>());
        let has_root = |&call: &u64| object.go_unwind(call) == Some(GoUnwind::Root);
        let is_cut = bucket.stack.len() >= LEAST_CUT_DEPTH && !calls.last().is_some_and(has_root);
        let frames = (calls.into_iter().rev()).map(|address| Frame::Native { module, address });
        let frames = is_cut.then_some(Frame::Truncated).into_iter().chain(frames);
        let callsite = model.stacks.intern(frames);
        Some(*self.sites.entry(callsite).or_insert_with(|| {
            let main = model.processes.get(upid).row.pid.main_thread();
            let utid = model.processes.thread(upid, main, "", now);
            let place = Place {
                upid,
                utid,
                callsite,
            };
            self.tally
                .add_site(model.new_site(place, Some(GO_HEAP.into()), None))
        }))
    }

    /// Brings the sites up to the counts. The frees go first, so that no false peak lies between.
    fn write(&mut self, tree: &mut Peak, now: u64) {
        for is_free in [true, false] {
            for bucket in &mut self.buckets {
                let objects = if is_free {
                    bucket.counted.freed
                } else {
                    bucket.counted.allocated
                };
                let total = weigh(objects, bucket.size, self.rate);
                let mut blocks = total;
                let written = std::mem::replace(&mut bucket.written[usize::from(is_free)], total);
                if written == total {
                    continue;
                }
                add(&mut blocks, -1, written);
                let change = Weighed {
                    blocks,
                    draw: Draw::Sum,
                    added: 0,
                };
                match is_free {
                    true => self.tally.free(bucket.site, change, tree),
                    false => self.tally.allocate(bucket.site, change, tree, now),
                }
                self.is_calm = false;
            }
        }
    }
}

/// What so many sampled `objects` stand for. Like `pprof`, it takes the rate to have been constant.
fn weigh(objects: u64, size: u64, rate: u64) -> Blocks {
    let each = if rate > 1 { weight(size, rate) } else { 1.0 };
    let (count, bytes) = (objects as f64 * each, size as f64 * each);
    Blocks {
        size: (count * size as f64) as i64,
        count: count.round() as i64,
        variance: objects as f64 * bytes * bytes * (1.0 - 1.0 / each),
    }
}
