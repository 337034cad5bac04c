//! Follows the loader's list of modules, so that the recorder opens each while its file exists.

use crate::facts::{Fact, Facts};
use crate::hooks::offers::offer;
use crate::modules::{announce, was_ever_announced};
use crate::session::Session;
use crate::{elf, generation};
use core::sync::atomic::{AtomicU64, Ordering::Relaxed};

static LOADS: AtomicU64 = AtomicU64::new(0);

static UNLOADS: AtomicU64 = AtomicU64::new(0);

/// Announces the modules of a new image, so that the recorder opens them while they exist.
/// Returns whether there is one that it has yet to open.
pub fn announce_all(session: Session) -> bool {
    let mut has_new = false;
    elf::find::prepare();
    elf::each_loaded(|module| {
        LOADS.store(module.loads, Relaxed);
        UNLOADS.store(module.unloads, Relaxed);
        announce(session, module);
        if module
            .code()
            .contains(&(announce_all as *const () as usize))
        {
            let whole = module.extent(0);
            session.send_own(whole.start, whole.len());
        } else {
            has_new |= !Facts::of(session.ring.header, module.build_id()).has(Fact::IsOpen);
        }
        true
    });
    // Only now does the recorder know where the agent is.
    let mut last_offer = None;
    elf::each_loaded(|module| {
        last_offer = offer(session, module).or(last_offer);
        true
    });
    if let Some(position) = last_offer {
        session.ring.wait_for_work(position);
    }
    has_new
}

/// Catches up with the loader. It waits until the recorder has opened any new library, since
/// programs delete one as soon as `dlopen` returns.
pub fn refresh(session: Session) {
    crate::own_stack::run(|| catch_up(session));
}

fn catch_up(session: Session) {
    let (mut first, mut last_new, mut last_offer) = (true, None, None);
    elf::each_loaded(|module| {
        if core::mem::take(&mut first) {
            if UNLOADS.swap(module.unloads, Relaxed) != module.unloads {
                generation::advance();
            }
            return LOADS.swap(module.loads, Relaxed) != module.loads;
        }
        if !was_ever_announced(module) {
            last_new = announce(session, module).or(last_new);
            crate::seccomp::scan::inspect(session, module);
            last_offer = offer(session, module).or(last_offer);
        }
        crate::runtimes::notice(module);
        true
    });
    if let Some(position) = last_offer {
        session.ring.wait_for_work(position);
    }
    if let Some(position) = last_new {
        session.ring.wait_until_read(position);
    }
}
