//! Times as people type and read them. The index keeps nanoseconds since 1970.

use std::fmt;

use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned, civil};

/// For clap: a moment, a local date or time, `@SECONDS`, or a span before now.
pub fn parse(text: &str) -> Result<i64, String> {
    let moment = moment(text.trim(), &Zoned::now()).ok_or(
        "write a time such as 2031-05-04T12:30:00Z, '2031-05-04 12:30', 12:30, @1935664200 or '5min ago'",
    )?;
    Ok(moment.as_nanosecond().clamp(i64::MIN.into(), i64::MAX.into()) as i64)
}

fn moment(text: &str, now: &Zoned) -> Option<Timestamp> {
    let local = |time: civil::DateTime| now.time_zone().to_timestamp(time).ok();
    let before_now = |span| now.timestamp().checked_sub(humantime::parse_duration(span).ok()?).ok();
    if let Some(seconds) = text.strip_prefix('@') {
        return Timestamp::from_duration(format!("PT{seconds}S").parse().ok()?).ok();
    }
    match text {
        "now" => Some(now.timestamp()),
        "today" => local(now.date().into()),
        "yesterday" => local(now.date().yesterday().ok()?.into()),
        _ => (text.parse().ok())
            .or_else(|| local(text.parse().ok()?))
            // Without a colon, `10` would be ten o'clock to one user and ten seconds to another.
            .or_else(|| {
                local(now.date().to_datetime(text.parse().ok().filter(|_| text.contains(':'))?))
            })
            .or_else(|| before_now(text.trim_start_matches('-').trim_end_matches("ago").trim())),
    }
}

pub fn timestamp(nanos: i64) -> Timestamp {
    Timestamp::from_nanosecond(nanos.into()).expect("jiff's range holds every i64")
}

/// A time in a zone, to the microsecond, in a form that [`parse`] reads.
pub struct Shown<'a>(pub i64, pub &'a TimeZone);

impl fmt::Display for Shown<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let time = timestamp(self.0);
        write!(f, "{:.6}", time.display_with_offset(self.1.to_offset(time)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let now = "2031-05-04T10:35:00Z".parse::<Timestamp>().unwrap().to_zoned(zone.clone());
        let wanted: Timestamp = "2031-05-04T10:30:00Z".parse().unwrap();
        let shown = Shown(wanted.as_nanosecond() as i64, &zone).to_string();
        let seconds = format!("@{}.0", wanted.as_second());
        let typed =
            ["2031-05-04T10:30:00Z", "2031-05-04 12:30", "12:30", "5min ago", "5m", "-300s"];
        for text in typed.into_iter().chain([&*shown, &*seconds]) {
            assert_eq!(moment(text, &now), Some(wanted), "{text}");
        }
        assert_eq!(moment("today", &now), moment("2031-05-04", &now));
        for text in ["", "10", "soon", "@", "2031-13-01"] {
            assert_eq!(moment(text, &now), None, "{text}");
        }
    }
}
