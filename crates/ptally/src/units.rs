//! Sizes and times, read and written as people type them.

use std::time::Duration;

const SIZE_UNITS: [&str; 6] = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];

/// Reads `4096`, `32k` or `1.5 GiB`. Every unit is a power of 1024, as in `/proc`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let invalid = || format!("`{text}` is not a size; write it like 4096, 32k or 1.5GiB");
    let (number, unit) = split_number(text).ok_or_else(invalid)?;
    let power = match unit.as_str() {
        "" | "b" => 0,
        "k" | "kb" | "kib" => 1,
        "m" | "mb" | "mib" => 2,
        "g" | "gb" | "gib" => 3,
        "t" | "tb" | "tib" => 4,
        _ => return Err(invalid()),
    };
    let bytes = (number * 1024_f64.powi(power)).round();
    if bytes < i64::MAX as f64 {
        Ok(bytes as u64)
    } else {
        Err(invalid())
    }
}

/// Reads `100ms`, `30s`, `1.5 min` or `2h`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let invalid = || format!("`{text}` is not a time; write it like 100ms, 30s or 5m");
    let (number, unit) = split_number(text).ok_or_else(invalid)?;
    let nanos_per_unit = match unit.as_str() {
        "ns" => 1.0,
        "us" | "µs" => 1e3,
        "ms" => 1e6,
        "" | "s" | "sec" => 1e9,
        "m" | "min" => 60e9,
        "h" => 3600e9,
        "d" => 86400e9,
        _ => return Err(invalid()),
    };
    let nanos = (number * nanos_per_unit).round();
    if nanos < (i64::MAX / 2) as f64 {
        Ok(Duration::from_nanos(nanos as u64))
    } else {
        Err(invalid())
    }
}

fn split_number(text: &str) -> Option<(f64, String)> {
    let text = text.trim();
    let end = text
        .find(|c: char| !c.is_ascii_digit() && c != '.')
        .unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim().to_lowercase()))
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
        _ => format!("{value:.1} {}", SIZE_UNITS[unit]),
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
        ] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "k", "-1", "1.2.3", "5 parsecs", "99999999999t"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_read_as_typed() {
        for (text, millis) in [("100ms", 100), ("30", 30_000), ("1.5 min", 90_000)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(millis)));
        }
        assert!(parse_duration("soon").is_err());
    }

    #[test]
    fn values_are_written_short() {
        assert_eq!(
            [size(1023), size(1536), size((1 << 20) - 1)],
            ["1023 B", "1.5 KiB", "1.0 MiB"]
        );
        assert_eq!(count(1_002_003), "1,002,003");
        assert_eq!(duration(Duration::from_secs(200)), "3 min 20 s");
    }

    #[test]
    fn fuzz_sizes_and_times() {
        ptally_fuzz::run(2000, |random| {
            let whole = random.pick(&["1.5 GiB", "32k", "100ms", "2 min", "7d"]);
            let text = random.garble_text(whole);
            assert!(parse_size(&text).unwrap_or(0) <= i64::MAX as u64, "{text}");
            duration(parse_duration(&text).unwrap_or_default());
            let bytes = random.edge() >> 16;
            let again = parse_size(&size(bytes)).unwrap();
            assert!(again.abs_diff(bytes) <= bytes / 19, "{bytes}");
        });
    }
}
