//! libFuzzer's entry point. `scripts/fuzz-guided` builds and runs it.

use ptally_fuzz::CoreSample;
use std::sync::LazyLock;

static SAMPLE: LazyLock<CoreSample> = LazyLock::new(|| {
    let path = std::env::var_os("PTALLY_FUZZ_CORE").expect("PTALLY_FUZZ_CORE names a core");
    CoreSample::new(std::fs::read(path).expect("the core can be read"))
});

/// Takes the ledger and the holders of the core with the changes in `input`. A panic aborts.
///
/// # Safety
/// `input` must point to `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn LLVMFuzzerTestOneInput(input: *const u8, size: usize) -> i32 {
    // SAFETY: the caller vouches for it.
    let changes = unsafe { std::slice::from_raw_parts(input, size) };
    if let Some(core) = SAMPLE.changed(changes) {
        let ledger = ptally_ledger::explain(&core, &Default::default());
        assert_eq!(ledger.resident_under(""), ledger.rss);
        drop(ptally_holders::find(&core, &()));
    }
    0
}
