-- The packed tables, row by row. The braces read one number of a column: see column.rs.
-- With OFFSET, SQLite unpacks a view once and indexes it, and does not search it for each row of a join.

CREATE VIEW stack_profile_callsite AS
  SELECT head + i AS id, depth + i AS depth,
    CASE WHEN i THEN head + i - 1 WHEN distance THEN head - distance END AS parent_id, {frames head-first+i} AS frame_id
  FROM (SELECT first, first + {starts i} AS head, first + {starts i+1} AS next, {distances i} AS distance,
      {depths i} AS depth, frames, wide
    FROM packed_stack_profile_callsite CROSS JOIN packed_place ON i < length(depths) LIMIT -1 OFFSET 0)
  CROSS JOIN packed_place ON i < next - head LIMIT -1 OFFSET 0;

CREATE VIEW site AS
  SELECT first + i + {gaps i} AS id, {upid i} AS upid, {utid i} AS utid, heap_name, owner,
    least_callsite + {callsite_id i} AS callsite_id
  FROM packed_site CROSS JOIN packed_place ON i < length(gaps) LIMIT -1 OFFSET 0;

-- Only `ptally sql` fills in the four that are NULL.
CREATE VIEW heap_change AS
  SELECT ts, first + i + {gaps i} AS site_id, {allocated i} AS allocated, {allocated_count i} AS allocated_count,
    {freed i} AS freed, {freed_count i} AS freed_count, {ended i} AS ended, {ended_count i} AS ended_count,
    NULL AS samples, NULL AS allocated_variance, NULL AS freed_variance, NULL AS ended_variance,
    packed_heap_change.rowid * 256 + i AS rowid
  FROM packed_heap_change CROSS JOIN packed_place ON i < length(gaps) LIMIT -1 OFFSET 0;

CREATE VIEW heap_process_peak AS
  SELECT first + i + {gaps i} AS site_id, {size i} AS size, {count i} AS count, NULL AS variance
  FROM packed_heap_process_peak CROSS JOIN packed_place ON i < length(gaps) LIMIT -1 OFFSET 0;

CREATE VIEW metric_change AS
  SELECT ts, first + i + {gaps i} AS site_id, metric, {value i} AS value
  FROM packed_metric_change CROSS JOIN packed_place ON i < length(gaps) LIMIT -1 OFFSET 0;

CREATE VIEW ledger_site AS
  SELECT ledger_id, first + i + {gaps i} AS site_id, {resident i} AS resident, {pinned i} AS pinned,
    {resident i} - {classified i} AS unclassified, {claimed_twice i} AS claimed_twice
  FROM packed_ledger_site CROSS JOIN packed_place ON i < length(gaps) LIMIT -1 OFFSET 0;
