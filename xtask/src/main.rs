//! The project's chores, run as `cargo xtask`.

mod bench;

fn main() -> anyhow::Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    match arguments.split_first() {
        Some((chore, rest)) if chore == "bench" => bench::run(rest),
        _ => anyhow::bail!("{}", bench::usage()),
    }
}
