//! The rows of WebAssembly, and of the runtimes that browsers have beside V8's heap.

use super::{RowHelp, row};

const WASM_MEMORY: &str = "The linear memories of WebAssembly modules. The engine does not know which bytes a module's own allocator has freed.";
const WASM_MEMORY_REMEDY: &str = "A linear memory never shrinks. Give the module smaller inputs, or drop the instance and make a new one.";

pub(super) const ROWS: &[RowHelp] = &[
    row("runtime/v8/wasm-memory", WASM_MEMORY, WASM_MEMORY_REMEDY),
    row(
        "runtime/v8/wasm-code",
        "Machine code that V8 compiled from WebAssembly.",
        "Compile each module once, and make every instance from that `WebAssembly.Module`.",
    ),
    row(
        "runtime/v8/wasm-code/used",
        "The compiled functions of WebAssembly modules, and their jump tables.",
        "Compile each module once, and make every instance from that `WebAssembly.Module`.",
    ),
    row(
        "runtime/v8/wasm-code/free",
        "Room between compiled functions, mostly where optimised code has replaced the first code.",
        "V8 gives back each page that is wholly free.",
    ),
    row(
        "runtime/v8/resizable-buffers",
        "`ArrayBuffer`s that were made with a `maxByteLength`. Other buffers are in `heap`.",
        "`resize` one to less, or drop it.",
    ),
    row(
        "runtime/oilpan",
        "Oilpan, V8's collected heap of C++ objects. In Chromium it holds the DOM, styles and layout.",
        "Keep fewer elements, detached ones included. A heap snapshot in DevTools names them.",
    ),
    row(
        "runtime/oilpan/heap/used",
        "C++ objects such as DOM nodes, including garbage that is not swept yet.",
        "Keep fewer elements, detached ones included. A heap snapshot in DevTools names them.",
    ),
    row(
        "runtime/oilpan/heap/free",
        "Room between Oilpan's objects, and freed pages that it keeps.",
        "New objects reuse it. Most objects never move, so those that survive keep their pages.",
    ),
    row(
        "runtime/*/heap/headers",
        "The header of each page or chunk of the collected heap, with its bitmaps.",
        "It is a small, fixed share of the heap.",
    ),
    row(
        "runtime/spidermonkey",
        "What Firefox's JavaScript engine maps by itself: its heap, compiled code and WebAssembly memories.",
        "`about:memory` splits it by tab and by kind of object.",
    ),
    row(
        "runtime/spidermonkey/heap/used",
        "JavaScript objects, strings and scripts that left the nursery, including garbage that is not swept yet.",
        "`about:memory` splits them by tab, and the Memory panel of the developer tools shows what holds them.",
    ),
    row(
        "runtime/spidermonkey/heap/free",
        "Free cells and empty arenas of the tenured heap.",
        "SpiderMonkey reuses them, and compacts the heap when the browser is idle.",
    ),
    row(
        "runtime/spidermonkey/nursery",
        "The young generation, where objects start.",
        "The preference `javascript.options.mem.nursery.max_kb` bounds it.",
    ),
    row(
        "runtime/spidermonkey/buffers",
        "The slots and elements of objects and arrays that outgrew their cells, with the room between them.",
        "Keep fewer or shorter arrays.",
    ),
    row(
        "runtime/spidermonkey/code",
        "Machine code that SpiderMonkey compiled from JavaScript, regular expressions and WebAssembly.",
        "It grows with the code that is run.",
    ),
    row(
        "runtime/spidermonkey/wasm-memory",
        WASM_MEMORY,
        WASM_MEMORY_REMEDY,
    ),
];
