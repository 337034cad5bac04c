//! The ledger's leaves while they are being added up.

use crate::Entry;
use crate::fold::share_of;
use ptally_process::How;
use std::collections::BTreeMap;

/// Some bytes of a process.
#[derive(Clone, Copy, Default)]
pub(super) struct Bytes {
    pub resident: u64,
    /// The part of `resident` that other processes map too.
    pub shared: u64,
    pub swapped: u64,
}

impl Bytes {
    pub fn add(&mut self, other: Self) {
        self.resident = self.resident.saturating_add(other.resident);
        self.shared = self.shared.saturating_add(other.shared);
        self.swapped = self.swapped.saturating_add(other.swapped);
    }

    /// Takes away up to `resident` bytes, with their part of the shared ones.
    pub fn split_off(&mut self, resident: u64) -> Self {
        let part = Self {
            resident: resident.min(self.resident),
            shared: share_of(self.shared, resident, self.resident),
            swapped: 0,
        };
        self.resident -= part.resident;
        self.shared -= part.shared;
        part
    }
}

#[derive(Default)]
pub(crate) struct Rows(BTreeMap<String, (Bytes, How)>);

impl Rows {
    /// Adds bytes that are private until they are [marked](Self::mark_shared).
    pub fn add(&mut self, path: &str, resident: u64, swapped: u64, how: How) {
        let bytes = Bytes {
            resident,
            shared: 0,
            swapped,
        };
        self.add_bytes(path, bytes, how);
    }

    /// Marks `bytes` as shared, as many as fit in each of `paths` in turn.
    pub fn mark_shared(&mut self, paths: &[&str], mut bytes: u64) {
        for path in paths {
            if let Some((row, _)) = self.0.get_mut(*path) {
                let part = bytes.min(row.resident.saturating_sub(row.shared));
                row.shared += part;
                bytes -= part;
            }
        }
    }

    pub(super) fn add_bytes(&mut self, path: &str, bytes: Bytes, how: How) {
        if bytes.resident == 0 && bytes.swapped == 0 {
            return;
        }
        // A guess must not taint, or hide in, a proven row of the same name.
        let path = match self.0.get(path) {
            Some(&(_, other)) if (other == How::Guessed) != (how == How::Guessed) => {
                format!(
                    "{path}/{}",
                    if how == How::Guessed {
                        "guessed"
                    } else {
                        "proven"
                    }
                )
            }
            _ => path.to_owned(),
        };
        let row = self.0.entry(path).or_default();
        row.0.add(bytes);
        row.1 = row.1.max(how);
    }

    /// The leaves. A row that also has rows below it becomes their sibling `other`.
    pub fn into_entries(mut self, knows_private: bool) -> Vec<Entry> {
        let entry = |(path, (bytes, how)): (String, (Bytes, How))| Entry {
            path,
            resident: bytes.resident,
            private: knows_private.then(|| bytes.resident.saturating_sub(bytes.shared)),
            swapped: bytes.swapped,
            how,
        };
        loop {
            let has_children = |path: &&String| {
                let prefix = format!("{path}/");
                let next = self.0.range(prefix.clone()..).next();
                next.is_some_and(|(next, _)| next.starts_with(&prefix))
            };
            let parents: Vec<String> = self.0.keys().filter(has_children).cloned().collect();
            if parents.is_empty() {
                return self.0.into_iter().map(entry).collect();
            }
            for path in parents {
                let (bytes, how) = self.0.remove(&path).unwrap_or_default();
                self.add_bytes(&format!("{path}/other"), bytes, how);
            }
        }
    }
}
