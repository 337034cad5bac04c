//! The views, which a recording holds for other clients, and which we define anew to read one.

use crate::column;
use crate::packed::Layout;

/// The name of each, and its statement from that name on. An empty line ends one.
fn all(layout: Layout) -> Vec<(String, String)> {
    let mut sql = include_str!("views.sql").to_owned();
    if layout == Layout::Packed {
        sql = format!(
            "{sql}\n{}",
            column::expand(include_str!("packed_views.sql"))
        );
    }
    let view = |paragraph: &str| {
        let (_, rest) = paragraph.split_once("CREATE VIEW ")?;
        let (name, _) = rest.split_once(' ')?;
        Some((
            name.to_owned(),
            rest.trim_end_matches([';', '\n']).to_owned(),
        ))
    };
    sql.split("\n\n").filter_map(view).collect()
}

/// What stores them in a new recording. Its writer never uses them, and so is spared their parsing.
pub(crate) fn stored() -> String {
    let row = |(name, rest): &(String, String)| {
        let rest = rest.replace('\'', "''");
        format!("('view', '{name}', '{name}', 0, 'CREATE VIEW {rest}')")
    };
    let rows: Vec<_> = all(Layout::Packed).iter().map(row).collect();
    format!(
        "PRAGMA writable_schema = ON; INSERT INTO sqlite_schema VALUES {}; PRAGMA writable_schema = OFF;",
        rows.join(",")
    )
}

/// What defines them for one connection, in place of the file's.
pub(crate) fn temporary(layout: Layout) -> String {
    let statement = |(_, rest): &(String, String)| format!("CREATE TEMP VIEW {rest};");
    all(layout).iter().map(statement).collect()
}
