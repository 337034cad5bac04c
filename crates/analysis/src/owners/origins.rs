//! Owners that need no rule: whose code the innermost source frame of a stack is.

use ptally_base::Origin;
use ptally_ledger::path::escape;
use ptally_store::{CallsiteId, Function, StackTree, Symbol};

/// The folders that hold a folder for each package.
const PACKAGE_FOLDERS: [&str; 3] = ["site-packages", "dist-packages", "node_modules"];

/// The innermost source frame of a stack, if it has any.
pub(super) fn innermost(stacks: &StackTree, leaf: CallsiteId) -> Option<Function> {
    (stacks.leaf_first(leaf))
        .find_map(|(_, frame)| stacks.functions(frame).find(Function::is_source))
}

/// Such as `python/package/pandas`, with its description.
pub(super) fn owner(symbol: &Symbol) -> Option<(String, &'static str)> {
    let from = symbol.provenance?;
    let parts: Vec<_> = symbol.file.as_deref().unwrap_or("").split('/').collect();
    let folder = (parts.iter()).rposition(|part| PACKAGE_FOLDERS.contains(part));
    let package = folder.filter(|_| from.origin == Origin::Package);
    let name = package.and_then(|at| parts.get(at + 1)).or(parts.last())?;
    let description = match from.origin {
        Origin::Client => "Blocks that the program's own code allocated.",
        Origin::Package => "Blocks that the code of an installed package allocated.",
        Origin::BuiltIn => "Blocks that the runtime's own library code allocated.",
    };
    let (language, origin) = (from.language.name(), from.origin.name());
    Some((format!("{language}/{origin}/{}", escape(name)), description))
}

#[cfg(test)]
mod tests {
    use super::*;
    use ptally_base::{Language, Provenance};

    #[test]
    fn a_package_is_one_row_and_other_code_has_one_for_each_file() {
        for (origin, file, row) in [
            (Origin::Client, "/srv/app/job.py", "python/client/job.py"),
            (
                Origin::Package,
                "/v/site-packages/pandas/io/x.py",
                "python/package/pandas",
            ),
            (
                Origin::BuiltIn,
                "/usr/lib/python3/re.py",
                "python/built-in/re.py",
            ),
        ] {
            let language = Language::Python;
            let symbol = Symbol {
                file: Some(file.to_owned()),
                provenance: Some(Provenance { language, origin }),
                ..Symbol::default()
            };
            assert_eq!(owner(&symbol).unwrap().0, row);
        }
        assert_eq!(owner(&Symbol::default()), None);
    }
}
