//! Keeps the agent's memory out of the program's limit on address space, `ulimit -v`.
//!
//! The kernel's limit is kept higher than the one that the program is shown, by as much as the
//! agent has mapped. Where a hard limit from before ptally forbids that, the agent stays small.

use crate::seccomp::{self, Syscall};
use crate::sys;
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use core::sync::atomic::{AtomicBool, AtomicUsize};

pub const RLIMIT_AS: usize = 9;
const UNLIMITED: usize = usize::MAX;
/// A hard limit cannot be raised again, so one that the program sets leaves this much to grow in.
const RESERVE: usize = 4 << 30;
/// Covers what another thread maps while the limit is being raised.
const SLACK: usize = 256 << 10;
/// Past one part in this many of a limit that it cannot raise, the agent maps only what it must.
const SHARE: usize = 1024;
/// About what it must.
const LEAST: usize = 1 << 20;

/// The soft and the hard limit.
pub type Limits = [usize; 2];

struct Shared([AtomicUsize; 2]);

impl Shared {
    fn get(&self) -> Limits {
        self.0.each_ref().map(|limit| limit.load(Relaxed))
    }

    fn set(&self, [soft, hard]: Limits) {
        self.0[0].store(soft, Relaxed);
        self.0[1].store(hard, Relaxed);
    }
}

/// The kernel's limits as the agent last set them, and the program's that they stand for.
static REAL: Shared = Shared([const { AtomicUsize::new(UNLIMITED) }; 2]);
static SHOWN: Shared = Shared([const { AtomicUsize::new(UNLIMITED) }; 2]);
/// The bytes that the agent has mapped.
static MAPPED: AtomicUsize = AtomicUsize::new(0);
static RAISING: AtomicBool = AtomicBool::new(false);
/// There is no limit, and for the moment none can be set.
static IS_UNLIMITED: AtomicBool = AtomicBool::new(false);

/// Runs `work`, which maps several things while no other thread can be in a hook. If there is no
/// limit, as usual, the kernel is asked only once.
pub fn asking_once<T>(work: impl FnOnce() -> T) -> T {
    IS_UNLIMITED.store(real() == Some([UNLIMITED; 2]), Relaxed);
    let result = work();
    IS_UNLIMITED.store(false, Relaxed);
    result
}

/// The kernel's limits.
fn real() -> Option<Limits> {
    match IS_UNLIMITED.load(Relaxed) {
        true => Some([UNLIMITED; 2]),
        false => sys::limits(RLIMIT_AS),
    }
}

/// What a new image must know: the real limits and the shown.
pub fn inherited_state() -> [Limits; 2] {
    [REAL.get(), SHOWN.get()]
}

pub fn inherit([real, shown]: [Limits; 2]) {
    REAL.set(real);
    SHOWN.set(shown);
}

/// The program's limits if the kernel's are `real`. One that was set past the hooks is as it is.
pub fn shown(real: Limits) -> Limits {
    let [set, shown] = inherited_state();
    [0, 1].map(|at| {
        if real[at] == set[at] {
            shown[at]
        } else {
            real[at]
        }
    })
}

fn soft_for(shown: usize, hard: usize) -> usize {
    shown.saturating_add(MAPPED.load(SeqCst) + SLACK).min(hard)
}

/// Counts `bytes` as the agent's, and raises the limit by as much if it can.
pub fn cover(bytes: usize) {
    // No hook would hide the change from the program.
    if cfg!(placed) {
        return;
    }
    let mut covered = MAPPED.fetch_add(bytes, SeqCst);
    while covered != MAPPED.load(SeqCst) && !RAISING.swap(true, SeqCst) {
        covered = MAPPED.load(SeqCst);
        if let Some(real @ [soft, hard]) = real() {
            let shown = shown(real);
            let raised = [soft_for(shown[0], hard), hard];
            if raised[0] > soft && sys::set_address_limits(0, raised) {
                inherit([raised, shown]);
            }
        }
        RAISING.store(false, SeqCst);
    }
}

/// The program's limit, if `bytes` more of the agent's would count against it.
pub fn binding(bytes: usize) -> Option<usize> {
    let real = real().unwrap_or(REAL.get());
    let can_raise =
        !cfg!(placed) && seccomp::allows(&[Syscall::GetLimit, Syscall::SetAddressLimit]);
    let (soft, most) = (shown(real)[0], real[usize::from(can_raise)]);
    (soft.saturating_add(MAPPED.load(SeqCst) + bytes) > most).then_some(soft)
}

/// Whether `bytes` more would be too much of the program's limit for the agent to take by choice.
pub fn is_costly(bytes: usize) -> bool {
    binding(bytes).is_some_and(|limit| MAPPED.load(Relaxed).max(LEAST) + bytes > limit / SHARE)
}

/// Gives the program the limits that it `wants`, through `set`, which returns whether it worked.
pub fn change(wants @ [soft, hard]: Limits, set: impl FnOnce(&Limits) -> bool) {
    let Some(real) = sys::limits(RLIMIT_AS).filter(|_| soft <= hard) else {
        set(&wants);
        return;
    };
    let roomy = hard.saturating_add(RESERVE);
    let hard = match hard > shown(real)[1] {
        // Only a privileged program may, so the kernel must see a rise too.
        true => roomy.max(real[1].saturating_add(1)),
        false => roomy.min(real[1]),
    };
    let real = [soft_for(soft, hard), hard];
    if set(&real) {
        inherit([real, wants]);
    }
}

/// Makes the shown limits the real ones of `pid`, 0 for this process, which runs without the agent.
pub fn hand_over(pid: u32) {
    if let Some(real) = sys::limits(RLIMIT_AS).filter(|&real| real != shown(real)) {
        sys::set_address_limits(pid, shown(real));
    }
}
