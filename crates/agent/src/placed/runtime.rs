//! The functions that compiled Rust expects of a C library. Volatile accesses keep the compiler
//! from turning their loops into calls of themselves.

#[unsafe(no_mangle)]
unsafe extern "C" fn memcpy(to: *mut u8, from: *const u8, bytes: usize) -> *mut u8 {
    let words = bytes / 8 * 8;
    // SAFETY: the caller gives that many bytes on both sides.
    unsafe {
        for at in (0..words).step_by(8) {
            let word = from.add(at).cast::<Unaligned>().read_volatile();
            to.add(at).cast::<Unaligned>().write_volatile(word);
        }
        (words..bytes).for_each(|at| to.add(at).write_volatile(from.add(at).read_volatile()));
    }
    to
}

#[derive(Clone, Copy)]
#[repr(C, packed)]
struct Unaligned(u64);

#[unsafe(no_mangle)]
unsafe extern "C" fn memmove(to: *mut u8, from: *const u8, bytes: usize) -> *mut u8 {
    // SAFETY: the caller gives that many bytes on both sides.
    let copy = |at| unsafe { to.add(at).write_volatile(from.add(at).read_volatile()) };
    match to.addr() < from.addr() {
        true => (0..bytes).for_each(copy),
        false => (0..bytes).rev().for_each(copy),
    }
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memset(to: *mut u8, value: i32, bytes: usize) -> *mut u8 {
    let (words, word) = (bytes / 8 * 8, u64::from_ne_bytes([value as u8; 8]));
    // SAFETY: the caller gives that many bytes.
    unsafe {
        for at in (0..words).step_by(8) {
            to.add(at)
                .cast::<Unaligned>()
                .write_volatile(Unaligned(word));
        }
        (words..bytes).for_each(|at| to.add(at).write_volatile(value as u8));
    }
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn memcmp(first: *const u8, second: *const u8, bytes: usize) -> i32 {
    // SAFETY: the caller gives that many bytes on both sides.
    let byte = |side: *const u8, at| i32::from(unsafe { side.add(at).read_volatile() });
    let mut differences = (0..bytes).map(|at| byte(first, at) - byte(second, at));
    differences.find(|&difference| difference != 0).unwrap_or(0)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn bcmp(first: *const u8, second: *const u8, bytes: usize) -> i32 {
    // SAFETY: the same promise.
    unsafe { memcmp(first, second, bytes) }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn strlen(text: *const u8) -> usize {
    // SAFETY: the caller gives a string.
    (0..)
        .take_while(|&at| unsafe { text.add(at).read_volatile() } != 0)
        .count()
}

/// The precompiled `core` asks this on aarch64, to learn of faster atomic instructions.
#[unsafe(no_mangle)]
extern "C" fn getauxval(_: usize) -> usize {
    0
}

/// Its name for that in other releases of Rust.
#[unsafe(no_mangle)]
extern "C" fn __getauxval(kind: usize) -> usize {
    getauxval(kind)
}
