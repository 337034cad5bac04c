//! Passes the agent on to a program that this one starts.
//!
//! This runs in vfork children too, so it keeps no state and takes its memory from the thread.

use super::environment::{self, InheritedState, PRELOAD, SESSION, Strings};
use super::probe::{self, Verdict};
use crate::seccomp::{self, Syscall};
use crate::session::{self, Session};
use crate::thread::Local;
use crate::{Flavour, address_limit, lifecycle, own_stack, sys};
use core::ffi::{CStr, c_char};
use core::sync::atomic::Ordering::{Relaxed, SeqCst};
use ptally_wire::{Event, Obstacle};

/// Room for the agent's own paths and variable names.
const SPARE_BYTES: usize = 512;

/// The program that an exec names.
#[derive(Clone, Copy)]
pub struct Program {
    /// The descriptor that a relative path starts from; with an empty path, the program itself.
    pub directory: usize,
    /// A C string.
    pub path: usize,
    /// Whether a bare name is looked up in `PATH`.
    pub search: bool,
}

/// Builds C strings in the thread's scratch memory.
struct Text<'a>(&'a mut [u8]);

impl<'a> Text<'a> {
    fn reserve(bytes: usize) -> Option<Self> {
        let address = Local::get().scratch(bytes)?;
        // SAFETY: the area has that size, and only this thread's present exec uses it.
        Some(Self(unsafe {
            core::slice::from_raw_parts_mut(address as *mut u8, bytes)
        }))
    }

    fn take(&mut self, bytes: usize) -> Option<&'a mut [u8]> {
        self.0.split_off_mut(..bytes)
    }

    fn join<'p>(&mut self, parts: impl IntoIterator<Item = &'p [u8]>) -> Option<&'a CStr> {
        let length = join_into(self.0, parts)?.count_bytes();
        CStr::from_bytes_with_nul(self.take(length + 1)?).ok()
    }
}

fn join_into<'a, 'p>(
    buffer: &'a mut [u8],
    parts: impl IntoIterator<Item = &'p [u8]>,
) -> Option<&'a CStr> {
    let mut length = 0;
    for part in parts {
        buffer
            .get_mut(length..length + part.len())?
            .copy_from_slice(part);
        length += part.len();
    }
    *buffer.get_mut(length)? = 0;
    CStr::from_bytes_until_nul(buffer).ok()
}

fn decimal(mut number: u32, digits: &mut [u8; 10]) -> &[u8] {
    let length = number.checked_ilog10().unwrap_or(0) as usize + 1;
    for digit in digits[..length].iter_mut().rev() {
        *digit = b'0' + (number % 10) as u8;
        number /= 10;
    }
    &digits[..length]
}

/// Whether the agent may make the calls with which it judges a program, and starts in it.
pub fn may_pass_on() -> bool {
    seccomp::allows(&[Syscall::Status, Syscall::Access, Syscall::Open])
        && seccomp::allows(&Syscall::TO_START)
}

/// Judges the file that the exec will run.
fn judge(program: Program, name: &CStr, buffer: &mut [u8]) -> Verdict {
    if name.is_empty() {
        let mut digits = [0; 10];
        let link = join_into(
            buffer,
            [
                b"/proc/self/fd/",
                decimal(program.directory as u32, &mut digits),
            ],
        );
        return link.map_or(Verdict::Missing, probe::probe);
    }
    if !program.search || name.to_bytes().contains(&b'/') {
        return probe::probe_in(program.directory, name);
    }
    let folders = environment::current()
        .value(b"PATH=")
        .unwrap_or(b"/bin:/usr/bin");
    let mut verdicts = folders.split(|&byte| byte == b':').filter_map(|folder| {
        let folder = if folder.is_empty() { b"." } else { folder };
        join_into(buffer, [folder, b"/", name.to_bytes()]).map(probe::probe)
    });
    verdicts
        .find(|&verdict| verdict != Verdict::Missing)
        .unwrap_or(Verdict::Missing)
}

/// The path of the agent's image, if a new program of this process could open it.
fn reachable_image<'a>(
    session: Session,
    flavour: Flavour,
    text: &mut Text<'a>,
) -> Option<&'a CStr> {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    let header = session.ring.header;
    let folder = environment::session_path().to_bytes();
    let folder = folder.get(..=folder.iter().rposition(|&byte| byte == b'/')?)?;
    let image = text.join([
        folder,
        decimal(header.images[flavour as usize].load(Relaxed), &mut [0; 10]),
    ])?;
    let holds = |wanted| sys::capabilities_among(wanted) == wanted;
    let keeps_access =
        |(user, _)| user != 0 || holds(CAP_SYS_PTRACE) || holds(header.capabilities.load(Relaxed));
    (!session::has_foreign_pids()
        && sys::may_read(image)
        && sys::plain_identity().is_some_and(keeps_access))
    .then_some(image)
}

