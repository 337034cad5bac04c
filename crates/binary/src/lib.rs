//! Object files: symbols, unwind tables and disassembly. Knows no process.
