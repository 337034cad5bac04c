//! The rows under `runtime`.

use super::{RowHelp, row};

const AT_REST: &str = "If it changed during the walk, `ptally explain --pause` reads it at rest.";
const FIXED: &str = "Nothing to do: it is small, and does not grow with the work.";

pub(super) const ROWS: &[RowHelp] = &[
    row(
        "runtime",
        "Memory that a language runtime manages by itself: its objects, compiled code and tables.",
        "The runtime's own settings size these areas, and its heap profiler names the objects.",
    ),
    row(
        "runtime/*/heap",
        "The runtime's garbage-collected heap.",
        "Lower the runtime's heap limit, or keep fewer objects reachable.",
    ),
    row(
        "runtime/*/heap/used",
        "Objects on the collected heap, including garbage that is not collected yet.",
        "The runtime's heap profiler names the objects and what keeps them reachable.",
    ),
    row(
        "runtime/*/heap/free",
        "Resident parts of the collected heap that hold no object now.",
        "Have the collector give memory back sooner, by a lower limit on its heap.",
    ),
    row(
        "runtime/jvm/code-cache",
        "Machine code that the JVM's compilers and interpreter generated.",
        "`-XX:ReservedCodeCacheSize` bounds it.",
    ),
    row(
        "runtime/jvm/metaspace",
        "The JVM's records of loaded classes and methods.",
        "Steady growth points to leaked class loaders. `-XX:MaxMetaspaceSize` bounds it.",
    ),
    row(
        "runtime/jvm/gc",
        "The collector's tables, such as card tables and mark bitmaps.",
        "They grow with the heap's size. `-XX:+UseSerialGC` needs the least.",
    ),
    row(
        "runtime/go/stacks",
        "The stacks of goroutines.",
        "Steady growth points to goroutines that never end; Go's goroutine profile lists them.",
    ),
    row(
        "runtime/python/arenas",
        "CPython's arenas, which hold its objects of up to 512 bytes. Larger ones are in `heap`.",
        "One live object keeps a whole arena. Keep fewer objects at once, or do the heavy work in a child process.",
    ),
    row(
        "runtime/v8",
        "The spaces of V8's JavaScript heap, and its compiled code.",
        "`--max-old-space-size` and `--max-semi-space-size` bound them; a heap snapshot names the objects.",
    ),
    row(
        "runtime/*/heap/unsplit",
        "Pages of the collected heap that could not be told into used and free.",
        AT_REST,
    ),
    row(
        "runtime/python",
        "What CPython keeps outside `malloc`: its small objects and its frames.",
        "The stacks name the Python lines that made the objects. Larger objects are in `heap`.",
    ),
    row(
        "runtime/python/arenas/used",
        "Python objects of up to 512 bytes that are alive.",
        "The census counts them by type, and the stacks name their lines. `__slots__`, tuples and arrays take less.",
    ),
    row(
        "runtime/python/arenas/free",
        "Room in CPython's arenas that holds no object. An arena goes back to the kernel only when all of it is free.",
        "Keep fewer objects alive at once, or do the heavy work in a child process.",
    ),
    row(
        "runtime/python/arenas/free/blocks",
        "Free blocks in pools that still hold a live object. Only objects of the same size can use them.",
        "The `pinned` metric names the lines whose objects hold these pools. Make long-lived objects together.",
    ),
    row(
        "runtime/python/arenas/free/pools",
        "Empty pools in arenas that still hold a live object. Any small object can use them.",
        "Keep fewer objects alive at once, or do the heavy work in a child process.",
    ),
    row(
        "runtime/python/arenas/headers",
        "The header and the padding of each pool.",
        "It is a small, fixed share of the arenas.",
    ),
    row(
        "runtime/python/arenas/unsplit",
        "Pools that were in swap, or changed while they were read.",
        AT_REST,
    ),
    row(
        "runtime/python/frames",
        "Each thread's stack of Python frames.",
        "Run fewer threads, or recurse less deeply.",
    ),
    row(
        "runtime/jvm",
        "What the JVM maps by itself: the Java heap, classes, compiled code and the collector's tables.",
        "`-Xmx` bounds only the heap. Direct buffers, zlib and JNI use `malloc`, and are under `heap`.",
    ),
    row(
        "runtime/jvm/heap/used",
        "Java objects, including garbage that is not collected yet.",
        "`jcmd PID GC.class_histogram` counts the live ones by class, and `jcmd PID GC.heap_dump FILE` shows what holds them.",
    ),
    row(
        "runtime/jvm/heap/free",
        "Parts of the Java heap that were used once and hold no object now.",
        "Lower `-Xms`. With G1, `-XX:G1PeriodicGCInterval` gives them back while the program idles.",
    ),
    row(
        "runtime/jvm/heap/counted-again",
        "Non-generational ZGC maps its heap three times, and RSS counts each mapping.",
        "These bytes are not real. Judge the process by PSS or by its cgroup's charge.",
    ),
    row(
        "runtime/jvm/class-space",
        "The part of the metaspace that holds the classes' own records.",
        "Steady growth points to leaked class loaders; `jcmd PID VM.classloader_stats` lists them.",
    ),
    row(
        "runtime/jvm/code-cache/methods",
        "The program's methods, as the JIT compilers translated them.",
        "`-XX:TieredStopAtLevel=1` compiles each once and smaller, at a cost in speed.",
    ),
    row(
        "runtime/jvm/code-cache/stubs",
        "The JVM's own interpreter, stubs and adapters.",
        FIXED,
    ),
    row(
        "runtime/jvm/code-cache/free",
        "Room left by compiled methods that were thrown away.",
        "New methods reuse it. `-XX:ReservedCodeCacheSize` bounds it.",
    ),
    row(
        "runtime/jvm/code-cache/segment-maps",
        "The index from an address to its compiled method.",
        "It is under 1% of the code cache.",
    ),
    row(
        "runtime/jvm/code-cache/unsplit",
        "Pages of the code cache whose blocks could not be read.",
        AT_REST,
    ),
    row(
        "runtime/jvm/cds",
        "The archive of the JDK's classes, mapped from a file.",
        "JVMs on one machine share the pages that none has written to.",
    ),
    row(
        "runtime/jvm/counters",
        "The `hsperfdata` file that `jstat` reads.",
        FIXED,
    ),
    row(
        "runtime/go",
        "What Go's runtime maps by itself: its heap, the goroutines' stacks and its tables.",
        "`GOMEMLIMIT` bounds their sum, as far as the live objects allow.",
    ),
    row(
        "runtime/go/heap/used",
        "Go objects, including garbage that is not swept yet.",
        "The `live` metric names the lines that made them. A lower `GOGC` leaves less garbage.",
    ),
    row(
        "runtime/go/heap/free/fragmented",
        "Free slots in spans that still hold an object. Only objects of the same size can use them.",
        "Go never moves objects. After dropping most of a collection, copy the rest into a new one.",
    ),
    row(
        "runtime/go/heap/free/idle",
        "Pages in no span, which the runtime reuses or slowly gives back.",
        "`debug.FreeOSMemory()` gives them back at once, and `GOMEMLIMIT` keeps fewer.",
    ),
    row(
        "runtime/go/metadata",
        "The runtime's tables about its heap.",
        "They grow with the most that the heap has ever held, and do not shrink.",
    ),
    row(
        "runtime/go/metadata/records",
        "A record for each span, and the profiler's for each stack.",
        "They follow the most spans that there have been.",
    ),
    row(
        "runtime/go/metadata/arenas",
        "For each 64 MiB of heap, the table from a page to its span.",
        "They follow the heap's highest size.",
    ),
    row(
        "runtime/go/metadata/mark-bits",
        "A bit for each object, which the collector sets if it is reachable.",
        "Fewer, larger objects need fewer.",
    ),
    row(
        "runtime/go/metadata/page-allocator",
        "The bitmaps and summaries of the heap's free pages.",
        FIXED,
    ),
    row(
        "runtime/go/metadata/gc-work",
        "The collector's queues of objects to scan.",
        "They grow with very wide structures of pointers, and are freed after a collection.",
    ),
    row(
        "runtime/go/metadata/profile",
        "The hash table of the heap profile.",
        "It is at most 1.4 MiB. ptally reads that profile for Go's stacks.",
    ),
    row(
        "runtime/v8/*",
        "One space of V8's heap.",
        "`--max-old-space-size` bounds all but the young ones; a heap snapshot names the objects.",
    ),
    row(
        "runtime/v8/*/used",
        "JavaScript objects in this space, including dead ones that are not swept yet.",
        "Start node with `--heapsnapshot-signal=SIGUSR2`, and open a snapshot in Chrome's DevTools to see what holds them.",
    ),
    row(
        "runtime/v8/*/free",
        "Room on this space's pages that holds no object.",
        "V8 reuses it, and compacts under pressure. A lower `--max-old-space-size` makes that sooner.",
    ),
    row(
        "runtime/v8/*/headers",
        "Each page's header and mark bits.",
        "It is a small, fixed share of the space.",
    ),
    row(
        "runtime/v8/new",
        "The young generation, where objects start. Half of it is always empty.",
        "`--max-semi-space-size` bounds it, at the cost of more collections.",
    ),
    row(
        "runtime/v8/old",
        "Objects that survived two collections of the young generation.",
        "If it grows steadily, compare two heap snapshots. `--max-old-space-size` bounds it.",
    ),
    row(
        "runtime/v8/code",
        "Machine code that V8 compiled from JavaScript and regular expressions.",
        "Steady growth points to `eval`, `new Function` or `vm` scripts that are kept.",
    ),
    row(
        "runtime/v8/large",
        "Old objects too large for a page, such as long strings and arrays.",
        "A heap snapshot names them. Stream large inputs instead of reading them whole.",
    ),
    row(
        "runtime/v8/large-new",
        "Young objects too large for a page.",
        "Most go at the next collection.",
    ),
    row(
        "runtime/v8/large-code",
        "Compiled functions too large for a page.",
        "Split very large functions.",
    ),
    row(
        "runtime/v8/read-only",
        "Objects that every isolate starts with, and none changes.",
        FIXED,
    ),
    row(
        "runtime/v8/trusted",
        "Bytecode and the compilers' data, kept apart from what scripts can reach.",
        "It grows with the code that is loaded and run.",
    ),
    row(
        "runtime/v8/map",
        "The hidden classes that describe objects' shapes.",
        "Use a `Map` where an object would get ever new keys.",
    ),
    row(
        "runtime/v8/pooled",
        "Freed pages that V8 keeps for reuse.",
        "V8 gives them back when the program has been idle.",
    ),
    row(
        "runtime/v8/dispatch-table",
        "The table through which JavaScript functions are called.",
        "It grows with the number of functions.",
    ),
    row(
        "runtime/v8/other",
        "Pages that V8 reserved, whose space is not known. In Chromium also its tables of pointers, and freed pages that it keeps.",
        AT_REST,
    ),
];
