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

CREATE VIEW stack_profile_frame AS
  SELECT id, (SELECT text FROM string WHERE id = name_id) AS name, mapping, rel_pc, symbol_set_id, type,
    NULL AS deobfuscated_name
  FROM frame;

CREATE VIEW stack_profile_symbol AS
  SELECT symbol_set_id + depth AS id, symbol_set_id, (SELECT text FROM string WHERE id = name_id) AS name,
    (SELECT text FROM string WHERE id = file_id) AS source_file, line_number, inlined, language, origin
  FROM symbol LEFT JOIN symbol_origin ON symbol_id = symbol_set_id + depth;

CREATE VIEW heap_profile_allocation AS
  SELECT 2 * c.rowid AS id, ts, upid, heap_name, callsite_id, allocated_count AS count, allocated AS size, utid, owner
  FROM heap_change c JOIN site s ON s.id = site_id WHERE allocated != 0 OR allocated_count != 0
  UNION ALL
  SELECT 2 * c.rowid + 1, ts, upid, heap_name, callsite_id, -freed_count - ended_count, -freed - ended, utid, owner
  FROM heap_change c JOIN site s ON s.id = site_id WHERE freed + ended != 0 OR freed_count + ended_count != 0;

CREATE VIEW heap_timeline AS
  SELECT ts, ts - min(ts) OVER () AS time, sum(sum(allocated - freed - ended)) OVER (ORDER BY ts) AS size
  FROM heap_change GROUP BY ts;

CREATE VIEW heap_peak AS
  SELECT ts, time, size, round(size / 1024.0 / 1024.0, 2) AS mib FROM heap_timeline
  WHERE ts <= (SELECT int_value FROM metadata WHERE name = 'heap_peak_ts') ORDER BY ts DESC LIMIT 1;

-- Each frame's functions, outermost first, joined by semicolons.
CREATE VIEW frame_text AS
  SELECT f.id, coalesce(
    (SELECT group_concat(name, ';') FROM
      (SELECT name FROM stack_profile_symbol WHERE symbol_set_id = f.symbol_set_id ORDER BY id DESC)),
    f.name) AS text
  FROM stack_profile_frame f;

CREATE VIEW stack AS
  SELECT leaf.id AS callsite_id, (SELECT name FROM stack_profile_frame WHERE id = leaf.frame_id) AS function, (
    WITH RECURSIVE up (parent_id, text) AS (
      SELECT leaf.parent_id, (SELECT text FROM frame_text WHERE id = leaf.frame_id)
      UNION ALL
      SELECT c.parent_id, (SELECT text FROM frame_text WHERE id = c.frame_id) || ';' || up.text
      FROM up JOIN stack_profile_callsite c ON c.id = up.parent_id
      WHERE c.parent_id IS NULL OR c.parent_id < c.id)
    SELECT text FROM up WHERE parent_id IS NULL) AS stack
  FROM stack_profile_callsite leaf;

CREATE VIEW heap_by_stack AS
  SELECT totals.*, function, stack FROM (
    SELECT upid, callsite_id, sum(allocated - freed) AS live, sum(allocated) AS allocated,
      sum(allocated_count) AS allocations,
      sum((allocated - freed - ended) * (ts <= (SELECT int_value FROM metadata WHERE name = 'heap_peak_ts'))) AS peak
    FROM heap_change JOIN site ON site.id = site_id GROUP BY upid, callsite_id) totals
  JOIN stack USING (callsite_id);

CREATE VIEW heap_by_function AS
  SELECT function, sum(live) AS live, sum(allocated) AS allocated, sum(allocations) AS allocations, sum(peak) AS peak
  FROM heap_by_stack GROUP BY function;

CREATE VIEW metric_by_stack AS
  SELECT totals.*, function, stack FROM (
    SELECT metric, upid, callsite_id, sum(value) AS value
    FROM metric_change JOIN site ON site.id = site_id GROUP BY metric, upid, callsite_id) totals
  JOIN stack USING (callsite_id);

CREATE VIEW ledger_timeline AS
  SELECT ts, upid, reason, path, resident, e.swapped, how, private FROM ledger JOIN ledger_entry e ON ledger_id = id;
