//! The report page: one HTML file that needs no server and makes no request.
//!
//! The files under `web/` are its markup, style and scripts, included as they are written.
//! `web/types.d.ts` describes the data that [`ptally_analysis::page`] hands them.

use ptally_analysis::page::Part;
use std::io::{self, Write};

const MARKUP: &str = include_str!("web/page.html");
const STYLES: [&str; 3] = [
    include_str!("web/theme.css"),
    include_str!("web/page.css"),
    include_str!("web/panels.css"),
];
/// Each after those that it imports.
const SCRIPTS: &[&str] = &[
    include_str!("web/parts.js"),
    include_str!("web/format.js"),
    include_str!("web/dom.js"),
    include_str!("web/state.js"),
    include_str!("web/address.js"),
    include_str!("web/processes.js"),
    include_str!("web/stacks.js"),
    include_str!("web/figures.js"),
    include_str!("web/profile.js"),
    include_str!("web/boxes.js"),
    include_str!("web/flame.js"),
    include_str!("web/functions.js"),
    include_str!("web/stacks-panel.js"),
    include_str!("web/threads-panel.js"),
    include_str!("web/answer.js"),
    include_str!("web/ledger-tree.js"),
    include_str!("web/ledger-panel.js"),
    include_str!("web/owners-panel.js"),
    include_str!("web/holders-panel.js"),
    include_str!("web/pages-panel.js"),
    include_str!("web/map-panel.js"),
    include_str!("web/chart.js"),
    include_str!("web/timeline.js"),
    include_str!("web/main.js"),
];

/// Writes the page that shows `parts`.
pub fn write(out: &mut dyn Write, parts: &[Part]) -> io::Result<()> {
    let style = format!("<style>\n{}</style>", STYLES.concat());
    let markup = MARKUP.replace("<!-- style -->", &style);
    let (before, after) = markup.split_once("<!-- data -->").unwrap_or_default();
    out.write_all(before.as_bytes())?;
    for part in parts {
        out.write_all(part.element().as_bytes())?;
    }
    write!(
        out,
        "<script type=\"module\">\n{}</script>{after}",
        script()
    )
}

/// Joins the scripts into one module, since a page without requests cannot import any.
fn script() -> String {
    let (mut joined, mut in_import) = (String::new(), false);
    for line in SCRIPTS.iter().flat_map(|script| script.lines()) {
        if in_import || line.starts_with("import ") {
            in_import = !line.ends_with(';');
        } else {
            joined.push_str(line.strip_prefix("export ").unwrap_or(line));
            joined.push('\n');
        }
    }
    joined
}
