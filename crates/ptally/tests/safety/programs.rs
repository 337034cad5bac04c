//! Programs that are easy to harm, and ones that send the recorder nonsense.

use crate::support::{PTALLY, Running, Scratch, assert_ends_cleanly, stdout_of};
use crate::{READERS, with_recording};
use ptally_agent::wire::{self, Header, Kind, Message, Slot};
use ptally_fuzz::Random;
use std::fs;
use std::io::Write;
use std::mem::offset_of;
use std::os::unix::fs::{FileExt, MetadataExt};

const RECORD: [&str; 6] = [PTALLY, "record", "-q", "--force", "-o", "a.ptally"];

fn with_program() -> Scratch {
    let scratch = with_recording();
    scratch.compile("safety/awkward.c", "awkward", &["-fno-omit-frame-pointer"]);
    scratch
}

fn proceed(program: &mut Running) {
    program
        .child
        .stdin
        .as_mut()
        .unwrap()
        .write_all(b"\n")
        .unwrap();
}

#[test]
fn mlockall_works_and_fails_as_without_the_agent() {
    let scratch = with_program();
    let is_root = fs::metadata("/proc/self").unwrap().uid() == 0;
    // The program maps under 4 MiB, and the agent about as much again.
    for (limit, later, expected) in [
        ("--memlock=2000000", "4096", "Cannot allocate memory\n"),
        ("--memlock=5000000", "4096", "locked 1 1\n"),
        ("--memlock=8388608", "3500000", "locked 1 1\n"),
    ] {
        let exact = [&RECORD[..], &["--exact", "-e", "heap"]].concat();
        for wrapper in [&[][..], &RECORD, &exact] {
            let mut command = scratch.command("prlimit", &[limit]);
            if is_root {
                command.args(["setpriv", "--bounding-set=-ipc_lock"]);
            }
            command.args(wrapper).args(["./awkward", "lock_all", later]);
            assert_eq!(stdout_of(&mut command), expected, "{command:?}");
        }
    }
}

#[cfg(target_arch = "x86_64")]
#[test]
fn detaching_interrupts_no_wait() {
    let scratch = with_program();
    for _ in 0..10 {
        let mut program = Running::start(&mut scratch.command("./awkward", &["poll_on_cue"]));
        assert_eq!(program.line(), "ready");
        let arguments = [
            "trace",
            "-o",
            "/dev/stdout",
            "-e",
            "epoll_wait",
            "-p",
            &program.pid(),
        ];
        let mut tracer = Running::start(&mut scratch.ptally(&arguments));
        let status = format!("/proc/{}/status", program.pid());
        while fs::read_to_string(&status)
            .unwrap()
            .contains("TracerPid:\t0\n")
        {
            assert_eq!(tracer.child.try_wait().unwrap(), None);
            std::thread::yield_now();
        }
        proceed(&mut program);
        assert_eq!(program.line(), "polling");
        while !tracer.line().contains("epoll_wait") {}
        stdout_of(&mut scratch.command("kill", &["-s", "INT", &tracer.pid()]));
        tracer.finish();
        proceed(&mut program);
        assert_eq!(program.line(), "intact");
    }
}

#[test]
fn fuzz_the_agents_walk_of_a_smashed_stack() {
    let scratch = with_program();
    ptally_fuzz::run(4, |random| {
        let mut ptally = scratch.command(PTALLY, &RECORD[1..]);
        let seed = random.word().to_string();
        ptally.args(["--exact", "./awkward", "smash_stack", &seed]);
        assert_eq!(stdout_of(&mut ptally), "intact\n");
    });
}

/// A message with a good seal and any content. Small numbers are the ids of real images and threads.
fn forged(random: &mut Random) -> Message {
    let kind = std::iter::repeat_with(|| Kind::from_number(random.below(64)))
        .flatten()
        .next()
        .unwrap();
    let mut word = || match random.below(4) {
        0 => random.edge(),
        1 => wire::pair(random.below(3) as u32, random.edge() as u32),
        2 => 4096 * random.below(8),
        _ => random.below(4),
    };
    let mut message = Message::new(kind, word(), word(), word());
    message.extra = if random.one_in(2000) {
        random.edge() as u32 >> 8
    } else {
        random.below(9) as u32
    };
    // A pid would turn the recorder's eyes on a process that is not ours.
    if matches!(
        kind,
        Kind::Image | Kind::Unrecorded | Kind::NotStarted | Kind::Thread
    ) {
        message.a = 0;
    }
    message
}

/// Appends messages to the ring of the recorder `pid`, whose program stands still.
fn forge_messages(pid: &str, random: &mut Random) {
    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let mut paths = descriptors.map(|entry| entry.path());
    let name = format!("/memfd:{} (deleted)", wire::RING_NAME);
    let path = paths.find(|path| path.read_link().is_ok_and(|target| target == *name));
    let ring = fs::File::options()
        .read(true)
        .write(true)
        .open(path.unwrap())
        .unwrap();
    let (mut head, head_at) = ([0; 8], offset_of!(Header, head) as u64);
    ring.read_exact_at(&mut head, head_at).unwrap();
    let start = u64::from_ne_bytes(head);
    let end = start + 600;
    for position in start..end {
        let slot = Slot::default();
        slot.write(position, forged(random));
        // SAFETY: a slot is four plain words.
        let bytes: [u8; size_of::<Slot>()] = unsafe { std::mem::transmute(slot) };
        let at = wire::HEADER_BYTES as u64 + position * bytes.len() as u64;
        ring.write_all_at(&bytes, at).unwrap();
    }
    ring.write_all_at(&end.to_ne_bytes(), head_at).unwrap();
}

#[test]
fn fuzz_the_wire() {
    let scratch = with_program();
    ptally_fuzz::run(6, |random| {
        let mut ptally = scratch.command(PTALLY, &RECORD[1..]);
        ptally
            .args(["-e", "heap,cpu", "--cpu-engine", "timers"])
            .args(random.one_in(2).then_some("--exact"));
        let mut recorder = Running::start(ptally.args(["./awkward", "stand_by"]));
        assert_eq!(recorder.line(), "ready");
        forge_messages(&recorder.pid(), random);
        proceed(&mut recorder);
        assert_eq!(recorder.line(), "intact");
        assert!(recorder.finish().success());
        let query = "select int_value from metadata where name = 'complete'";
        assert!(
            stdout_of(&mut scratch.ptally(&["sql", "--csv", "a.ptally", query])).ends_with("\n1\n")
        );
        assert_eq!(
            assert_ends_cleanly(&mut scratch.capped_ptally("report a.ptally")),
            None
        );
        assert_ends_cleanly(&mut scratch.capped_ptally(random.pick::<&str>(&READERS)));
    });
}
