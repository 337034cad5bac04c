//! Stopping a process for one CPU sample. This is type-checked, and has not been run on a Mac.

use super::libproc;
use crate::sampling::{Kind, Sample, Suspend, ThreadTime, copy_stack};
use crate::{CodeMapping, Registers};
use mach2::kern_return::{KERN_SUCCESS, kern_return_t};
use mach2::port::mach_port_t;
use mach2::task_info::{TASK_DYLD_INFO, task_dyld_info};
use mach2::traps::mach_task_self;
use ptally_process::{Pid, Tid};
use std::collections::HashMap;
use std::ffi::OsStr;
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

// The kernel ends such a suspension when the holder of its token dies. A thread that
// `thread_suspend` has stopped would stay so for good.
unsafe extern "C" {
    safe fn task_suspend2(task: mach_port_t, token: &mut mach_port_t) -> kern_return_t;
    safe fn task_resume2(token: mach_port_t) -> kern_return_t;
}

/// A sample stops every thread, so the next waits for this many times as long as it took.
const REST_PER_STOP: u32 = 19;

/// A right to a task or a thread, given back on drop.
struct Port(mach_port_t);

impl Drop for Port {
    fn drop(&mut self) {
        // SAFETY: the right is ours, and this is its last use.
        unsafe { mach2::mach_port::mach_port_deallocate(mach_task_self(), self.0) };
    }
}

/// Asks for a structure through a call that takes a buffer and its length in 32-bit words.
///
/// # Safety
/// Any bytes must be a valid `T`, and `ask` must write no more words than it is told to.
unsafe fn query<T>(ask: impl FnOnce(*mut u32, &mut u32) -> kern_return_t) -> Option<T> {
    let (mut value, mut words) = (MaybeUninit::<T>::zeroed(), (size_of::<T>() / 4) as u32);
    // SAFETY: as the caller promises.
    (ask(value.as_mut_ptr().cast(), &mut words) == KERN_SUCCESS)
        .then(|| unsafe { value.assume_init() })
}

impl Port {
    /// The task of `pid`. An exec makes a new one.
    fn of_task(pid: Pid) -> Option<Self> {
        let mut task = 0;
        // SAFETY: the call writes one port name.
        let result = unsafe { mach2::traps::task_for_pid(mach_task_self(), pid.0 as _, &mut task) };
        // It succeeds, with no port, for a process that has no task.
        (result == KERN_SUCCESS && task != 0).then(|| Self(task))
    }

    /// The low half of the thread's system-wide id.
    fn thread_id(&self) -> Option<Tid> {
        let flavor = libc::THREAD_IDENTIFIER_INFO as _;
        // SAFETY: the structure is all integers, and the call respects the count.
        let info: libc::thread_identifier_info =
            unsafe { query(|to, count| libc::thread_info(self.0, flavor, to.cast(), count)) }?;
        Some(Tid(info.thread_id as u32))
    }

    fn thread_status(&self) -> Option<libc::thread_extended_info> {
        let flavor = libc::THREAD_EXTENDED_INFO as _;
        // SAFETY: the structure is all integers, and the call respects the count.
        unsafe { query(|to, count| libc::thread_info(self.0, flavor, to.cast(), count)) }
    }

    #[cfg(target_arch = "aarch64")]
    fn registers(&self) -> Option<Registers> {
        use mach2::{thread_act::thread_get_state, thread_status::ARM_THREAD_STATE64};
        /// Pointer authentication keeps a signature in the other bits.
        const ADDRESS: u64 = (1 << 47) - 1;
        // SAFETY: the state begins with x0 to x30, sp and pc, and has one more word of flags.
        let state: [u64; Registers::COUNT + 1] =
            unsafe { query(|to, count| thread_get_state(self.0, ARM_THREAD_STATE64, to, count)) }?;
        let mut registers = Registers(*state.first_chunk()?);
        registers.0[usize::from(Registers::FRAME_POINTER)..]
            .iter_mut()
            .for_each(|value| *value &= ADDRESS);
        Some(registers)
    }

