//! Compiles this crate twice more: as the shared object that is preloaded, and as the one that
//! ptally places itself.
//!
//! The library that cargo builds embeds that object. Calling rustc directly keeps the image
//! optimised and free of the standard library in every profile, and works from a packaged crate.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const FLAVOURS: [&str; 4] = ["plain", "jemalloc", "mimalloc", "tcmalloc"];

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_else(|_| panic!("cargo did not set {name}"))
}

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(image, placed)");
    if variable("CARGO_CFG_TARGET_OS") != "linux" {
        return;
    }
    let folder = PathBuf::from(variable("OUT_DIR"));
    let image = folder.join("image.so");
    let libraries = ["wire", "frames"].map(|name| compile_library(name, &folder));
    std::thread::scope(|scope| {
        scope.spawn(|| compile_placed(&libraries, &folder.join("placed.so")));
        compile_image(&libraries, &image);
    });
    let image = fs::read(image).expect("cannot read the agent's image");
    for flavour in FLAVOURS {
        fs::write(folder.join(flavour), head_for(&image, flavour))
            .expect("cannot write the agent's image");
    }
}

fn rustc(root: &Path, name: &str, kind: &str) -> Command {
    let mut rustc = Command::new(variable("RUSTC"));
    rustc
        .arg(root)
        .args(["--crate-name", name, "--crate-type", kind]);
    rustc.args(["--edition=2024", "--target", &variable("TARGET")]);
    rustc.args(["-Copt-level=3", "-Cpanic=abort", "-Ccodegen-units=1"]);
    // Exceptions and thread cancellation unwind through the hooks.
    rustc.arg("-Cforce-unwind-tables=yes");
    rustc.args(env::var("RUSTC_LINKER").map(|linker| format!("-Clinker={linker}")));
    rustc
}

fn run(mut rustc: Command, output: &Path) {
    let status = rustc.arg("-o").arg(output).status();
    assert!(
        status.expect("cannot run rustc").success(),
        "cannot build the agent's image"
    );
}

/// Cargo's own copy has the profile's settings, and may not be built yet. Returns the argument
/// that gives the library to rustc.
fn compile_library(name: &str, folder: &Path) -> String {
    let sources = variable(&format!("DEP_PTALLY_{}_SOURCES", name.to_uppercase()));
    println!("cargo::rerun-if-changed={sources}");
    let name = format!("ptally_{name}");
    let output = folder.join(format!("lib{name}.rlib"));
    run(
        rustc(&Path::new(&sources).join("lib.rs"), &name, "rlib"),
        &output,
    );
    format!("--extern={name}={}", output.display())
}

/// The command for this crate as a shared object, with `--cfg` `kind`.
fn shared_object(kind: &str, libraries: &[String]) -> Command {
    let mut rustc = rustc("src/lib.rs".as_ref(), &format!("ptally_{kind}"), "cdylib");
    rustc.args(libraries);
    rustc.args(["--cfg", kind, "-Clto", "-Cstrip=symbols"]);
    // Lazy binding would run the loader's resolver, which needs kilobytes of stack, in a hook.
    rustc.args([
        "-Clink-arg=-Wl,-z,now,-z,nodelete,-z,defs,-Bsymbolic",
        "-Clink-arg=-nostartfiles",
    ]);
    rustc
}

/// It has one segment of code and one of data, since each mapping slows every start of a program.
/// Guarding the few relocated pointers would gain nothing: the hooks jump through variables.
fn compile_image(libraries: &[String], output: &Path) {
    const ONE_WITH_CODE: &str = "-Clink-arg=-Wl,--no-rosegment";
    let mut rustc = shared_object("image", libraries);
    rustc.arg("-Clink-arg=-Wl,-z,norelro,-z,noseparate-code");
    rustc.args(links_with(ONE_WITH_CODE, output).then_some(ONE_WITH_CODE));
    run(rustc, output);
}

/// Whether the linker knows `flag`. The trial is made beside `output`.
fn links_with(flag: &str, output: &Path) -> bool {
    const EMPTY: &str =
        "#![no_std] #[panic_handler] fn f(_: &core::panic::PanicInfo) -> ! { loop {} }";
    let source = output.with_file_name("trial.rs");
    fs::write(&source, EMPTY).expect("cannot write to OUT_DIR");
    let mut rustc = rustc(&source, "trial", "cdylib");
    rustc.args([flag, "-o"]).arg(source.with_extension("so"));
    rustc.output().is_ok_and(|result| result.status.success())
}

/// It links to nothing, so a call of the C library that its hooks can reach is an error here.
fn compile_placed(libraries: &[String], output: &Path) {
    let mut rustc = shared_object("placed", libraries);
    // Most of the crate is the preload's, and is dead code here.
    rustc.args([
        "-Awarnings",
        "-Clink-arg=-Wl,-z,norelro,-z,max-page-size=65536,-e,ptally_entries",
    ]);
    run(rustc, output);
}

/// The flavour whose allocator has an entry point called `name`.
fn flavour_of(name: &[u8]) -> Option<&'static str> {
    match name {
        _ if name.ends_with(b"allocx") => Some("jemalloc"),
        _ if name.starts_with(b"mi_") || name == b"reallocf" => Some("mimalloc"),
        _ if name.starts_with(b"tc_") => Some("tcmalloc"),
        _ => None,
    }
}

/// The start of `image`, up to the end of its exports, with other allocators' entry points
/// undefined so that the loader passes over them.
fn head_for(image: &[u8], flavour: &str) -> Vec<u8> {
    const SHT_DYNSYM: usize = 11;
    const SECTION_BYTES: usize = 64;
    const SYMBOL_BYTES: usize = 24;
    let field = |at: usize, bytes: usize| {
        image[at..at + bytes]
            .iter()
            .rfold(0, |value, &byte| value << 8 | usize::from(byte))
    };
    let section = |index: usize| field(40, 8) + index * SECTION_BYTES;
    let table = (0..field(60, 2))
        .map(section)
        .find(|&header| field(header + 4, 4) == SHT_DYNSYM)
        .expect("the image exports nothing");
    let (symbols, size, names) = (
        field(table + 24, 8),
        field(table + 32, 8),
        field(section(field(table + 40, 4)) + 24, 8),
    );
    let mut result = image[..symbols + size].to_vec();
    for symbol in (symbols..symbols + size).step_by(SYMBOL_BYTES) {
        let name = image[names + field(symbol, 4)..]
            .split(|&byte| byte == 0)
            .next()
            .unwrap_or_default();
        if flavour_of(name).is_some_and(|owner| owner != flavour) {
            // Its section, address and size.
            result[symbol + 6..symbol + SYMBOL_BYTES].fill(0);
        }
    }
    result
}