/// Counts an image as on its way, so that the recorder's files stay until it has loaded them.
fn begin_launch(session: Session) -> bool {
    session.ring.header.launching.fetch_add(1, SeqCst);
    let open = session.ring.is_open();
    if !open {
        cancel_launch(session);
    }
    open
}

fn cancel_launch(session: Session) {
    let _ = session
        .ring
        .header
        .launching
        .fetch_update(SeqCst, SeqCst, |count| count.checked_sub(1));
}

/// Whether the loader is only asked to list libraries, where the agent would show.
fn only_lists(name: &CStr, arguments: Strings, variables: Strings) -> bool {
    let asks = |argument: &CStr| argument == c"--list" || argument == c"--verify";
    variables.value(b"LD_TRACE_LOADED_OBJECTS=").is_some()
        || (probe::is_glibc_loader(name.to_bytes()) && arguments.iter().any(asks))
}

/// One attempt to start a program.
pub struct Launch {
    session: Option<Session>,
    name: &'static CStr,
    exists: bool,
    obstacle: Option<Obstacle>,
    given: Strings,
    with_agent: Option<usize>,
    /// The pid of which the recorder has been told that it is to run an unrecorded image.
    announced: Option<u32>,
}

impl Launch {
    /// Prepares to start `program` as a child.
    ///
    /// # Safety
    /// `program.path` must be a C string or null.
    pub unsafe fn spawning(program: Program, arguments: Strings, given: Strings) -> Self {
        // SAFETY: as the caller promises.
        own_stack::run(|| unsafe { Self::prepare(program, arguments, given, true) })
    }

    /// # Safety
    /// As for [`Launch::spawning`].
    unsafe fn prepare(program: Program, arguments: Strings, given: Strings, spawns: bool) -> Self {
        let session = lifecycle::current().filter(|session| {
            session.ring.is_open() && sys::probe_address(program.path & !7) != Some(false)
        });
        // SAFETY: as the caller promises.
        let name = session.map_or(c"", |_| unsafe {
            CStr::from_ptr(program.path as *const c_char)
        });
        let mut launch = Self {
            session,
            name,
            exists: false,
            obstacle: None,
            given,
            with_agent: None,
            announced: None,
        };
        if let Some(session) = session.filter(|_| !only_lists(name, arguments, given)) {
            match launch.add_agent(session, program, super::yama::mark(session, spawns)) {
                Ok(variables) => launch.with_agent = begin_launch(session).then_some(variables),
                Err(obstacle) => launch.obstacle = Some(obstacle),
            }
        }
        launch
    }

    /// Prepares to replace this image by `program`.
    ///
    /// # Safety
    /// As for [`Launch::spawning`].
    pub unsafe fn replacing(program: Program, arguments: Strings, given: Strings) -> Self {
        // SAFETY: as the caller promises.
        own_stack::run(|| unsafe { Self::prepare(program, arguments, given, false) }.before_exec())
    }

    fn before_exec(mut self) -> Self {
        if let Some(session) = self.session.filter(|_| self.exists) {
            let ends_image = session.is_own_process();
            if ends_image {
                session.pause_before_exec();
            }
            let pid = sys::pid().or(ends_image.then(session::pid)).unwrap_or(0);
            self.announced = self.announce_obstacle(pid).then_some(pid);
        }
        if self.with_agent.is_none() && (self.exists || self.session.is_none()) {
            address_limit::hand_over(0);
        }
        self
    }

