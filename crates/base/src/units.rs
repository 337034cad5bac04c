//! Sizes and times, read and written as people type them.

use std::time::Duration;

const SIZE_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// What a figure counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unit {
    /// A size.
    Bytes,
    /// A time.
    Nanoseconds,
    /// Samples, calls or faults.
    Count,
}

impl Unit {
    /// Writes `value` as [`size`], [`duration`] or [`count`] does.
    pub fn format(self, value: u64) -> String {
        match self {
            Self::Bytes => size(value),
            Self::Nanoseconds => duration(Duration::from_nanos(value)),
            Self::Count => count(value),
        }
    }

    /// Writes a change with its sign: `+1.5 MiB`.
    pub fn format_signed(self, change: i64) -> String {
        match change {
            0 => "0".to_owned(),
            1.. => format!("+{}", self.format(change.unsigned_abs())),
            _ => format!("-{}", self.format(change.unsigned_abs())),
        }
    }
}

/// The change from `before` to `after`.
pub fn change(before: u64, after: u64) -> i64 {
    after.wrapping_sub(before).cast_signed()
}

/// Reads `4096`, `32k`, `1.5 GiB`, or Kubernetes's `200Mi` and `129e6`. Every unit is a power of
/// 1024, as in `/proc`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let invalid = || format!("`{text}` is not a size; write it like 4096, 32k, 200Mi or 1.5GiB");
    let Some((number, unit, "")) = split_quantity(text) else {
        return Err(invalid());
    };
    let power = match unit.as_str() {
        "" | "b" | "byte" | "bytes" => 0,
        "k" | "kb" | "ki" | "kib" => 1,
        "m" | "mb" | "mi" | "mib" => 2,
        "g" | "gb" | "gi" | "gib" => 3,
        "t" | "tb" | "ti" | "tib" => 4,
        "p" | "pb" | "pi" | "pib" => 5,
        _ => return Err(invalid()),
    };
    let bytes = (number * 1024_f64.powi(power)).round();
    if bytes < i64::MAX as f64 {
        Ok(bytes as u64)
    } else {
        Err(invalid())
    }
}

/// Reads `100ms`, `1.5 min`, `1m30s` or `3 min 20 s`. A number alone is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let invalid = || format!("`{text}` is not a time; write it like 100ms, 30s or 1m30s");
    let (mut rest, mut nanos, mut last_unit) = (text, 0.0, f64::INFINITY);
    while !rest.is_empty() || last_unit.is_infinite() {
        let (number, unit, after) = split_quantity(rest).ok_or_else(invalid)?;
        let nanos_per_unit = match unit.as_str() {
            "ns" => 1.0,
            // The micro sign, and the Greek letter.
            "us" | "\u{b5}s" | "\u{3bc}s" => 1e3,
            "ms" | "msec" => 1e6,
            "" if rest == text && after.is_empty() => 1e9,
            "s" | "sec" | "secs" | "second" | "seconds" => 1e9,
            "m" | "min" | "mins" | "minute" | "minutes" => 60e9,
            "h" | "hr" | "hour" | "hours" => 3600e9,
            "d" | "day" | "days" => 86400e9,
            _ => return Err(invalid()),
        };
        if nanos_per_unit >= last_unit {
            return Err(invalid());
        }
        nanos += (number * nanos_per_unit).round();
        (rest, last_unit) = (after, nanos_per_unit);
    }
    if nanos < (i64::MAX / 2) as f64 {
        Ok(Duration::from_nanos(nanos as u64))
    } else {
        Err(invalid())
    }
}

/// The number that `text` starts with, its unit in lower case, and the rest. Any kind of space may
/// stand between them.
fn split_quantity(text: &str) -> Option<(f64, String, &str)> {
    let text = text.trim();
    // No unit starts with an `e`, so that is an exponent.
    let unit = text.trim_start_matches(|c| matches!(c, '0'..='9' | '.' | 'e' | 'E' | '+'));
    let number = text[..text.len() - unit.len()].parse().ok()?;
    let unit = unit.trim_start();
    let rest = unit.trim_start_matches(char::is_alphabetic);
    Some((number, unit[..unit.len() - rest.len()].to_lowercase(), rest))
}

