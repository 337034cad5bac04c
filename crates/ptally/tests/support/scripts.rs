//! Scripts that fill a heap, print its own figures as a line of JSON, and wait.
#![allow(
    dead_code,
    reason = "each test binary uses its own part of this module"
)]

use std::ffi::OsStr;
use std::process::Command;

/// Keeps small, large and huge blocks, after a burst that leaves whole chunks without any.
pub const PHP_WORK: &str = r#"
$kept = [];
for ($n = 0; $n < 200000; $n++) $kept[] = ["id" => $n, "name" => str_repeat("x", $n % 90) . $n];
for ($n = 0; $n < 200000; $n++) if ($n % 4) unset($kept[$n]);
for ($n = 0; $n < 120; $n++) $texts[] = str_repeat("y", 100 + $n * $n * 3);
$huge = [str_repeat("z", 3 << 20), str_repeat("z", 5 << 20)];
for ($n = 0; $n < 300000; $n++) $burst[] = str_repeat("b", 100) . $n;
unset($burst);
"#;

/// Runs each line of its input, and answers with the figures again.
const PHP_ANSWER: &str = r#"
$line = "";
$cache = function_exists("opcache_get_status") ? opcache_get_status(false) : false;
$jit = $cache["jit"]["buffer_size"] ?? 0;
$scripts = $cache ? array_sum(array_slice($cache["memory_usage"], 0, 3)) : 0;
do {
    eval($line);
    printf('{"used": %d, "mapped": %d, "opcache": %d, "jit": %d}' . "\n",
        memory_get_usage(), memory_get_usage(true), $scripts, $jit);
} while ($line = fgets(STDIN));
"#;

pub fn php(program: impl AsRef<OsStr>, settings: &[&str]) -> Command {
    let mut command = Command::new(program);
    for setting in ["memory_limit=-1"].iter().chain(settings) {
        command.args(["-d", setting]);
    }
    command.args(["-r", &format!("{PHP_WORK}{PHP_ANSWER}")]);
    command
}

/// Keeps one object in sixteen, and some fibers. It too runs each line of its input.
const RUBY: &str = r##"
$stdout.sync = true
made = Array.new(500_000) { |n| n % 3 == 0 ? [n, n, n, n] : "row #{n}".ljust(n % 5 == 0 ? 99 : 0) }
kept = made.select.with_index { |_, n| n % 16 == 0 }
made.clear
fibers = Array.new(100) { Fiber.new { Fiber.yield }.tap(&:resume) }
sizes = GC::INTERNAL_CONSTANTS
line = ""
begin
  eval(line)
  jit = defined?(RubyVM::YJIT) && RubyVM::YJIT.runtime_stats&.fetch(:code_region_size, 0) || 0
  GC.start
  used = if GC.respond_to?(:stat_heap)
    GC.stat_heap.values.sum { |heap| heap[:slot_size] * (heap[:total_allocated_objects] - heap[:total_freed_objects]) }
  else
    GC.stat(:heap_live_slots) * sizes[:RVALUE_SIZE]
  end
  pages = GC.stat(:heap_allocated_pages) * sizes.fetch(:HEAP_PAGE_SIZE, 16344)
  printf(%({"used": %d, "pages": %d, "strings": %d, "fibers": %d, "jit": %d}\n),
    used, pages, ObjectSpace.count_objects[:T_STRING], fibers.size, jit)
end while line = $stdin.gets
"##;

pub fn ruby(program: impl AsRef<OsStr>, options: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(options).args(["-e", RUBY]);
    command
}

/// Keeps a table of many small columns and a few large ones, and drops as many. The pool counts
/// the sizes asked for, so these are sizes that fill mimalloc's blocks once they are aligned.
const PYARROW: &str = "import json, sys, pyarrow as pa
def column(rows): return pa.repeat(pa.scalar(7, pa.int64()), rows)
made = [column((1024 << n % 5) - 8) for n in range(1000)] + [column((1 << 20) - 8) for _ in range(6)]
kept = made[::2]
del made
print(json.dumps({'used': pa.total_allocated_bytes(), 'version': pa.__version__}), flush=True)
sys.stdin.read()";

pub fn pyarrow() -> Command {
    let mut command = Command::new("/usr/bin/python3");
    // The system's numpy is too old for it, and `-S` hides that.
    (command.args(["-S", "-c", PYARROW])).env("PYTHONPATH", crate::support::tool("pyarrow"));
    command
}

const FREE_THREADED: &str = "import sys
kept = [str(i) * (i % 9) for i in range(600000)][::2]
print('{\"blocks\": %d}' % sys.getallocatedblocks(), flush=True)
sys.stdin.read()";

pub fn free_threaded_python() -> Command {
    let mut command = Command::new(crate::support::conda("pythons/3.14t/bin/python3"));
    command.args(["-c", FREE_THREADED]);
    command
}
