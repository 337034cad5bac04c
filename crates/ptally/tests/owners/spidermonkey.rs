//! The example that embeds SpiderMonkey.

use crate::support::{Scratch, stdout_of};
use crate::{in_project, owners, record};

#[test]
fn a_realm_that_uses_built_ins_grows_its_self_hosted_rows_and_an_idle_one_does_not() {
    let scratch = Scratch::new();
    let out = format!("OUT={}", scratch.path("").display());
    stdout_of(
        scratch
            .command("make", &[&out, "CXXFLAGS=-g -Wall -Wextra -Werror", "-C"])
            .arg(in_project("examples/spidermonkey")),
    );
    stdout_of(&mut scratch.command("./two-realms", &[]));
    record(&scratch, &["--exact", "./two-realms"]);
    let [before, after] = ["0s", "end"].map(|moment| owners(&scratch, &["--at", moment]));
    let grown = |path| after.bytes_under(path) - before.bytes_under(path);

    assert!(
        grown("js/realm(busy.example)/self-hosted") > 20_000,
        "{after:?}"
    );
    for part in ["jit/self-hosted", "jit/client", "client"] {
        let path = format!("js/realm(busy.example)/{part}");
        assert!(
            after.bytes_under(&path) > before.bytes_under(&path),
            "{path}: {after:?}"
        );
    }
    assert_eq!(grown("js/realm(idle.example)/self-hosted"), 0);
    assert_eq!(
        after.bytes_under("js/realm(idle.example)/jit/self-hosted"),
        0
    );
    assert!(after.bytes_under("js/realm(idle.example)/client") > 0);
    assert!(after.bytes_under("js/self-hosted/shared") > 200_000);
    let difference = stdout_of(&mut scratch.ptally(&["diff", crate::RECORDING, "--all"]));
    assert!(difference.contains("realm(busy.example)"), "{difference}");
    for tree in [&before, &after] {
        assert!(
            tree.bytes_under("heap-unclassified") <= tree.heap / 10,
            "{tree:?}"
        );
        assert_eq!(tree.problems, [""; 0]);
    }
}
