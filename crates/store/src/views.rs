//! The views, which a recording holds for other clients, and which we define anew to read one.

use crate::column;
use crate::packed::Layout;

const VIEWS: &str = include_str!("views.sql");
const PACKED_VIEWS: &str = include_str!("packed_views.sql");

/// Those two columns of the stack `callsite_id`. A call site that `starts` lacks is called by the
/// one before it.
const FUNCTION_AND_STACK: &str = "(SELECT name FROM stack_profile_frame WHERE id =
  (SELECT {frames callsite_id-first} FROM packed_stack_profile_callsite WHERE first <= callsite_id ORDER BY first DESC)) AS function,
 (WITH RECURSIVE up (at, path) AS (SELECT callsite_id, '' UNION ALL
  SELECT CASE WHEN instr(starts, char(at-first+1)) THEN at - nullif({distances instr(starts,char(at-first+1))-1}, 0) ELSE at - 1 END,
   ';' || (SELECT text FROM frame_text WHERE id = {frames at-first}) || path
  FROM up JOIN packed_stack_profile_callsite ON first = (SELECT max(first) FROM packed_stack_profile_callsite WHERE first <= at))
  SELECT substr(path, 2) FROM up WHERE at IS NULL) AS stack";

/// The name of each view in `sql`, and its statement from that name on. An empty line ends one.
fn parse(sql: &str) -> impl Iterator<Item = (&str, String)> {
    sql.split("\n\n").filter_map(|paragraph| {
        let (_, rest) = paragraph.split_once("CREATE VIEW ")?;
        let (name, _) = rest.split_once(' ')?;
        let rest = rest.trim_end_matches([';', '\n']);
        let rest = rest.replace("FUNCTION_AND_STACK", FUNCTION_AND_STACK);
        Some((name, column::expand(&rest)))
    })
}

/// What stores them in a new recording. Its writer never uses them, and so is spared their parsing.
pub(crate) fn stored() -> String {
    let mut views: Vec<_> = parse(include_str!("stored_views.sql")).collect();
    for view in parse(VIEWS).chain(parse(PACKED_VIEWS)) {
        views.extend((views.iter().all(|(name, _)| *name != view.0)).then_some(view));
    }
    let row = |(name, rest): &(&str, String)| {
        // They are a quarter of a short recording. None may have a comment inside.
        let words: Vec<_> = rest.split_ascii_whitespace().collect();
        let rest = words.join(" ").replace(", ", ",").replace('\'', "''");
        format!("('view', '{name}', '{name}', 0, 'CREATE VIEW {rest}')")
    };
    let rows: Vec<_> = views.iter().map(row).collect();
    format!(
        "PRAGMA writable_schema = ON; INSERT INTO sqlite_schema VALUES {}; PRAGMA writable_schema = OFF;",
        rows.join(",")
    )
}

/// What defines them for one connection, in place of the file's.
pub(crate) fn temporary(layout: Layout) -> String {
    let packed = parse(PACKED_VIEWS).filter(|_| layout == Layout::Packed);
    let statement = |(_, rest)| format!("CREATE TEMP VIEW {rest};");
    parse(VIEWS).chain(packed).map(statement).collect()
}
