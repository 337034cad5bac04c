//! The recorder, sent well-sealed nonsense in the name of a real program.

use crate::READERS;
use crate::programs::{RECORD, proceed, with_program};
use crate::support::{PTALLY, Running, assert_ends_cleanly, stdout_of};
use ptally_fuzz::Random;
use ptally_wire::lane::{self, Cell, Ends, Entry};
use ptally_wire::{self as wire, BlockEvent, Header, Kind, Message, Slot};
use std::fs;
use std::mem::offset_of;
use std::os::unix::fs::FileExt;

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
    let mut words = [word(), word(), word()];
    let extra = if random.one_in(2000) {
        random.edge() as u32 >> 8
    } else {
        random.below(9) as u32
    };
    // A pid would turn the recorder's eyes on a process that is not ours.
    if matches!(
        kind,
        Kind::Image | Kind::Unrecorded | Kind::NotStarted | Kind::Thread
    ) {
        words[0] = 0;
    }
    Message::from_raw(kind, extra, words)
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
    forge_lane(&ring, start..end, random);
    ring.write_all_at(&end.to_ne_bytes(), head_at).unwrap();
}

/// Appends events to the first lane, if there are lanes, for places in and around `positions`.
fn forge_lane(shared: &fs::File, positions: std::ops::Range<u64>, random: &mut Random) {
    let bytes = shared.metadata().unwrap().len() as usize;
    let mut sizes = (0..u32::BITS).map(|power| 1 << power);
    let Some(slots) = sizes.find(|&slots| wire::shared_bytes(slots, 0) == bytes) else {
        return;
    };
    let cells_at = bytes - lane::LANES * lane::cells(slots, 0) * size_of::<Cell>();
    let (mut head, head_at) = (
        [0; 8],
        (offset_of!(Header, lanes) + offset_of!(Ends, head)) as u64,
    );
    shared.read_exact_at(&mut head, head_at).unwrap();
    let start = u64::from_ne_bytes(head);
    let end = start + positions.end - positions.start;
    for (place, position) in (start..end).zip(positions) {
        let position = if random.one_in(100) {
            random.edge()
        } else {
            position
        };
        let turn = Entry::Turn {
            thread: random.below(4) as u32,
            position,
        };
        let event =
            (0..8).find_map(|_| Entry::Block(BlockEvent::decode(forged(random))?.1).encode());
        let stamp = Entry::Stamp(random.edge()).encode();
        let event = stamp.filter(|_| random.one_in(4)).or(event);
        let cell = Cell::default();
        cell.write(place, event.or(turn.encode()).unwrap());
        // SAFETY: a cell is two plain words.
        let bytes: [u8; size_of::<Cell>()] = unsafe { std::mem::transmute(cell) };
        let at = cells_at as u64 + place * bytes.len() as u64;
        shared.write_all_at(&bytes, at).unwrap();
    }
    shared.write_all_at(&end.to_ne_bytes(), head_at).unwrap();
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
