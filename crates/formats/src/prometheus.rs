//! Prometheus's text format.

use std::fmt::{Display, Write};

/// The media type of a [`Page`].
pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// Labels as they stand between a series's braces. One whose value is empty is left out.
pub fn labels<'a>(pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let label = |(key, value): (&str, &str)| {
        let value = value
            .replace('\\', r"\\")
            .replace('"', "\\\"")
            .replace('\n', r"\n");
        (!value.is_empty()).then(|| format!("{key}=\"{value}\""))
    };
    pairs
        .into_iter()
        .filter_map(label)
        .collect::<Vec<_>>()
        .join(",")
}

/// The series of one scrape. Each name gets the prefix `ptally_`. One that ends in `_total` is a
/// counter, and any other a gauge.
#[derive(Default)]
pub struct Page(String);

impl Page {
    /// A metric with one value, or none if it is not known.
    pub fn single(&mut self, name: &str, help: &str, value: Option<impl Display>) {
        if let Some(value) = value {
            self.heading(name, help);
            let _ = writeln!(self.0, "ptally_{name} {value}");
        }
    }

    /// A metric with a value for each row.
    pub fn by_row<'a>(
        &mut self,
        name: &str,
        help: &str,
        values: impl Iterator<Item = (&'a str, u64)>,
    ) {
        self.labelled(
            name,
            help,
            values.map(|(row, value)| (labels([("row", row)]), value)),
        );
    }

    /// A metric with a value for each set of [`labels`].
    pub fn labelled(
        &mut self,
        name: &str,
        help: &str,
        values: impl Iterator<Item = (impl Display, impl Display)>,
    ) {
        for (index, (labels, value)) in values.enumerate() {
            if index == 0 {
                self.heading(name, help);
            }
            let _ = writeln!(self.0, "ptally_{name}{{{labels}}} {value}");
        }
    }

    /// The page as it is served.
    pub fn into_text(self) -> String {
        self.0
    }

    fn heading(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") {
            "counter"
        } else {
            "gauge"
        };
        let _ = writeln!(
            self.0,
            "# HELP ptally_{name} {help}\n# TYPE ptally_{name} {kind}"
        );
    }
}
