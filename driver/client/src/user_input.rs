//! What people write that needs this host to be understood: their files, their variables and their folders.

use std::env::VarError;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use berth_model::{Code, Error, NamedVolume, Network, Proxy, Result, Rule, Tmpfs, Volume, at, text};
use tracing::warn;

const MAX_FILE: u64 = 1 << 20;
/// What Linux takes.
const MAX_HOST_NAME: usize = 64;

/// A file that a person wrote, without its byte-order mark.
pub fn read(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    File::open(path).and_then(|file| file.take(MAX_FILE + 1).read_to_end(&mut bytes)).map_err(at(path))?;
    if bytes.len() as u64 > MAX_FILE {
        return Err(Error::new(Code::LimitReached, format!("{} is larger than the limit of 1 MiB", path.display())));
    }
    match String::from_utf8(bytes) {
        Ok(text) => Ok(text.trim_start_matches('\u{feff}').into()),
        Err(_) => Err(Error::invalid(format!("{} is not UTF-8 text; save it as UTF-8", path.display()))),
    }
}

/// `NAME=VALUE`, or a bare `NAME` that takes its value from this process, if it has one.
pub fn variable(text: &str) -> Result<Option<(String, String)>> {
    let (name, value) = match text.split_once('=') {
        Some((name, value)) => (name, Some(value)),
        None => (text.trim_end(), None),
    };
    if name.is_empty() || name.contains(char::is_whitespace) || text.contains('\0') {
        return Err(Error::invalid(format!(
            "{name:?} is no variable's name; write NAME=VALUE, with no spaces before the ="
        )));
    }
    match value.map_or_else(|| std::env::var(name), |value| Ok(value.into())) {
        Ok(value) => Ok(Some((name.into(), value))),
        Err(VarError::NotPresent) => Ok(None),
        Err(VarError::NotUnicode(_)) => Err(Error::invalid(format!("the value of {name} is not UTF-8; encode it"))),
    }
}

/// A file in the format of Docker's `--env-file`: values are taken as they are, quotes and all.
pub fn env_file(path: &Path) -> Result<Vec<(String, String)>> {
    let text = read_lines(path)?;
    let mut variables = Vec::new();
    let mut suspects = Vec::new();
    for (number, line) in (1..).zip(text.lines().map(str::trim_start)) {
        if !line.is_empty() && !line.starts_with('#') {
            let parsed =
                variable(line).map_err(|error| Error::invalid(format!("{}, line {number}: {error}", path.display())));
            variables.extend(parsed?);
            suspects.extend(line.split_once('=').filter(|(_, value)| looks_like_dotenv(value)).map(|(name, _)| name));
        }
    }
    if let Some(name) = suspects.first() {
        let others = if suspects.len() > 1 { format!(" and {} more", suspects.len() - 1) } else { String::new() };
        let remedy = "to have those taken off, read the file with --dotenv";
        warn!(
            "{}: as in Docker, quotes and comments stay part of the value of {name}{others}; {remedy}",
            path.display()
        );
    }
    Ok(variables)
}

fn looks_like_dotenv(value: &str) -> bool {
    let is_quoted = |quote| value.trim().strip_prefix(quote).is_some_and(|rest: &str| rest.ends_with(quote));
    is_quoted('"') || is_quoted('\'') || value.contains(" #") || value.contains("\t#")
}

/// A `.env` file: with quotes, comments, `export` and `${NAME}`.
pub fn dotenv_file(path: &Path) -> Result<Vec<(String, String)>> {
    let text = read_lines(path)?.replace("\r\n", "\n");
    let mut variables = Vec::<(String, String)>::new();
    for pair in dotenvy::from_read_iter(text.as_bytes()) {
        // The library's own message quotes the value, which may be a secret.
        let Some(pair) = pair.ok().filter(|(_, value)| !value.contains('\0')) else {
            let place =
                variables.last().map_or("the first variable".into(), |(name, _)| format!("the one after {name}"));
            let remedy = "write NAME=VALUE, with quotes around a value that has spaces";
            return Err(Error::invalid(format!("{}: cannot read {place}; {remedy}", path.display())));
        };
        variables.push(pair);
    }
    Ok(variables)
}

fn read_lines(path: &Path) -> Result<String> {
    let text = read(path)?;
    if !text.contains('\n') && text.trim_end().contains('\r') {
        return Err(Error::invalid(format!(
            "{} ends its lines with CR alone; save it with LF or CRLF",
            path.display()
        )));
    }
    Ok(text)
}

/// `HOST:GUEST[:ro]`, where `HOST` is a folder or a file here.
pub fn volume(text: &str) -> Result<Volume> {
    share(text.parse()?)
}

