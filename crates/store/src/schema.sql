-- Times are nanoseconds since boot, and sizes are bytes. docs/recording.md lists what is stable.

CREATE TABLE metadata (name TEXT PRIMARY KEY, int_value INTEGER, str_value TEXT) WITHOUT ROWID;
CREATE TABLE note (ts INTEGER NOT NULL, upid INTEGER, text TEXT NOT NULL);

CREATE TABLE process (
  upid INTEGER PRIMARY KEY, pid INTEGER NOT NULL, name TEXT NOT NULL, start_ts INTEGER, end_ts INTEGER,
  parent_upid INTEGER, cmdline TEXT NOT NULL,
  heap_unseen TEXT, heap_peak INTEGER NOT NULL, heap_peak_ts INTEGER, peak_rss INTEGER NOT NULL,
  uid INTEGER, android_appid INTEGER, android_user_id INTEGER, arg_set_id INTEGER, machine_id INTEGER,
  id INTEGER AS (upid)
);
-- Whether peak_rss was read when the image ended, and the mapped bytes that no ledger saw.
CREATE TABLE process_coverage (
  upid INTEGER PRIMARY KEY, peak_rss_final INTEGER NOT NULL, mapped_anonymous INTEGER NOT NULL, mapped_files INTEGER NOT NULL
);
-- For a process that is older than the recording: its RSS and the kernel's high-water mark at the first poll.
CREATE TABLE process_found (upid INTEGER PRIMARY KEY, found_rss INTEGER NOT NULL, found_peak INTEGER NOT NULL);
CREATE TABLE thread (
  utid INTEGER PRIMARY KEY, tid INTEGER NOT NULL, name TEXT NOT NULL, start_ts INTEGER,
  upid INTEGER NOT NULL, is_main_thread INTEGER NOT NULL,
  end_ts INTEGER, is_idle INTEGER DEFAULT 0, machine_id INTEGER, arg_set_id INTEGER,
  id INTEGER AS (utid)
);

-- Frames hold a file's own addresses, so one row serves every process that loaded the file.
CREATE TABLE stack_profile_mapping (
  id INTEGER PRIMARY KEY, name TEXT NOT NULL, build_id TEXT NOT NULL, start INTEGER NOT NULL, end INTEGER NOT NULL,
  exact_offset INTEGER DEFAULT 0, start_offset INTEGER DEFAULT 0, load_bias INTEGER DEFAULT 0
);
-- Function names and source paths, each once: a C++ name can fill a page.
CREATE TABLE string (id INTEGER PRIMARY KEY, text TEXT NOT NULL);
CREATE TABLE frame (
  id INTEGER PRIMARY KEY, name_id INTEGER NOT NULL, mapping INTEGER, rel_pc INTEGER NOT NULL, symbol_set_id INTEGER,
  type TEXT NOT NULL
);
CREATE TABLE symbol (
  symbol_set_id INTEGER, depth INTEGER, name_id INTEGER NOT NULL, file_id INTEGER, line_number INTEGER,
  inlined INTEGER NOT NULL, PRIMARY KEY (symbol_set_id, depth)
) WITHOUT ROWID;
-- For a language that has a runtime: whether the function is the client's, a package's or built in.
CREATE TABLE symbol_origin (symbol_id INTEGER PRIMARY KEY, language TEXT NOT NULL, origin TEXT NOT NULL);

-- Each row of these stands for up to 256 of the view that has the rest of its name: see packed.rs.
CREATE TABLE packed_place (i INTEGER PRIMARY KEY);
INSERT INTO packed_place WITH RECURSIVE n (i) AS (SELECT 0 UNION ALL SELECT i + 1 FROM n LIMIT 256) SELECT i FROM n;
CREATE TABLE packed_stack_profile_callsite (first INTEGER PRIMARY KEY, starts, distances, depths, frames, wide);
-- What every figure is keyed by. heap_name is NULL for figures that are not about a heap.
CREATE TABLE packed_site (heap_name TEXT, owner TEXT, least_callsite, first, gaps, upid, utid, callsite_id, wide, reals);
-- A site's change since the snapshot before. `ended` is what was live when its image ended.
CREATE TABLE packed_heap_change (
  ts INTEGER, first, gaps, allocated, allocated_count, freed, freed_count, ended, ended_count, unsampled, wide, reals
);
CREATE TABLE packed_heap_process_peak (first, gaps, size, count, wide, reals);
CREATE TABLE packed_metric_change (ts INTEGER, metric TEXT, first, gaps, value, wide, reals);
CREATE TABLE packed_ledger_site (ledger_id INTEGER, first, gaps, resident, pinned, classified, claimed_twice, wide, reals);
CREATE INDEX sites_by_ledger ON packed_ledger_site (ledger_id);

CREATE TABLE snapshot (ts INTEGER PRIMARY KEY);
CREATE TABLE perf_sample (
  id INTEGER PRIMARY KEY, ts INTEGER NOT NULL, utid INTEGER NOT NULL, cpu INTEGER, cpu_mode TEXT NOT NULL,
  callsite_id INTEGER, unwind_error TEXT, perf_session_id INTEGER DEFAULT 0
);

-- `regions` is JSON like `detail`, compressed with LZ4.
CREATE TABLE ledger (
  id INTEGER PRIMARY KEY, upid INTEGER NOT NULL, ts INTEGER NOT NULL, reason TEXT NOT NULL,
  rss INTEGER NOT NULL, pss INTEGER NOT NULL, swapped INTEGER NOT NULL, detail TEXT NOT NULL, regions BLOB
);
CREATE TABLE ledger_entry (
  ledger_id INTEGER NOT NULL, path TEXT NOT NULL, resident INTEGER NOT NULL, swapped INTEGER NOT NULL, how TEXT NOT NULL,
  private INTEGER
);
CREATE INDEX entries_by_ledger ON ledger_entry (ledger_id);
