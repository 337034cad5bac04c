//! The commands that read object files.
//!
//! Four of them stand in for the system's tools, and take those tools' flags and not ours.

mod addr2line;
pub mod annotate;
mod common;
mod digits;
mod links;
mod llvm_symbolizer;
mod nm;
mod objdump;
mod recorded;
mod source_file;
mod symbolize;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

type Tool = fn(Vec<OsString>) -> anyhow::Result<ExitCode>;

/// The tools by the names that they answer to.
const TOOLS: [(&str, Tool); 4] = [
    ("addr2line", addr2line::run),
    ("llvm-symbolizer", llvm_symbolizer::run),
    ("nm", nm::run),
    ("objdump", objdump::run),
];

#[derive(clap::Subcommand)]
pub enum Command {
    /// Turn addresses into functions and source lines, as GNU addr2line does.
    Addr2line(Arguments),
    /// Answer in llvm-symbolizer's plain and JSON protocols.
    LlvmSymbolizer(Arguments),
    /// List symbols, as GNU nm does.
    Nm(Arguments),
    /// Disassemble code and list sections, as GNU objdump does.
    Objdump(Arguments),
    Links(links::Args),
    Symbolize(symbolize::Args),
}

/// A tool's arguments, which it parses itself.
#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub struct Arguments {
    /// Give `--help` after the tool's name to see them.
    #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
    arguments: Vec<OsString>,
}

impl Command {
    pub fn run(self) -> anyhow::Result<ExitCode> {
        match self {
            Self::Addr2line(tool) => addr2line::run(tool.arguments),
            Self::LlvmSymbolizer(tool) => llvm_symbolizer::run(tool.arguments),
            Self::Nm(tool) => nm::run(tool.arguments),
            Self::Objdump(tool) => objdump::run(tool.arguments),
            Self::Links(args) => links::run(&args),
            Self::Symbolize(args) => symbolize::run(&args),
        }
    }
}

/// Runs a binary tool if the first argument, or the link we were started through, names one.
pub fn run_if_named() -> Option<anyhow::Result<ExitCode>> {
    let mut arguments = std::env::args_os();
    let link = arguments.next()?;
    let link = Path::new(&link).file_name()?.to_string_lossy().into_owned();
    // Cross toolchains put their target first, as in `aarch64-linux-gnu-objdump`.
    let by_link = TOOLS
        .iter()
        .find(|(name, _)| link == *name || link.ends_with(&format!("-{name}")));
    let (_, run) = by_link.or_else(|| {
        let first = arguments.next()?;
        TOOLS.iter().find(|(name, _)| first == *name)
    })?;
    Some(run(arguments.collect()))
}
