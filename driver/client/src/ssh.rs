//! The client options under which `NAME.berth` is an SSH host.

use std::path::Path;

use berth_model::{Error, Result};
use berth_protocol::{DEFAULT_LOGIN, SESSION_VARIABLE};
pub use berth_store::HOST_SUFFIX as SUFFIX;
use berth_store::Home;

use crate::settings::Settings;

/// Lines of `ssh_config`, each also fit to follow `-o`.
pub fn options(settings: &Settings) -> Result<Vec<String>> {
    let keys = Home::new(settings.home.clone()).ssh();
    keys.identity()?;
    Ok(vec![
        format!(
            "ProxyCommand {} ssh-proxy --home {} -- '%n'",
            for_shell(&settings.program)?,
            for_shell(&settings.home)?
        ),
        format!("User {DEFAULT_LOGIN}"),
        format!("IdentityFile \"{}\"", for_quotes(&keys.identity_file())?),
        "IdentitiesOnly yes".into(),
        format!("UserKnownHostsFile \"{}/%n\"", for_quotes(keys.folder())?),
        "StrictHostKeyChecking yes".into(),
        "UpdateHostKeys no".into(),
        // The CPU has instructions for it. OpenSSH's first choice, ChaCha20, is much slower.
        "Ciphers aes256-gcm@openssh.com".into(),
        format!("SendEnv {SESSION_VARIABLE}"),
    ])
}

/// OpenSSH expands `%` and `${` everywhere, and has no escape for the second.
fn literal(path: &Path) -> Result<String> {
    match path.to_str() {
        Some(text) if !text.contains(char::is_control) && !text.contains("${") => Ok(text.replace('%', "%%")),
        _ => Err(Error::invalid(format!("an SSH configuration cannot name {path:?}; move it to a plainer path"))),
    }
}

fn for_quotes(path: &Path) -> Result<String> {
    Ok(literal(path)?.replace('\\', "\\\\").replace('"', "\\\""))
}

fn for_shell(path: &Path) -> Result<String> {
    Ok(shlex::try_quote(&literal(path)?).map_err(Error::invalid)?.into_owned())
}
