//! The rows of Ruby and of PHP.

use super::{RowHelp, row};

pub(super) const ROWS: &[RowHelp] = &[
    row(
        "runtime/ruby",
        "What Ruby maps by itself: the slots of its objects, its fibers' stacks and YJIT's code.",
        "What does not fit in a slot, such as a long string's text, comes from `malloc` and is under `heap`.",
    ),
    row(
        "runtime/ruby/heap/used",
        "The slots of Ruby objects, including garbage that is not swept yet.",
        "The census counts them by type. `ObjectSpace.dump_all`, of the library `objspace`, shows what holds them.",
    ),
    row(
        "runtime/ruby/heap/free",
        "Room on the pages of Ruby's heap that holds no object. The collector keeps 20% to 65% free on purpose.",
        "`Process.warmup` (before 3.3, repeated `GC.compact`) moves the objects together and gives pages back.",
    ),
    row(
        "runtime/ruby/heap/free/slots",
        "Free slots on pages that still hold an object. Only objects of the same size can use them.",
        "`GC.compact` empties most of these pages. Objects that C extensions pin stay where they are.",
    ),
    row(
        "runtime/ruby/heap/free/pages",
        "Pages without any object, which the collector keeps for new ones.",
        "`Process.warmup` gives them back at once. Before 3.3, each full collection gives back a part.",
    ),
    row(
        "runtime/ruby/heap/headers",
        "The header and the padding of each page.",
        "It is a small, fixed share of the heap.",
    ),
    row(
        "runtime/ruby/transient",
        "Where Ruby 3.1 keeps the items of young arrays, hashes and structs.",
        "It is at most 32 MiB, and never shrinks. Ruby 3.3 has none.",
    ),
    row(
        "runtime/ruby/transient/used",
        "The items of arrays, hashes and structs that were made since the last collection.",
        "The next collection drops them, or moves them to `malloc`.",
    ),
    row(
        "runtime/ruby/transient/free",
        "Blocks of the transient heap that were filled once, and wait to be filled again.",
        "It is at most 32 MiB, and never shrinks. Ruby 3.3 has none.",
    ),
    row(
        "runtime/ruby/fibers",
        "The stacks of fibers, those of external enumerators among them, and the pool of unused ones.",
        "Keep fewer fibers at once, and let each run to its end.",
    ),
    row(
        "runtime/ruby/jit",
        "Machine code that YJIT generated. Its tables come from `malloc`, and are under `heap`.",
        "`--yjit-exec-mem-size` bounds it.",
    ),
    row(
        "runtime/php",
        "What PHP maps beside its heap. The values of scripts are under `heap`.",
        "`fiber.stack_size` bounds each fiber's stack.",
    ),
    row(
        "runtime/php/fibers",
        "The C stacks of fibers, as deep as each has ever gone.",
        "Keep fewer fibers suspended at once.",
    ),
    row(
        "shared/opcache",
        "PHP's opcache, which all workers of a server share. Each counts the pages that it has touched.",
        "Use PSS for totals. `opcache_get_status()` tells how full it is.",
    ),
    row(
        "shared/opcache/scripts",
        "Compiled PHP scripts and their strings. Room that was never used is not resident.",
        "`opcache.memory_consumption` bounds it. Scripts that changed keep their old room until the cache restarts.",
    ),
    row(
        "shared/opcache/jit",
        "Machine code that PHP's JIT compiler generated.",
        "`opcache.jit_buffer_size` bounds it.",
    ),
];