/// Writes a size with one decimal: `512 B`, `1.5 MiB`.
pub fn size(bytes: u64) -> String {
    let (mut value, mut unit) = (bytes as f64, 0);
    while value >= 1023.95 && unit + 1 < SIZE_UNITS.len() {
        value /= 1024.0;
        unit += 1;
    }
    match unit {
        0 => format!("{bytes} B"),
        _ => {
            // Rounded as `{:.1}` does, which takes ten times as long.
            let tenths = (value * 10.0).round_ties_even() as u64;
            format!("{}.{} {}", tenths / 10, tenths % 10, SIZE_UNITS[unit])
        }
    }
}

/// Writes a time: `12 ms`, `1.25 s`, `3 min 20 s`.
pub fn duration(time: Duration) -> String {
    match time.as_secs() {
        0 => format!("{} ms", time.as_millis()),
        1..60 => format!("{:.2} s", time.as_secs_f64()),
        s @ 60..3600 => format!("{} min {} s", s / 60, s % 60),
        s => format!("{} h {} min", s / 3600, s / 60 % 60),
    }
}

/// Writes the time from one timestamp in nanoseconds to a later one.
pub fn elapsed(from: u64, to: u64) -> String {
    Unit::Nanoseconds.format(to.saturating_sub(from))
}

/// Writes a count with separators: `1,234,567`.
pub fn count(n: u64) -> String {
    match n {
        0..1000 => n.to_string(),
        _ => format!("{},{:03}", count(n / 1000), n % 1000),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_typed() {
        for (text, bytes) in [
            ("4096", 4096),
            ("32k", 32768),
            (" 1.5 GiB", 3 << 29),
            ("2MB", 2 << 20),
            ("200Mi", 200 << 20),
            ("1.5Gi", 3 << 29),
            ("129e6", 129_000_000),
            ("\u{a0}200\u{202f}Ki\u{a0}", 200 << 10),
        ] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in [
            "",
            "k",
            "-1",
            "1.2.3",
            "5 parsecs",
            "1,5G",
            "1 500k",
            "1G5",
            "1i",
            "99999999999t",
        ] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_read_as_typed() {
        for (text, millis) in [
            ("100ms", 100),
            ("30", 30_000),
            ("1.5 min", 90_000),
            ("1m30s", 90_000),
            ("1h0m0.5s", 3_600_500),
            ("3\u{a0}min\u{a0}20\u{a0}s ", 200_000),
        ] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
        for text in ["", "soon", "1h30", "1 30s", "30s1m", "1m1m", "1m-30s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn values_are_written_short() {
        assert_eq!(
            [size(1023), size(1536), size((1 << 20) - 1)],
            ["1023 B", "1.5 KiB", "1.0 MiB"]
        );
        assert_eq!(count(1_002_003), "1,002,003");
        assert_eq!(Unit::Bytes.format_signed(change(2048, 512)), "-1.5 KiB");
        assert_eq!(Unit::Nanoseconds.format_signed(2_000_000), "+2 ms");
        assert_eq!(duration(Duration::from_secs(200)), "3 min 20 s");
    }

    #[test]
    fn a_size_is_rounded_to_the_nearest_tenth() {
        for bytes in (1024..20_000).chain([1_048_524]) {
            let kib = format!("{:.1}", bytes as f64 / 1024.0);
            assert_eq!(size(bytes), format!("{kib} KiB"));
            assert_eq!(size(bytes << 20), format!("{kib} GiB"));
        }
    }

    #[test]
    fn fuzz_sizes_and_times() {
        ptally_fuzz::run(2000, |random| {
            let whole = random.pick(&["1.5 GiB", "32k", "100ms", "2 min 5s", "7d"]);
            let text = random.garble_text(whole);
            assert!(parse_size(&text).unwrap_or(0) <= i64::MAX as u64, "{text}");
            duration(parse_duration(&text).unwrap_or_default());
            let bytes = random.edge() >> 16;
            let again = parse_size(&size(bytes)).unwrap();
            assert!(again.abs_diff(bytes) <= bytes / 19, "{bytes}");
        });
    }
}
