//! The ledger engine: a snapshot in, a tree of resident bytes out. Does no I/O.
