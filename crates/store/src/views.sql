-- The views of every format. docs/recording.md lists those that are stable.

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
