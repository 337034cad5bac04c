//! The reader of Java frames, on a real JVM whose memory and stacks are garbled as they are read.

use crate::jvm;
use ptally_fuzz::Random;
use ptally_os::LiveProcess;
use ptally_process::{Address, Pid, Process, Target, Tid};
use ptally_runtimes::frames::{MachineFrame, Named, RUNTIMES, Thread};
use std::cell::RefCell;
use std::path::Path;

/// Leaves every frame that the threads' stacks could hold, with one read in `one_in` damaged.
/// Returns how many functions were named.
fn walk_everywhere(target: &LiveProcess, random: &mut Random, one_in: u64) -> usize {
    let process = Process::new(target, false);
    let hotspot = RUNTIMES.iter().find(|it| it.libraries == ["libjvm.so"]);
    let mut reader = (hotspot.unwrap().open)(&process).ok().unwrap();
    let random = RefCell::new(random);
    let memory = |at: Address, buffer: &mut [u8]| {
        target.read_memory(at, buffer).then_some(())?;
        let mut random = random.borrow_mut();
        if !buffer.is_empty() && random.one_in(one_in) {
            random.damage(buffer);
        }
        Some(())
    };
    let blur = |word: u64| {
        let mut random = random.borrow_mut();
        let noise = random.edge();
        if random.one_in(one_in) {
            word.wrapping_add(noise)
        } else {
            word
        }
    };
    let (mut names, mut time) = (Vec::new(), 0);
    let tops = process.threads().iter().filter_map(|it| it.stack_pointer);
    for at in tops.flat_map(|top| (top.0..top.0 + 8192).step_by(8)) {
        let [fp, pc] = process.record(Address(at)).unwrap_or_default().map(blur);
        for is_interrupted in [false, true] {
            let frame = MachineFrame {
                pc,
                sp: blur(at + 16),
                fp,
                is_interrupted,
                is_generated: true,
                has_no_table: false,
            };
            // So late that all that is remembered is checked again.
            time += 1 << 30;
            let mut thread = Thread {
                id: Tid(0),
                time,
                now: time,
                is_stopped: false,
                stack: &mut |at| process.u64(Address(at)).map(blur),
                memory: &memory,
            };
            reader.step(&frame, &[blur(at + 16); 33], &mut thread, &mut names);
        }
    }
    let is_function = |name: &&Named| matches!(name, Named::Function(_));
    names.iter().filter(is_function).count()
}

/// The debug build panics on any overflow, and a walk without a bound would never end.
#[test]
fn fuzz_java_frames() {
    let scratch = jvm::compiled();
    let flags = ["-XX:CompileThresholdScaling=0.01"];
    let java = jvm::start(&scratch, Path::new("java"), "Serial", &flags);
    let target = ptally_os::open(Pid(java.running.child.id())).unwrap();
    assert!(walk_everywhere(&target, &mut Random::new(0), u64::MAX) > 10);
    ptally_fuzz::run(12, |random| {
        let one_in = *random.pick(&[3, 11, 47]);
        walk_everywhere(&target, random, one_in);
    });
}