    #[cfg(target_arch = "x86_64")]
    fn registers(&self) -> Option<Registers> {
        use mach2::{thread_act::thread_get_state, thread_status::x86_THREAD_STATE64};
        /// The place of each register in the state, by DWARF number.
        const PLACES: [usize; Registers::COUNT] =
            [0, 3, 2, 1, 5, 4, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15, 16];
        // SAFETY: the state is the general registers and four more words.
        let state: [u64; Registers::COUNT + 4] =
            unsafe { query(|to, count| thread_get_state(self.0, x86_THREAD_STATE64, to, count)) }?;
        Some(Registers(PLACES.map(|place| state[place])))
    }
}

/// One process, as a [`Suspend`].
pub struct Suspender {
    pid: Pid,
    task: Port,
    /// The name of a new program that has yet to be told of.
    executed: Option<String>,
    rest_until: Instant,
    /// It holds for a whole round, so that no thread is preferred.
    is_resting: bool,
    threads: HashMap<Tid, Port>,
    names: HashMap<Tid, String>,
    /// dyld's list of images as last read: for each its address, its path's address and a date.
    images: Vec<[u64; 3]>,
}

impl Suspender {
    /// Takes the task port of `pid`, which needs root or a debugger's entitlement.
    pub fn new(pid: Pid) -> io::Result<Self> {
        // Its registers and its stack are those of the translation.
        if libproc::is_translated(&libproc::about(pid.0)?) {
            return Err(io::Error::other("it runs under Rosetta"));
        }
        Ok(Self {
            pid,
            task: Port::of_task(pid).ok_or(io::ErrorKind::PermissionDenied)?,
            executed: None,
            rest_until: Instant::now(),
            is_resting: false,
            threads: HashMap::new(),
            names: HashMap::new(),
            images: Vec::new(),
        })
    }

    /// Takes the new task of a process whose old one has no threads.
    fn follow_exec(&mut self) -> Option<()> {
        let about = libproc::about(self.pid.0).ok()?;
        (!libproc::is_translated(&about)).then_some(())?;
        // The same task has the same name while we hold a right to it.
        self.task = Port::of_task(self.pid).filter(|task| task.0 != self.task.0)?;
        self.executed = Some(libproc::text(&about.pbsi_comm));
        self.images.clear();
        Some(())
    }

    fn list_threads(&self) -> Vec<Port> {
        let (mut list, mut count) = (std::ptr::null_mut(), 0);
        // SAFETY: on success the kernel maps an array of `count` rights for us, which is copied
        // and then unmapped.
        unsafe {
            if mach2::task::task_threads(self.task.0, &mut list, &mut count) != KERN_SUCCESS
                || list.is_null()
            {
                return Vec::new();
            }
            let names = std::slice::from_raw_parts(list, count as usize);
            let (ports, bytes) = (
                names.iter().copied().map(Port).collect(),
                size_of_val(names),
            );
            mach2::vm::mach_vm_deallocate(mach_task_self(), list as _, bytes as _);
            ports
        }
    }

    /// Fills `buffer` up to the first unreadable page, and returns how many bytes that was.
    fn read(&self, address: u64, buffer: &mut [u8]) -> usize {
        // A read is all or nothing. Pages are of our size, since translated code is refused.
        let page = libproc::page_size() as usize;
        let mut filled = 0;
        while filled < buffer.len() {
            let at = address.wrapping_add(filled as u64);
            let count = (page - at as usize % page).min(buffer.len() - filled);
            let to = buffer[filled..].as_mut_ptr() as _;
            // SAFETY: the kernel writes at most `count` bytes, which `buffer` has room for.
            if unsafe { mach2::vm::mach_vm_read_overwrite(self.task.0, at, count as _, to, &mut 0) }
                != KERN_SUCCESS
            {
                break;
            }
            filled += count;
        }
        filled
    }

    fn words<const COUNT: usize>(&self, address: u64) -> Option<[u64; COUNT]> {
        let mut words = [[0; 8]; COUNT];
        (self.read(address, words.as_flattened_mut()) == COUNT * 8)
            .then(|| words.map(u64::from_le_bytes))
    }

    /// Reads dyld's list, unless dyld is changing it.
    fn list_images(&self) -> Option<Vec<[u64; 3]>> {
        const MOST_IMAGES: usize = 1 << 14;
        const ENTRY_BYTES: usize = 24;
        // SAFETY: the structure is all integers, and the call respects the count.
        let dyld: task_dyld_info = unsafe {
            query(|to, count| mach2::task::task_info(self.task.0, TASK_DYLD_INFO, to.cast(), count))
        }?;
        let [version_and_count, list] = self.words(dyld.all_image_info_addr)?;
        let mut bytes = vec![0; MOST_IMAGES.min((version_and_count >> 32) as usize) * ENTRY_BYTES];
        (self.read(list, &mut bytes) == bytes.len()).then_some(())?;
        let (entries, _) = bytes.as_chunks::<8>().0.as_chunks::<3>();
        Some(
            entries
                .iter()
                .map(|entry| entry.map(u64::from_le_bytes))
                .collect(),
        )
    }