    fn add_agent(
        &mut self,
        session: Session,
        program: Program,
        mark: &[u8],
    ) -> Result<usize, Obstacle> {
        if !may_pass_on() {
            self.exists = true;
            return Err(Obstacle::Sandboxed);
        }
        let given = self.given;
        let original = given.value(PRELOAD).and_then(environment::without_agent);
        let array_bytes = (given.iter().count() + 3) * size_of::<usize>();
        let bytes = array_bytes + sys::PATH_MAX + original.map_or(0, <[u8]>::len) + SPARE_BYTES;
        let mut text = Text::reserve(bytes).ok_or(Obstacle::Unreachable)?;
        let array = text.take(array_bytes).ok_or(Obstacle::Unreachable)?;
        let verdict = judge(program, self.name, text.0);
        self.exists = verdict != Verdict::Missing;
        let session_path = environment::session_path().to_bytes();
        if given.value(SESSION).is_some_and(environment::is_foreign) {
            return Err(Obstacle::OtherRecorder);
        }
        let linked = match verdict {
            Verdict::Blocked(obstacle) => return Err(obstacle),
            Verdict::Loads(flavour) => flavour,
            // Either the exec fails, or `posix_spawn` changes directory first.
            Verdict::Missing => Flavour::Plain,
        };
        let flavour = original.and_then(probe::flavour_named_in).unwrap_or(linked);
        let variables = reachable_image(session, flavour, &mut text).and_then(|image| {
            let separator: &[u8] = if original.is_some() { b":" } else { b"" };
            let preload = text.join([
                PRELOAD,
                image.to_bytes(),
                separator,
                original.unwrap_or_default(),
            ])?;
            let inherited_state = InheritedState::of_this_process();
            Some((
                text.join([SESSION, session_path, inherited_state.bytes(), mark])?,
                preload,
            ))
        });
        let (session_variable, preload) = variables.ok_or(Obstacle::Unreachable)?;
        let others = given
            .iter()
            .filter(|entry| !entry.to_bytes().starts_with(SESSION));
        let others = others.map(|entry| {
            if entry.to_bytes().starts_with(PRELOAD) {
                preload
            } else {
                entry
            }
        });
        let entries = [session_variable]
            .into_iter()
            .chain(given.value(PRELOAD).is_none().then_some(preload))
            .chain(others);
        let pointers = entries.map(|entry| entry.as_ptr() as usize).chain([0]);
        for (place, pointer) in array.as_chunks_mut().0.iter_mut().zip(pointers) {
            *place = pointer.to_ne_bytes();
        }
        Ok(array.as_ptr() as usize)
    }

    fn announce_obstacle(&self, pid: u32) -> bool {
        let Some((session, obstacle)) = self.session.zip(self.obstacle) else {
            return false;
        };
        let pid = if session::has_foreign_pids() { 0 } else { pid };
        session.send(Event::Unrecorded {
            image: session.image,
            pid,
            obstacle,
            path: self.name.to_bytes(),
        });
        true
    }

    /// The environment to pass to the real function.
    pub fn variables(&self) -> usize {
        self.with_agent.unwrap_or(self.given.address())
    }

    /// Notes that the child `pid` runs.
    pub fn spawned(self, pid: u32) {
        self.announce_obstacle(pid);
        if self.with_agent.is_none() && pid != 0 {
            address_limit::hand_over(pid);
        }
    }

    /// Notes that the program was not started.
    pub fn failed(self) {
        let Some(session) = self.session else { return };
        if self.with_agent.is_some() {
            cancel_launch(session);
        }
        if let Some(pid) = self.announced {
            session.send(Event::NotStarted { pid });
        }
    }
}

/// Rewrites a shell command so that it runs in a shell that has the agent, if that can be.
///
/// # Safety
/// `command` must be a C string or null. The result is valid until this thread's next launch.
pub unsafe fn wrap_command(command: usize) -> usize {
    /// The kernel refuses a longer argument.
    const LONGEST_ARGUMENT: usize = 128 << 10;
    let Some(session) =
        lifecycle::current().filter(|session| session.ring.is_open() && command != 0)
    else {
        return command;
    };
    // SAFETY: as the caller promises.
    let original = unsafe { CStr::from_ptr(command as *const c_char) }.to_bytes();
    let wrapped = || {
        let variables = may_pass_on().then(environment::current)?;
        let inherited_state = InheritedState::of_this_process();
        let Verdict::Loads(linked) = probe::probe(c"/bin/sh") else {
            return None;
        };
        let mut text =
            Text::reserve(LONGEST_ARGUMENT).filter(|_| variables.value(SESSION).is_none())?;
        let flavour = variables
            .value(PRELOAD)
            .and_then(probe::flavour_named_in)
            .unwrap_or(linked);
        let image = reachable_image(session, flavour, &mut text)?.to_bytes();
        let start: [&[u8]; 10] = [
            b"export ",
            SESSION,
            environment::session_path().to_bytes(),
            inherited_state.bytes(),
            super::yama::mark(session, true),
            b" ",
            PRELOAD,
            image,
            b"\"${LD_PRELOAD+:$LD_PRELOAD}\"; ",
            b"exec /bin/sh -c '",
        ];
        let quoted = original
            .chunks(1)
            .map(|byte| if byte == b"'" { &b"'\\''"[..] } else { byte });
        text.join(start.into_iter().chain(quoted).chain([&b"' sh"[..]]))
    };
    match wrapped() {
        Some(wrapped) if begin_launch(session) => wrapped.as_ptr() as usize,
        Some(_) => command,
        None => {
            let obstacle = if may_pass_on() {
                Obstacle::Unreachable
            } else {
                Obstacle::Sandboxed
            };
            session.send(Event::Unrecorded {
                image: session.image,
                pid: 0,
                obstacle,
                path: b"/bin/sh",
            });
            command
        }
    }
}
