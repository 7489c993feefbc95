//! Text from people, and text for people.

use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::time::SystemTime;

use crate::error::{Result, at, invalid};

const MAX_FILE: u64 = 1 << 20;

/// `text` on one line, with nothing in it that a terminal would obey.
pub fn plain(text: &str) -> String {
    let unsafe_to_show = |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.chars().map(|c| if unsafe_to_show(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

/// A size such as `512M`, `1.5g` or `4GiB`, in powers of 1024.
pub fn size(text: &str) -> Result<u64> {
    let lower = text.trim().to_ascii_lowercase();
    let (number, unit) = lower.split_at(lower.find(|c: char| c.is_alphabetic()).unwrap_or(lower.len()));
    let power =
        ["", "k", "m", "g", "t"].iter().position(|known| *known == unit.trim_end_matches('b').trim_end_matches('i'));
    match (number.trim().parse::<f64>(), power) {
        (Ok(number @ 0.0..1e15), Some(power)) => Ok((number * 1024_f64.powi(power as i32)) as u64),
        _ => invalid(format!("{text:?} is no size; write one such as 512M or 4G")),
    }
}

/// A signal by number or name, with or without `SIG`.
pub fn signal(text: &str) -> Result<u8> {
    let upper = text.to_ascii_uppercase();
    let name = upper.trim_start_matches("SIG");
    let real_time = || name.strip_prefix("RTMIN+")?.parse::<u8>().ok()?.checked_add(34);
    let named = || format!("SIG{name}").parse::<nix::sys::signal::Signal>().ok().map(|signal| signal as u8);
    let number = name.parse().ok().or_else(named).or_else(real_time).filter(|number| *number <= 64);
    number.map_or_else(|| invalid(format!("{text:?} is no signal; write one such as TERM or 9")), Ok)
}

/// A file that a person wrote, without its byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)).map_err(at(path))?;
    if bytes.len() as u64 > MAX_FILE {
        return invalid(format!("{} is larger than the limit of 1 MiB", path.display()));
    }
    let text = String::from_utf8(bytes)
        .or_else(|_| invalid(format!("{} is not UTF-8 text; save it as UTF-8", path.display())))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

/// `NAME=VALUE`, or a bare `NAME` that takes its value from this process, if it has one.
pub fn variable(text: &str) -> Result<Option<(String, String)>> {
    let (name, value) = text.split_once('=').map_or((text.trim_end(), None), |(name, value)| (name, Some(value)));
    if name.is_empty() || name.contains(char::is_whitespace) || text.contains('\0') {
        return invalid(format!("{name:?} is no variable's name; write NAME=VALUE, with no spaces before the ="));
    }
    Ok(value.map(Into::into).or_else(|| std::env::var(name).ok()).map(|value| (name.into(), value)))
}

/// A file in the format of Docker's `--env-file`: values are taken as they are, quotes and all.
pub fn env_file(path: &Path) -> Result<Vec<(String, String)>> {
    let text = read(path)?;
    if !text.contains('\n') && text.trim_end().contains('\r') {
        return invalid(format!("{} ends its lines with CR alone; save it with LF or CRLF", path.display()));
    }
    let lines =
        (1..).zip(text.lines().map(str::trim_start)).filter(|(_, line)| !line.is_empty() && !line.starts_with('#'));
    let parse =
        |(number, line)| variable(line).or_else(|error| invalid(format!("{}, line {number}: {error}", path.display())));
    lines.map(parse).filter_map(Result::transpose).collect()
}

pub(crate) fn now() -> String {
    humantime::format_rfc3339_millis(SystemTime::now()).to_string()
}

pub(crate) fn random<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    ring::rand::SecureRandom::fill(&ring::rand::SystemRandom::new(), &mut bytes)
        .expect("the kernel gives random bytes");
    bytes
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
