//! Sizes and durations, as people type them.

use std::time::Duration;

use bytesize::ByteSize;

/// Reads `1GiB`, `1.5 gib`, `500MB` or `4096`. As in `dd`, `1M` is 1 MiB and `1MB` is a million bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let mut spelled = text.trim().to_lowercase();
    if spelled.ends_with(['k', 'm', 'g', 't']) {
        spelled.push_str("ib");
    }
    match spelled.parse::<ByteSize>() {
        Ok(size) if size.as_u64() < u64::MAX => Ok(size.as_u64()),
        _ => Err(format!("{text:?} is not a size; write it like 64KiB, 1.5GiB or 4096")),
    }
}

/// Reads `100ms`, `1.5 s` or `1min 30s`. A bare number is refused, as its unit would be a guess.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    humantime::parse_duration(&text.trim().to_lowercase()).map_err(|_| {
        if text.trim().parse::<u64>().is_ok() {
            format!("{text:?} needs a unit, as in {0}ms or {0}s", text.trim())
        } else {
            format!("{text:?} is not a duration; write it like 100ms, 2s or 1min")
        }
    })
}

/// Prints a size exactly, in the largest binary unit that divides it.
pub fn format_size(bytes: u64) -> String {
    let units = ["B", "KiB", "MiB", "GiB", "TiB"];
    let power = if bytes == 0 { 0 } else { (bytes.trailing_zeros() as usize / 10).min(4) };
    format!("{}{}", bytes >> (10 * power), units[power])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_read_as_people_type_them() {
        for text in ["1GiB", "1 gib", " 1G ", "1g", "1Gi", "1024MiB", "1073741824", "1.0 GiB"] {
            assert_eq!(parse_size(text), Ok(1 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5KiB"), Ok(1536));
        assert_eq!(parse_size("2MB"), Ok(2_000_000));
        for text in ["", "GiB", "-1GiB", "1,5GiB", "1 gallon", "99999999999999999999999TiB"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations_read_as_people_type_them() {
        for text in ["1500ms", "1500 MS", "1.5s", "1.5 seconds", "1s 500ms"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        assert!(parse_duration("100").unwrap_err().contains("100ms"));
        assert!(parse_duration("-1s").is_err());
    }

    #[test]
    fn a_printed_size_reads_back_exactly() {
        for bytes in [0, 1, 4096, 1_000_000, 3 << 20, (1 << 30) + 1024, 1 << 50] {
            assert_eq!(parse_size(&format_size(bytes)), Ok(bytes));
        }
    }
}
