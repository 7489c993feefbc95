//! The ways to name an image.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use crate::digest::Digest;
use crate::error::Error;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Source {
    Builtin,
    /// A stored name, or failing that a registry's.
    Named(Reference),
    /// An OCI layout, or an archive by OCI's or Docker's rules; `tag` picks one of several images in it.
    Local {
        path: PathBuf,
        tag: Option<String>,
    },
    /// An image of the local Docker or Podman engine.
    Engine(Reference),
}

impl FromStr for Source {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Ok(match text.split_once(':') {
            None if text == "builtin" => Self::Builtin,
            Some(("docker-daemon", name)) => Self::Engine(name.parse()?),
            Some(("oci" | "oci-archive" | "docker-archive", rest)) => {
                let split = rest.split_once(':').filter(|_| !std::path::Path::new(rest).exists());
                let (path, tag) = split.map_or((rest, None), |(path, tag)| (path, Some(tag.into())));
                Self::Local {
                    path: std::path::absolute(path).map_err(|_| Error::Name(text.into(), "it names no file"))?,
                    tag,
                }
            }
            _ => Self::Named(text.strip_prefix("docker://").unwrap_or(text).parse()?),
        })
    }
}

impl fmt::Display for Source {
    /// The name under which the store keeps it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin => f.write_str("builtin"),
            Self::Named(reference) => reference.fmt(f),
            Self::Engine(reference) => write!(f, "docker-daemon:{reference}"),
            Self::Local { path, tag: None } => write!(f, "oci:{}", path.display()),
            Self::Local { path, tag: Some(tag) } => write!(f, "oci:{}:{tag}", path.display()),
        }
    }
}

/// A registry reference, completed by Docker's rules.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Reference {
    pub registry: String,
    pub repository: String,
    pub tag: String,
    pub digest: Option<Digest>,
}

const HUB: &str = "docker.io";

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |why| Error::Name(shortened(text), why);
        let made_of = |text: &str, extra: &str| {
            !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || extra.contains(c))
        };
        let (name, digest) = text.split_once('@').map_or((text, None), |(name, digest)| (name, Some(digest)));
        let digest = digest.map(|digest| Digest::try_from(digest.to_owned())).transpose();
        let digest = digest.map_err(|_| bad("a digest is sha256: and 64 hexadecimal digits"))?;
        let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
        let is_host = |(first, _): &(&str, &str)| first.contains(['.', ':']) || *first == "localhost";
        let (registry, path) = name.split_once('/').filter(is_host).unwrap_or((HUB, name));
        let registry = registry.to_ascii_lowercase().replace("index.docker.io", HUB);
        let part_is_valid = |part: &str| made_of(part, "._-") && part.trim_matches(['.', '_', '-']) == part;
        if !made_of(&registry, ".-:[]") || registry.starts_with('.') {
            return Err(bad("it begins with no host name; for a file write oci-archive:FILE or docker-archive:FILE"));
        }
        if name.len() > 255 || !path.split('/').all(part_is_valid) || path != path.to_ascii_lowercase() {
            return Err(bad("a repository is up to 255 lower-case letters, digits and separators"));
        }
        if !made_of(tag, "._-") || tag.len() > 128 || tag.starts_with(['.', '-']) {
            return Err(bad("a tag is up to 128 letters, digits, '_', '.' or '-'"));
        }
        let repository = if registry == HUB && !path.contains('/') { format!("library/{path}") } else { path.into() };
        Ok(Self { registry, repository, tag: if digest.is_some() { String::new() } else { tag.into() }, digest })
    }
}

impl Reference {
    /// A name that an image can be given, and is then found under.
    pub fn new_name(text: &str) -> Result<Self, Error> {
        match text.parse()? {
            Source::Named(reference) if reference.digest.is_none() && reference.repository != "library/sha256" => {
                Ok(reference)
            }
            _ => Err(Error::Name(shortened(text), "that means something else; write a name such as app:1")),
        }
    }
}

fn shortened(text: &str) -> String {
    text.chars().take(300).collect()
}

impl fmt::Display for Reference {
    /// The shortest spelling.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.registry.as_str() {
            HUB => f.write_str(
                self.repository.strip_prefix("library/").filter(|name| !name.contains('/')).unwrap_or(&self.repository),
            )?,
            registry => write!(f, "{registry}/{}", self.repository)?,
        }
        match &self.digest {
            Some(digest) => write!(f, "@{digest}"),
            None => write!(f, ":{}", self.tag),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_names_are_completed_as_by_docker() {
        for (text, expected) in [
            ("python:3.12", ["docker.io", "library/python", "3.12"]),
            ("index.docker.io/ubuntu", ["docker.io", "library/ubuntu", "latest"]),
            ("grafana/loki", ["docker.io", "grafana/loki", "latest"]),
            ("localhost/app", ["localhost", "app", "latest"]),
            ("GHCR.io:443/a/b/c:V1", ["ghcr.io:443", "a/b/c", "V1"]),
            ("[::1]:5000/app", ["[::1]:5000", "app", "latest"]),
        ] {
            let reference: Reference = text.parse().unwrap();
            assert_eq!([&reference.registry, &reference.repository, &reference.tag], expected);
            assert_eq!(reference.to_string().parse::<Reference>().unwrap(), reference);
        }
    }

    #[test]
    fn bad_names_are_refused() {
        for text in ["", "Python", "a//b", "a/../b", "a:", "a:-x", "a@sha256:12", "./file.tar", "a b", "a?x=1"] {
            assert!(text.parse::<Source>().is_err(), "{text}");
        }
    }
}
