//! Why jemalloc keeps memory beside its blocks, and the options that stop it.

use super::build::Build;
use crate::{Heap, Host, Overhead, Sink};
use ptally_process::{Module, Options, Process, Remedy};

const DIRTY: &str = "dirty_decay_ms";
const MUZZY: &str = "muzzy_decay_ms";

/// Resident bytes beside the blocks.
#[derive(Default)]
pub(super) struct Kept {
    /// Free extents that have not been purged.
    pub dirty: u64,
    /// Free extents that were given up with `MADV_FREE`.
    pub muzzy: u64,
    /// The extra page of each large block.
    pub padding: u64,
}

/// The options of one copy of jemalloc, as it read them at the start.
pub(super) struct Conf {
    /// Those of its variable, if the variable's name is known.
    variable: Option<Options>,
    /// Those that the program was built with, which the variable overrides.
    built_in: Options,
}

impl Conf {
    pub fn read(process: &Process, module: Option<&Module>, build: &Build) -> Self {
        const LONGEST: u64 = 4096;
        let name = build.variable.as_deref();
        let programs = process.modules().iter().filter(|m| m.is_executable());
        let built_in = programs.chain(module).find_map(|module| {
            let symbol = process.symbol_in(module, &name?.to_lowercase())?;
            process.c_string(process.pointer(symbol)?, LONGEST)
        });
        Self {
            variable: name.map(|name| process.options(name, ",", ':')),
            built_in: Options::new("", built_in.as_deref(), ",", ':'),
        }
    }

    fn get(&self, key: &str) -> Option<&str> {
        let in_variable = self.variable.as_ref().and_then(|options| options.get(key));
        in_variable.or_else(|| self.built_in.get(key))
    }

    /// Makes those of `changes` that are not in force, if there are any.
    fn set(&self, changes: &[(&str, &str)]) -> Option<Remedy> {
        let mut changes = changes.to_vec();
        changes.retain(|&(key, value)| self.get(key) != Some(value));
        changes.first()?;
        Some(match &self.variable {
            Some(options) => Remedy::setting([options.with(&changes)]),
            None => Remedy::new(format!(
                "add {} to the MALLOC_CONF that this build reads, which may have a prefix",
                self.built_in.with(&changes).1
            )),
        })
    }
}

pub(super) fn advise(process: &Process, heap: &mut Heap<impl Sink>, conf: &Conf, kept: &Kept) {
    on_decay(process, heap, conf, kept);
    // The option does not undo a program's own `MADV_HUGEPAGE`.
    if process.regions().iter().any(|region| region.huge > 0)
        && (conf.get("thp") == Some("always") || process.target().has_huge_pages_by_default())
    {
        heap.without_huge_pages(conf.set(&[("thp", "never")]));
    }
    let cached = heap.totals().cached;
    // Without a purge, the blocks would only move from the caches to dirty pages.
    let no_caches = [("tcache", "false"), (DIRTY, "0")];
    let remedy = match conf
        .set(&no_caches)
        .filter(|_| conf.get("tcache") != Some("false"))
    {
        Some(setting) => setting.then(
            ", which slows allocation; or call `mallctl(\"thread.tcache.flush\")` in a thread \
             before it idles",
        ),
        None => Remedy::new("call `mallctl(\"tcache.flush\")` on the program's own caches"),
    };
    let text = "is in jemalloc's thread caches, which stats.allocated counts as in use and no \
                purge empties";
    heap.finding(Overhead::ThreadCaches, cached, text, remedy.saving(cached));

    // 5.3.0 documents an option `cache_oblivious`, but rejects it.
    let remedy = Remedy::new(
        "allocate these blocks together in larger ones, or build jemalloc with \
         --disable-cache-oblivious",
    );
    let text = "is the extra page that jemalloc gives each block of 16 KiB or more";
    heap.finding(
        Overhead::Padding,
        kept.padding,
        text,
        remedy.saving(kept.padding),
    );
}

fn on_decay(process: &Process, heap: &mut Heap<impl Sink>, conf: &Conf, kept: &Kept) {
    let Kept { dirty, muzzy, .. } = *kept;
    let purge = Host::of(process).purge();
    // A few dirty pages are the price of speed, and not worth a purge at every free.
    let (kind, bytes, text, changes) = if dirty < muzzy / 8 {
        let text = "is in jemalloc's muzzy pages, which were given up with MADV_FREE and count as \
                    resident until the kernel needs them";
        (Overhead::Muzzy, muzzy, text.to_owned(), &[(MUZZY, "0")][..])
    } else {
        let has_thread = (process.threads().iter()).any(|thread| thread.name == "jemalloc_bg_thd");
        let when = match (conf.get(DIRTY), has_thread) {
            (Some("-1"), _) => "which it is set never to purge",
            (_, true) => "which its background thread purges only after their decay time",
            (_, false) => "which it purges only while the program keeps allocating",
        };
        let turns_muzzy = muzzy > 0 || conf.get(MUZZY).is_some();
        let changes = &[(DIRTY, "0"), (MUZZY, "0")][..1 + usize::from(turns_muzzy)];
        let text = format!("is free in jemalloc's dirty pages, {when}");
        (Overhead::Releasable, dirty + muzzy, text, changes)
    };
    let remedy = match conf.set(changes) {
        Some(setting) => setting.then(&format!(
            ", at the cost of page faults; {purge} returns it once"
        )),
        // The program has changed the times since, with `mallctl`.
        None => Remedy::new(format!("{purge} returns it")),
    };
    heap.finding(kind, bytes, text, remedy.saving(bytes));
}
