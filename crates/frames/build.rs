//! Tells the agent's build script where this crate's sources are, in a checkout or in a registry's
//! copy. That script compiles them once more, for the image that is preloaded.

fn main() {
    let folder = std::env::var("CARGO_MANIFEST_DIR").expect("cargo names the crate's folder");
    println!("cargo::rerun-if-changed=src");
    println!("cargo::metadata=sources={folder}/src");
}
