//! What the operating system tells about a process, behind safe functions.
