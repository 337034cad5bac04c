//! Safe wrappers of libproc. It answers for any process of the same user, with no task port, so it
//! needs no entitlement and cannot disturb the process.

use super::regions::RawRegion;
use libc::{c_char, c_int};
use std::io;
use std::mem::MaybeUninit;

/// A structure that `proc_pidinfo` fills.
///
/// # Safety
/// The type must be plain integers, so that any bytes are a value of it.
pub(super) unsafe trait Info {
    const FLAVOR: c_int;
}

// SAFETY: integers and arrays of integers.
unsafe impl Info for libc::proc_regionwithpathinfo {
    const FLAVOR: c_int = libc::PROC_PIDREGIONPATHINFO;
}

// SAFETY: integers and arrays of integers.
unsafe impl Info for libc::proc_bsdshortinfo {
    const FLAVOR: c_int = libc::PROC_PIDT_SHORTBSDINFO;
}

// SAFETY: integers.
unsafe impl Info for libc::proc_taskinfo {
    const FLAVOR: c_int = libc::PROC_PIDTASKINFO;
}

pub(super) fn info<T: Info>(pid: u32, argument: u64) -> io::Result<T> {
    let mut info = MaybeUninit::<T>::zeroed();
    let size = size_of::<T>() as c_int;
    // SAFETY: the kernel writes at most `size` bytes, which is what `info` has.
    let filled = unsafe {
        libc::proc_pidinfo(
            pid.cast_signed(),
            T::FLAVOR,
            argument,
            info.as_mut_ptr().cast(),
            size,
        )
    };
    if filled != size {
        return Err(io::Error::last_os_error());
    }
    // SAFETY: it was zeroed, and any bytes are a `T`.
    Ok(unsafe { info.assume_init() })
}

/// What a running process is called, and how it runs. Any user may ask.
pub(super) fn about(pid: u32) -> io::Result<libc::proc_bsdshortinfo> {
    info(pid, 0)
}

/// Whether it is x86-64 code that Rosetta translates.
pub(super) fn is_translated(about: &libc::proc_bsdshortinfo) -> bool {
    const ROSETTA: u32 = 0x200_0000;
    about.pbsi_flags & ROSETTA != 0
}

/// The first region at or above `address`; `None` after the last, or once the process has no map.
pub(super) fn region_from(pid: u32, address: u64) -> io::Result<Option<RawRegion>> {
    let libc::proc_regionwithpathinfo {
        prp_prinfo: region,
        prp_vip: file,
        ..
    } = match info(pid, address) {
        Err(error) if error.raw_os_error() == Some(libc::EINVAL) => return Ok(None),
        answer => answer?,
    };
    Ok(Some(RawRegion {
        start: region.pri_address,
        size: region.pri_size,
        offset: region.pri_offset,
        protection: region.pri_protection,
        max_protection: region.pri_max_protection,
        flags: region.pri_flags,
        share_mode: region.pri_share_mode,
        user_tag: region.pri_user_tag,
        resident_pages: region.pri_pages_resident,
        dirty_pages: region.pri_pages_dirtied,
        swapped_pages: region.pri_pages_swapped_out,
        inode: file.vip_vi.vi_stat.vst_ino,
        path: text(file.vip_path.as_flattened()),
    }))
}

/// The ids of all processes.
pub(super) fn pids() -> io::Result<Vec<u32>> {
    /// No pid is higher, so there are never more processes.
    const PID_MAX: usize = 99_999;
    let mut pids = vec![0_u32; PID_MAX + 1];
    let size = size_of_val(&pids[..]) as c_int;
    // SAFETY: the kernel writes at most `size` bytes, which is what `pids` has.
    let count = unsafe { libc::proc_listallpids(pids.as_mut_ptr().cast(), size) };
    pids.truncate(usize::try_from(count).map_err(|_| io::Error::last_os_error())?);
    Ok(pids)
}

/// The path of the process's executable; empty if it may not be read.
pub(super) fn program(pid: u32) -> String {
    let mut path = [0; libc::PROC_PIDPATHINFO_MAXSIZE as usize];
    // SAFETY: the kernel writes at most the length that it is given.
    unsafe {
        libc::proc_pidpath(
            pid.cast_signed(),
            path.as_mut_ptr().cast(),
            path.len() as u32,
        )
    };
    text(&path)
}

/// What macOS charges the process, which is what Activity Monitor shows.
pub(super) fn physical_footprint(pid: u32) -> Option<u64> {
    let mut usage = MaybeUninit::<libc::rusage_info_v0>::zeroed();
    // SAFETY: this flavor writes one `rusage_info_v0`.
    let failed = unsafe {
        libc::proc_pid_rusage(
            pid.cast_signed(),
            libc::RUSAGE_INFO_V0,
            usage.as_mut_ptr().cast(),
        )
    };
    // SAFETY: it was zeroed, and has only integers.
    (failed == 0).then(|| unsafe { usage.assume_init() }.ri_phys_footprint)
}

pub(super) fn page_size() -> u64 {
    // SAFETY: it takes no pointers.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) }.cast_unsigned()
}

/// A C string in a buffer of fixed size.
pub(super) fn text(buffer: &[c_char]) -> String {
    let bytes: Vec<u8> = buffer
        .iter()
        .map(|&c| c as u8)
        .take_while(|&byte| byte != 0)
        .collect();
    String::from_utf8_lossy(&bytes).into_owned()
}
