-- What a recording holds in place of some of views.sql, with the same rows. Other clients cannot
-- look a row of a packed view up, so these find stacks in the packed table, and unpack the others once.

CREATE VIEW heap_profile_allocation AS
  SELECT 2 * c.rowid + i AS id, ts, upid, heap_name, callsite_id,
    CASE WHEN i THEN -freed_count - ended_count ELSE allocated_count END AS count,
    CASE WHEN i THEN -freed - ended ELSE allocated END AS size, utid, owner
  FROM heap_change c JOIN site s ON s.id = site_id CROSS JOIN packed_place ON i < 2 WHERE size OR count;

CREATE VIEW stack AS
  SELECT callsite_id, FUNCTION_AND_STACK FROM (SELECT first + i AS callsite_id
    FROM packed_stack_profile_callsite CROSS JOIN packed_place ON i < length(frames) LIMIT -1 OFFSET 0);

CREATE VIEW heap_by_stack AS
  SELECT *, FUNCTION_AND_STACK FROM (
    SELECT upid, callsite_id, sum(allocated - freed) AS live, sum(allocated) AS allocated,
      sum(allocated_count) AS allocations,
      sum((allocated - freed - ended) * (ts <= (SELECT int_value FROM metadata WHERE name = 'heap_peak_ts'))) AS peak
    FROM heap_change JOIN site ON site.id = site_id GROUP BY upid, callsite_id);

CREATE VIEW metric_by_stack AS
  SELECT *, FUNCTION_AND_STACK FROM (
    SELECT metric, upid, callsite_id, sum(value) AS value
    FROM metric_change JOIN site ON site.id = site_id GROUP BY metric, upid, callsite_id);
