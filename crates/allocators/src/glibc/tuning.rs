//! The settings in force, from `mp_`, and the variables that change them.

use ptally_process::{Address, Process, Remedy};

/// Where both thresholds and the pad start.
pub(super) const DEFAULT_THRESHOLD: u64 = 128 << 10;

/// What `mp_` holds of the settings, whether a variable, `mallopt` or malloc itself set them.
#[derive(Clone, Copy)]
pub(super) struct Tuning {
    pub trim_threshold: u64,
    pub top_pad: u64,
    pub mmap_threshold: u64,
    /// 0 if the number of CPUs decides.
    pub arena_max: u64,
    /// Whether the thresholds follow the largest mapped block that was freed.
    pub is_dynamic: bool,
}

impl Tuning {
    /// Reads the five words that `mp_` starts with, given where its `ints` are.
    pub fn read(process: &Process, ints: Address) -> Option<Self> {
        /// Before 2.35, from then on, and with the mode of huge pages as well.
        const OFFSETS: [u64; 3] = [40, 60, 68];
        const DEFAULT_ARENA_TEST: u64 = 8;
        let starts = OFFSETS
            .into_iter()
            .filter_map(|offset| ints.checked_sub(offset));
        let records = starts.filter(|start| start.is_aligned(8));
        let [trim_threshold, top_pad, mmap_threshold, _, arena_max] = records
            .filter_map(|start| process.record::<5>(start))
            .min_by_key(|words| words[3] != DEFAULT_ARENA_TEST)?;
        Some(Self {
            trim_threshold,
            top_pad,
            mmap_threshold,
            arena_max,
            is_dynamic: process.u32(ints + 12)? == 0,
        })
    }

    pub fn has_grown(self) -> bool {
        self.is_dynamic && self.mmap_threshold > DEFAULT_THRESHOLD
    }
}

/// A setting of malloc's.
#[derive(Clone, Copy)]
pub(super) struct Tunable {
    key: &'static str,
    /// The older variable, which every release reads.
    alias: Option<&'static str>,
}

impl Tunable {
    pub const ARENA_MAX: Self = Self::new("glibc.malloc.arena_max", Some("MALLOC_ARENA_MAX"));
    pub const HUGETLB: Self = Self::new("glibc.malloc.hugetlb", None);
    pub const MXFAST: Self = Self::new("glibc.malloc.mxfast", None);
    pub const TOP_PAD: Self = Self::new("glibc.malloc.top_pad", Some("MALLOC_TOP_PAD_"));
    pub const MMAP_THRESHOLD: Self = Self::new(
        "glibc.malloc.mmap_threshold",
        Some("MALLOC_MMAP_THRESHOLD_"),
    );
    pub const TRIM_THRESHOLD: Self = Self::new(
        "glibc.malloc.trim_threshold",
        Some("MALLOC_TRIM_THRESHOLD_"),
    );

    const fn new(key: &'static str, alias: Option<&'static str>) -> Self {
        Self { key, alias }
    }

    /// What the environment gives it. `GLIBC_TUNABLES` overrides the alias.
    pub fn in_environment(self, process: &Process) -> Option<String> {
        let tunables = process.options("GLIBC_TUNABLES", ":", '=');
        (tunables.get(self.key).map(str::to_owned)).or_else(|| process.variable(self.alias?))
    }

    /// Gives each of `tunables` the `value`, in the variable that counts.
    pub fn set(process: &Process, tunables: &[Self], value: u64) -> Remedy {
        let (listed, value) = (
            process.options("GLIBC_TUNABLES", ":", '='),
            value.to_string(),
        );
        let (mut variables, mut changes) = (Vec::new(), Vec::new());
        for Self { key, alias } in tunables {
            match alias.filter(|_| listed.get(key).is_none()) {
                Some(alias) => variables.push((alias.to_owned(), value.clone())),
                None => changes.push((*key, &*value)),
            }
        }
        variables.extend((!changes.is_empty()).then(|| listed.with(&changes)));
        Remedy::setting(variables)
    }
}
