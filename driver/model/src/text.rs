//! Text from people, and text for people.

use std::time::{Duration, SystemTime};

use nix::sys::signal::Signal;

use crate::error::{Error, Result};

const FIRST_REAL_TIME_SIGNAL: u8 = 34;
const LAST_SIGNAL: u8 = 64;

/// `text` on one line, with nothing in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for c in text.chars() {
        let changes_direction = matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
        if c.is_control() || changes_direction {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// A size such as `512M`, `1.5g` or `4GiB`, in powers of 1024.
pub fn size(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
    let unit = unit.trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t"].iter().position(|known| *known == unit);
    match number.trim().parse::<f64>().ok().zip(power).map(|(number, power)| number * 1024_f64.powi(power as i32)) {
        Some(bytes @ 0.0..1e18) => Ok(bytes as u64),
        _ => Err(Error::invalid(format!("{text:?} is no size; write one such as 512M or 4G"))),
    }
}

/// One that can stand in `/etc/hosts` and `/etc/resolv.conf` as it is.
pub fn host_name(text: &str) -> Result<String> {
    let is_plain = text.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    if is_plain && (1..=253).contains(&text.len()) {
        return Ok(text.into());
    }
    Err(Error::invalid(format!("{text:?} is no host name; use letters, digits, '-' and '.'")))
}

/// A signal by number or name, with or without `SIG`.
pub fn signal(text: &str) -> Result<u8> {
    match signal_number(text.to_ascii_uppercase().trim_start_matches("SIG")) {
        Some(number @ ..=LAST_SIGNAL) => Ok(number),
        _ => Err(Error::invalid(format!("{text:?} is no signal; write one such as TERM or 9"))),
    }
}

fn signal_number(name: &str) -> Option<u8> {
    if let Ok(number) = name.parse() {
        return Some(number);
    }
    if let Some(offset) = name.strip_prefix("RTMIN+") {
        return FIRST_REAL_TIME_SIGNAL.checked_add(offset.parse().ok()?);
    }
    format!("SIG{name}").parse::<Signal>().ok().map(|signal| signal as u8)
}

/// A time as berth's JSON has it.
pub fn timestamp(time: SystemTime) -> String {
    humantime::format_rfc3339_millis(time).to_string()
}

pub fn duration(time: Duration) -> String {
    humantime::format_duration(time).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_every_usual_spelling() {
        for text in ["512M", "512m", "512MiB", "512 MB", "0.5G", "536870912"] {
            assert_eq!(size(text).unwrap(), 512 << 20, "{text}");
        }
        assert!(["", "M", "-1G", "1X", "nan", "1e30"].iter().all(|text| size(text).is_err()));
    }

    #[test]
    fn terminal_escapes_are_made_visible() {
        assert_eq!(plain("a\x1b[2J\u{9b}\nü"), "a\\u{1b}[2J\\u{9b}\\nü");
    }
}
