//! Durations as people type them.

use std::time::Duration;

pub fn parse_timeout(text: &str) -> Result<Duration, String> {
    let time = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text).ok(),
    };
    time.filter(|time| !time.is_zero())
        .ok_or_else(|| "expected a time above zero, such as 90s, 5m or 1h30m".into())
}

pub fn parse_ms(text: &str) -> Result<u64, String> {
    parse_timeout(text).map(|time| time.as_millis().max(1).try_into().unwrap_or(u64::MAX))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timeouts_read_as_people_type_them() {
        for (text, ms) in [("90s", 90_000), ("5m", 300_000), ("1h30m", 5_400_000), ("7", 7000), ("0.5", 500)]
        {
            assert_eq!(parse_timeout(text), Ok(Duration::from_millis(ms)));
        }
        for text in ["", "0", "-1", "nan", "soon"] {
            assert!(parse_timeout(text).is_err(), "{text}");
        }
    }
}
