//! Settings from a heapprofd text config, as Perfetto's users write it.

mod text_proto;

use anyhow::{Context, Result, anyhow, bail};
use ptally_base::Diagnostic;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::Duration;
use text_proto::{Field, SyntaxError};

const LARGEST_FILE: u64 = 1 << 20;
/// A client that is to block still gives up on a recorder that has stopped.
const BLOCKING_WAIT: Duration = Duration::from_secs(10);

/// The settings that have a counterpart in `ptally record`.
#[derive(Debug, Default, PartialEq)]
pub struct Config {
    /// The mean bytes between samples.
    pub interval: Option<u64>,
    /// The size of the shared buffer.
    pub ring_bytes: Option<u64>,
    /// The names of the programs to record; empty for all.
    pub programs: Vec<String>,
    /// The time between snapshots.
    pub every: Option<Duration>,
    /// The time before the first snapshot.
    pub first_after: Option<Duration>,
    /// How long to record.
    pub duration: Option<Duration>,
    /// How long the program waits for room in the buffer, if not the usual.
    pub max_wait: Option<Duration>,
    /// The settings that change nothing here.
    pub ignored: Vec<String>,
}

impl Config {
    /// Reads the config at `path`, which must set something.
    pub fn read(path: &Path) -> Result<Self> {
        let mut bytes = Vec::new();
        let read =
            File::open(path).and_then(|file| file.take(LARGEST_FILE + 1).read_to_end(&mut bytes));
        read.with_context(|| format!("cannot read {}", path.display()))?;
        if bytes.len() as u64 > LARGEST_FILE {
            bail!("{} is over 1 MiB, too large for a config", path.display());
        }
        let config = Self::parse(&decode(&bytes)).map_err(|SyntaxError(line, problem)| {
            anyhow!(Diagnostic::new(format!("{}:{line}: {problem}", path.display())).help("the file should be a Perfetto text config, such as `sampling_interval_bytes: 4096`"))
        })?;
        if config == Self::default() {
            bail!(
                Diagnostic::new(format!("{} sets nothing", path.display())).help("give it a setting, such as `sampling_interval_bytes: 4096`, or leave out --config"));
        }
        Ok(config)
    }

    fn parse(text: &str) -> Result<Self, SyntaxError> {
        let mut config = Self::default();
        for field in text_proto::parse(&without_shell(text))? {
            if !config.apply(&field)? && !config.ignored.contains(&field.name) {
                config.ignored.push(field.name);
            }
        }
        Ok(config)
    }

    /// Returns whether the field is honoured.
    fn apply(&mut self, field: &Field) -> Result<bool, SyntaxError> {
        let invalid = |wanted| {
            SyntaxError(
                field.line,
                format!("`{}` must be {wanted}, not `{}`", field.name, field.value),
            )
        };
        let number = || match field.value.strip_prefix("0x") {
            Some(digits) => u32::from_str_radix(digits, 16)
                .map(u64::from)
                .map_err(|_| invalid("a whole number")),
            None => field
                .value
                .parse::<u32>()
                .map(u64::from)
                .map_err(|_| invalid("a whole number")),
        };
        // Zero means "never" or "no limit".
        let time = || {
            Ok(Some(number()?)
                .filter(|&millis| millis > 0)
                .map(Duration::from_millis))
        };
        let flag = || match field.value.as_str() {
            "true" | "True" | "t" | "1" => Ok(true),
            "false" | "False" | "f" | "0" => Ok(false),
            _ => Err(invalid("true or false")),
        };
        let within: Vec<_> = field.within.iter().map(|(name, _)| name.as_str()).collect();
        match (within.as_slice(), field.name.as_str()) {
            ([], "duration_ms") => self.duration = time()?,
            (["data_sources", "config"], "name") => return Ok(field.value.ends_with("heapprofd")),
            (
                ["continuous_dump_config"] | [.., "heapprofd_config", "continuous_dump_config"],
                "dump_interval_ms",
            ) => self.every = time()?,
            (
                ["continuous_dump_config"] | [.., "heapprofd_config", "continuous_dump_config"],
                "dump_phase_ms",
            ) => self.first_after = time()?,
            ([] | [.., "heapprofd_config"], name) => match name {
                "sampling_interval_bytes" => {
                    self.interval = Some(
                        Some(number()?)
                            .filter(|&bytes| bytes > 0)
                            .ok_or_else(|| invalid("at least 1"))?,
                    )
                }
                "shmem_size_bytes" => self.ring_bytes = Some(number()?),
                "process_cmdline" => self.programs.extend(program_names(&field.value)),
                "block_client" => self.max_wait = flag()?.then_some(BLOCKING_WAIT),
                // The peak is always recorded.
                "dump_at_max" => _ = flag()?,
                _ => return Ok(false),
            },
            _ => return Ok(false),
        }
        Ok(true)
    }
}

