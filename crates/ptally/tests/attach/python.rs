use crate::support::{Scratch, eventually};
use crate::{ask, attach, detach, folded, start};

/// Keeps 1,000 small objects for each line that it reads, and says which allocator it has.
const SERVICE: &str = "
import ctypes, sys, threading, time
name = ctypes.pythonapi._PyMem_GetCurrentAllocatorName
name.restype = ctypes.c_char_p
kept = [None] * 5000
def idle():
    while True:
        [bytes(size) for size in range(0, 3000, 100)]
        time.sleep(0.01)
def grow(start):
    for at in range(start, start + 1000):
        kept[at] = b'x' * size
size = 167
threading.Thread(target=idle, daemon=True).start()
print('ready', flush=True)
for line in sys.stdin:
    if line.strip():
        grow(int(line))
    print(name(), flush=True)
";

#[test]
fn a_running_python_gets_lines_and_small_objects_and_its_allocator_back() {
    let scratch = Scratch::new();
    let mut python = start(&mut scratch.command("/usr/bin/python3", &["-c", SERVICE]));
    for first in ["0", "1000"] {
        let ptally = attach(&scratch, &python.pid(), 1);
        ask(&mut python, first);
        detach(ptally);
        let live = folded(&scratch, "live");
        let rows = live.lines().filter(|row| row.contains(";<module>;grow"));
        let bytes = rows.map(|row| row.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
        assert_eq!(bytes.sum::<u64>(), 1000 * 200, "{live}");
        eventually("the hooks are out", || {
            ask(&mut python, "") == "b'pymalloc'"
        });
    }
}