    /// The `__TEXT` segment of an image, which starts with the image's header.
    fn text_segment(&self, [start, path_at, _]: [u64; 3]) -> Option<CodeMapping> {
        const HEADER_BYTES: u64 = 32;
        /// Only `__PAGEZERO` comes before it.
        const COMMANDS_SEARCHED: usize = 2;
        let mut command = start.checked_add(HEADER_BYTES)?;
        let size = (0..COMMANDS_SEARCHED).find_map(|_| {
            let [kind_and_length, name, _, _address, size] = self.words(command)?;
            command = command.checked_add(kind_and_length >> 32)?;
            (name.to_le_bytes() == *b"__TEXT\0\0").then_some(size)
        })?;
        let mut path = [0; libc::PATH_MAX as usize];
        self.read(path_at, &mut path);
        let path = PathBuf::from(OsStr::from_bytes(path.split(|&byte| byte == 0).next()?));
        // The system's libraries are in no file, but must not pass for anonymous memory.
        let (device, inode) = path
            .metadata()
            .map_or((0, u64::MAX), |file| (file.dev(), file.ino()));
        Some(CodeMapping {
            range: start..start.checked_add(size)?,
            offset: 0,
            device,
            inode,
            path,
            executable: true,
        })
    }
}

impl Suspend for Suspender {
    fn threads(&mut self) -> Vec<ThreadTime> {
        let by_id = |port: Port| Some((port.thread_id()?, port));
        let mut threads = self.list_threads();
        if threads.is_empty() && self.follow_exec().is_some() {
            threads = self.list_threads();
        }
        self.threads = threads.into_iter().filter_map(by_id).collect();
        let now = Instant::now();
        self.is_resting = now < self.rest_until;
        self.rest_until = self.rest_until.max(now);
        self.names.retain(|tid, _| self.threads.contains_key(tid));
        let time = |(&tid, port): (&Tid, &Port)| {
            let status = port.thread_status()?;
            let used = Duration::from_nanos(status.pth_user_time + status.pth_system_time);
            Some(ThreadTime {
                pid: self.pid,
                tid,
                used,
            })
        };
        self.threads.iter().filter_map(time).collect()
    }

    fn capture(&mut self, _pid: Pid, tid: Tid) -> Option<Sample> {
        let thread = self.threads.get(&tid).filter(|_| !self.is_resting)?;
        let is_running = thread.thread_status()?.pth_run_state == libc::TH_STATE_RUNNING;
        let (began, mut token) = (Instant::now(), 0);
        if !is_running || task_suspend2(self.task.0, &mut token) != KERN_SUCCESS {
            return None;
        }
        let registers = thread.registers();
        let stack = registers.map(|at| copy_stack(at.sp(), |from, to| self.read(from, to)));
        task_resume2(token);
        self.rest_until += began.elapsed() * (REST_PER_STOP + 1);
        Some(Sample {
            registers,
            stack: stack?,
            ..Sample::default()
        })
    }

    fn changes(&mut self, _pid: Pid, tid: Tid) -> Vec<Kind> {
        let mut changes = Vec::from_iter(self.executed.take().map(Kind::Executed));
        if let Some(status) = self.threads.get(&tid).and_then(Port::thread_status) {
            let name: Vec<_> = status
                .pth_name
                .iter()
                .map(|&byte| byte as u8)
                .take_while(|&byte| byte != 0)
                .collect();
            let name = String::from_utf8_lossy(&name).into_owned();
            if self.names.insert(tid, name.clone()).unwrap_or_default() != name {
                changes.push(Kind::Named(name));
            }
        }
        if let Some(images) = self.list_images().filter(|images| *images != self.images) {
            let new = images.iter().filter(|image| !self.images.contains(image));
            changes.extend(
                new.filter_map(|&image| self.text_segment(image))
                    .map(Kind::Mapped),
            );
            self.images = images;
        }
        changes
    }
}
