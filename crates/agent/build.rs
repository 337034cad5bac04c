//! Compiles this crate a second time, as the shared object that is preloaded.
//!
//! The library that cargo builds embeds that object. Calling rustc directly keeps the image
//! optimised and free of the standard library in every profile, and works from a packaged crate.

use std::env;
use std::path::PathBuf;
use std::process::{Child, Command};

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo did not set {name}"))
}

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(image)");
    println!("cargo::rustc-check-cfg=cfg(plain, jemalloc, mimalloc, tcmalloc)");
    if variable("CARGO_CFG_TARGET_OS") != "linux" {
        return;
    }
    let compilers = ["plain", "jemalloc", "mimalloc", "tcmalloc"].map(compile);
    for mut compiler in compilers {
        assert!(
            compiler.wait().is_ok_and(|status| status.success()),
            "cannot build the agent's image"
        );
    }
}

fn compile(flavour: &str) -> Child {
    let folder = PathBuf::from(variable("OUT_DIR"));
    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args([
        "src/lib.rs",
        "--crate-name=ptally_agent",
        "--crate-type=cdylib",
    ]);
    rustc.args([
        "--edition=2024",
        "--cfg=image",
        "--cfg",
        flavour,
        "--target",
        &variable("TARGET"),
    ]);
    rustc.args([
        "-Copt-level=3",
        "-Cpanic=abort",
        "-Clto",
        "-Ccodegen-units=1",
    ]);
    // Exceptions and thread cancellation unwind through the hooks.
    rustc.args(["-Cforce-unwind-tables=yes", "-Cstrip=debuginfo"]);
    // Lazy binding would run the loader's resolver, which needs kilobytes of stack, in a hook.
    rustc.args([
        "-Clink-arg=-Wl,-z,now,-z,nodelete,-z,defs,-Bsymbolic",
        "-Clink-arg=-nostartfiles",
    ]);
    rustc
        .arg("-o")
        .arg(folder.join(flavour).with_extension("so"));
    if let Ok(linker) = env::var("RUSTC_LINKER") {
        rustc.arg(format!("-Clinker={linker}"));
    }
    rustc.spawn().expect("cannot run rustc")
}
