//! Loading and unloading libraries.

use crate::arch::{Call, Outcome, entry, spilling_entry};
use crate::next::Next;
use crate::thread::Local;
use crate::{lifecycle, loader_list, runtimes};

/// Marks the thread as loading and jumps to the real function, which so sees its real caller.
fn before_loading(next: &Next) -> Outcome {
    if lifecycle::current().is_some() {
        super::rebinding::ensure();
    }
    let local = Local::get();
    local.loading.set(true);
    local.gap.set(0);
    Outcome::jump(next.address())
}

extern "C" fn dlopen(_: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"dlopen");
    before_loading(&NEXT)
}
spilling_entry!("dlopen", dlopen);

extern "C" fn dlmopen(_: &Call) -> Outcome {
    static NEXT: Next = Next::new(c"dlmopen");
    before_loading(&NEXT)
}
spilling_entry!("dlmopen", dlmopen);

/// gcc's address sanitizer refuses to start unless it is loaded first. It works as well behind
/// the agent, which passes every call on to it.
extern "C" fn sanitizer_options() -> *const core::ffi::c_char {
    c"verify_asan_link_order=0".as_ptr()
}
entry!("__asan_default_options", sanitizer_options);

unsafe extern "C" fn dlclose(handle: usize) -> usize {
    static NEXT: Next = Next::new(c"dlclose");
    // SAFETY: the program's own argument.
    let unload = || unsafe { NEXT.call([handle]) };
    let result = runtimes::while_unloading(lifecycle::current(), unload);
    if let Some(session) = lifecycle::current() {
        loader_list::refresh(session);
    }
    result
}
entry!("dlclose", dlclose);