/// As heapprofd compares them: without what follows an `@`, and then without the folder. A recording
/// names a program after its file, so that name counts too if the `@` is in a folder's.
fn program_names(cmdline: &str) -> Vec<String> {
    fn file(path: &str) -> &str {
        path.rsplit_once('/').map_or(path, |(_, file)| file)
    }
    fn unversioned(name: &str) -> &str {
        name.split_once('@').map_or(name, |(start, _)| start)
    }
    let mut names = vec![file(unversioned(cmdline)), unversioned(file(cmdline))];
    names.dedup();
    names.into_iter().map(str::to_owned).collect()
}

/// The text of a saved file, with plain line ends and straight quotes.
fn decode(bytes: &[u8]) -> String {
    ptally_base::decode(bytes)
        .replace("\r\n", "\n")
        .replace('\r', "\n")
        .replace(['“', '”'], "\"")
        .replace(['‘', '’'], "'")
}

/// Blanks out the shell command and code fences that a pasted config often comes wrapped in.
fn without_shell(text: &str) -> String {
    let lines: Vec<_> = text.lines().collect();
    let opening = lines.iter().enumerate().find_map(|(index, line)| {
        let word = line.split_once("<<")?.1.split_whitespace().next()?;
        Some((index + 1, word.trim_matches(['\'', '"', '-'])))
            .filter(|_| !line.trim_start().starts_with('#'))
    });
    let (start, terminator) = opening.map_or((0, None), |(start, word)| (start, Some(word)));
    let end = (start..lines.len())
        .find(|&index| Some(lines[index].trim()) == terminator)
        .unwrap_or(lines.len());
    let kept = lines.iter().enumerate().map(|(index, line)| {
        if (start..end).contains(&index) && !line.starts_with("```") {
            line
        } else {
            ""
        }
    });
    kept.collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pasted_config_is_read_and_the_rest_named() {
        let text =
            "perfetto --txt -c - <<EOF\r\nbuffers: { size_kb: 1024 }  # unused\r\nduration_ms: 0
            data_sources { config { name: \"android.heapprofd\" heapprofd_config {
              sampling_interval_bytes: 512, shmem_size_bytes: 0x10000 block_client: true
              process_cmdline: [\"/bin/worker@2\", 'cc*', '/opt/py@3/bin/run'] all_heaps: true
              continuous_dump_config < dump_phase_ms: 0 dump_interval_ms: 50 > } } }\nEOF\n";
        let expected = Config {
            interval: Some(512),
            ring_bytes: Some(65536),
            max_wait: Some(BLOCKING_WAIT),
            programs: ["worker", "cc*", "py", "run"].map(String::from).into(),
            every: Some(Duration::from_millis(50)),
            ignored: vec!["size_kb".into(), "all_heaps".into()],
            ..Config::default()
        };
        assert_eq!(Config::parse(&decode(text.as_bytes())), Ok(expected));
    }

    #[test]
    fn an_error_gives_its_line() {
        let deep = format!("\n{}", "a {".repeat(100_000));
        for text in [
            "\na { b: 1",
            "\nb 1",
            "\nb:\nc: 1",
            "\n}",
            "\nb: \"x",
            "\nduration_ms: soon",
            "\nsampling_interval_bytes: 0",
            &deep,
        ] {
            assert_eq!(Config::parse(text).unwrap_err().0, 2, "{text:.20}");
        }
    }

    #[test]
    fn fuzz_configs() {
        let whole = "adb shell perfetto -c - --txt <<EOF\nbuffers: { size_kb: 0x400 } # note\n\
            data_sources { config < name: 'a\\n\\x41' heapprofd_config { sampling_interval_bytes: 4096,\n\
            process_cmdline: [\"a\", \"b\"]; shmem_size_bytes: 8388608\n\
            continuous_dump_config { dump_phase_ms: 10 dump_interval_ms: 20 } } > }\nduration_ms: 5\nEOF\n";
        assert_eq!(Config::parse(whole).ok().unwrap().interval, Some(4096));
        ptally_fuzz::run(2000, |random| {
            let mut bytes = random.garble_text(whole).into_bytes();
            if random.one_in(4) {
                random.damage(&mut bytes);
            }
            let _ = Config::parse(&decode(&bytes));
        });
    }
}