/// Follows the links in its path, which must lead to a folder or a file.
pub fn share(volume: Volume) -> Result<Volume> {
    let shown = volume.host.display();
    match volume.host.canonicalize() {
        Ok(host) if host.is_dir() || host.is_file() => Ok(Volume { host, ..volume }),
        Ok(_) => Err(Error::invalid(format!("{shown} is no folder or regular file; share the folder that it is in"))),
        Err(error) => Err(Error::invalid(format!("cannot share {shown}: {error}; create it, or share another"))),
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Mount {
    Share(Volume),
    Volume(NamedVolume),
    Tmpfs(Tmpfs),
}

/// As [`volume`], but a bare name that is nothing here is that of a volume.
pub fn share_or_volume(text: &str) -> Result<Mount> {
    if text.starts_with('/') && !text.contains(':') {
        return Err(Error::invalid(format!("berth has no volumes without a name; write NAME:{text}, or HOST:{text}")));
    }
    let Volume { host, guest, read_only } = text.parse()?;
    match host.to_string_lossy().parse() {
        Ok(name) if host.symlink_metadata().is_err() => Ok(Mount::Volume(NamedVolume { name, guest, read_only })),
        _ => share(Volume { host, guest, read_only }).map(Mount::Share),
    }
}

/// `GUEST[:OPTIONS]`.
pub fn tmpfs(text: &str) -> Result<Mount> {
    let (guest, options) = text.split_once(':').unwrap_or((text, ""));
    Ok(Mount::Tmpfs(Tmpfs { guest: guest.into(), options: options.into() }))
}

/// Docker's `--mount`: `type=volume|bind|tmpfs,src=…,dst=…[,ro]`.
pub fn mount(text: &str) -> Result<Mount> {
    let mut kind = "volume".to_owned();
    let mut source = None;
    let mut guest = None;
    let mut read_only = false;
    let mut options = Vec::new();
    for field in text.split(',') {
        let (key, value) = field.split_once('=').unwrap_or((field, "true"));
        match (key.trim().to_ascii_lowercase().as_str(), value) {
            ("type", _) => kind = value.to_ascii_lowercase(),
            ("src" | "source", _) => source = Some(value),
            ("dst" | "destination" | "target", _) => guest = Some(value.to_owned()),
            ("ro" | "readonly", "true" | "1") => read_only = true,
            ("ro" | "readonly", "false" | "0") => read_only = false,
            ("tmpfs-size", _) => options.push(format!("size={}", text::size(value)?)),
            ("tmpfs-mode", _) => options.push(format!("mode={value}")),
            _ => {
                let known = "type, src, dst, ro, tmpfs-size and tmpfs-mode";
                return Err(Error::invalid(format!("berth has no {field:?} for a mount; it takes {known}")));
            }
        }
    }
    let guest =
        guest.filter(|path| path.starts_with('/')).ok_or_else(|| Error::invalid("give dst= an absolute path"))?;
    match (kind.as_str(), source) {
        ("tmpfs", None) => {
            options.extend(read_only.then(|| "ro".into()));
            Ok(Mount::Tmpfs(Tmpfs { guest, options: options.join(",") }))
        }
        ("tmpfs", Some(_)) => Err(Error::invalid("a tmpfs has no src=; leave it out")),
        ("volume" | "bind", _) if !options.is_empty() => Err(Error::invalid("only type=tmpfs has a size or a mode")),
        ("volume", Some(name)) => Ok(Mount::Volume(NamedVolume { name: name.parse()?, guest, read_only })),
        ("bind", Some(host)) => share(Volume { host: host.into(), guest, read_only }).map(Mount::Share),
        ("volume" | "bind", None) => Err(Error::invalid("give src= a volume's name, or with type=bind a path")),
        _ => Err(Error::invalid(format!("{kind:?} is no type of mount; choose volume, bind or tmpfs"))),
    }
}

/// Removes each rule that is this word, and tells whether there was one.
fn take_word(rules: &mut Vec<Rule>, word: &str) -> Result<bool> {
    if rules.iter().any(|rule| rule.to_string().starts_with(&format!("{word}:"))) {
        return Err(Error::invalid(format!(
            "`{word}` takes no port; close ports with a rule such as --deny 0.0.0.0/0:25"
        )));
    }
    Ok(rules.extract_if(.., |rule| rule.to_string() == word).count() > 0)
}

/// What `--net` and `--allow` make together. `None` if there is neither.
pub fn network(net: Option<Network>, mut allow: Vec<Rule>) -> Result<Option<Network>> {
    match net {
        _ if allow.is_empty() => Ok(net),
        Some(Network { public: false, .. }) => {
            Err(Error::invalid("--net none reaches nothing, so it cannot go with --allow; drop one of them"))
        }
        _ => Ok(Some(Network { public: take_word(&mut allow, "public")?, allow })),
    }
}

/// `None` if there is no `--deny`.
pub fn denials(mut rules: Vec<Rule>) -> Result<Option<Vec<Rule>>> {
    if take_word(&mut rules, "public")? {
        return Err(Error::invalid(
            "--deny public cannot be; use --net none, or list with --allow all that is to be reached",
        ));
    }
    let lifts_all = take_word(&mut rules, "none")?;
    Ok((lifts_all || !rules.is_empty()).then_some(rules))
}

/// A guest's own name.
pub fn host_name(text: &str) -> Result<String> {
    if text.len() > MAX_HOST_NAME {
        return Err(Error::invalid(format!("a host name has at most {MAX_HOST_NAME} characters")));
    }
    text::host_name(text)
}

/// A URL with the exceptions that this process has in its variables, or `none`.
pub fn proxy(url: &str) -> Result<Option<Proxy>> {
    if url.eq_ignore_ascii_case("none") {
        return Ok(None);
    }
    let exceptions = ["no_proxy", "NO_PROXY"].into_iter().flat_map(std::env::var).find(|list| !list.is_empty());
    Ok(Some(Proxy { exceptions: exceptions.unwrap_or_default(), ..url.parse()? }))
}
