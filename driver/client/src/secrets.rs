//! Takes in secrets and authorities, and finds a snapshot's secrets again.

use std::path::{Path, PathBuf};

use berth_model::{Error, MAX_PLACEHOLDER, Result, Secret, SecretValue, Spec, at};
use berth_store::{AtomicWrite, SandboxFolder, files, random};

use crate::user_input;

/// `text` is `NAME@HOST[:PORT][,HOST…]`.
pub fn with_value(text: &str, value: &str) -> Result<Secret> {
    fill(Secret::parse(text)?, value)
}

fn fill(secret: Secret, value: &str) -> Result<Secret> {
    secret.with_value(value, &random::hex::<{ MAX_PLACEHOLDER / 2 }>())
}

/// Its value is that of its name in `variables`, or else in this process's environment.
pub fn from_variables(text: &str, variables: &[(String, String)]) -> Result<Secret> {
    let secret = Secret::parse(text)?;
    let name = &secret.name;
    match variables.iter().rfind(|(known, _)| known == name).cloned().or(user_input::variable(name)?) {
        Some((_, value)) => fill(secret, &value),
        None => Err(Error::invalid(format!("the secret {name} has no value; export the variable {name}"))),
    }
}

/// The certificates in these files, in PEM. Nothing else is taken, since a key may be among them.
pub fn authorities(paths: &[PathBuf]) -> Result<String> {
    paths.iter().map(|path| authorities_in(&user_input::read(path)?, path.display())).collect()
}

/// As [`authorities`], for the text of `source`.
pub fn authorities_in(text: &str, source: impl std::fmt::Display) -> Result<String> {
    let unusable =
        |why: &str| Error::invalid(format!("{source} is no authority: {why}; name a file of certificates in PEM"));
    let mut all = String::new();
    for certificate in berth_tls::certificates(text.as_bytes()).map_err(|why| unusable(&why))? {
        if !berth_tls::can_be_authority(&certificate) {
            return Err(unusable("a certificate in it is damaged"));
        }
        let style = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
        all += &pem::encode_config(&pem::Pem::new("CERTIFICATE", certificate.to_vec()), style);
    }
    Ok(all)
}

pub(crate) fn fill_from_origin(spec: &mut Spec, named: &SandboxFolder) -> Result {
    if !spec.options.secrets.is_empty()
        && let Some(origin) = named.find_by_id(&spec.id)?
    {
        origin.fill_secrets(&mut spec.options.secrets)?;
    }
    Ok(())
}

/// A snapshot has no values. They come from the sandbox that it was taken of, or else from this process's environment.
pub(crate) fn recover(spec: &mut Spec, named: &SandboxFolder) -> Result {
    fill_from_origin(spec, named)?;
    for secret in spec.options.secrets.iter_mut().filter(|secret| secret.value.is_empty()) {
        let name = &secret.name;
        let Some((_, value)) = user_input::variable(name)? else {
            return Err(Error::invalid(format!(
                "a snapshot has no secret's value, and its sandbox no longer has that of {name}; export the variable {name}"
            )));
        };
        secret.value = SecretValue::new(name, &value)?;
    }
    Ok(())
}

/// Makes `to` the same as `from`, which may be missing.
pub(crate) fn copy_authority_key(from: &Path, to: &Path) -> Result {
    match files::read(from)? {
        Some(key) => AtomicWrite::to(to).write(&key).map_err(at(to)),
        None => files::remove(to),
    }
}
