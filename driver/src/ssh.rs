//! SSH keys, and the client options under which `NAME.berth` is a host.

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};

use berth_protocol::DEFAULT_LOGIN;
use ring::signature::{Ed25519KeyPair, KeyPair};
use ssh_key::private::{Ed25519Keypair, Ed25519PrivateKey};
use ssh_key::public::Ed25519PublicKey;
use ssh_key::{LineEnding, PrivateKey, PublicKey};

use crate::error::{Error, Result, at, invalid};
use crate::{Name, Settings, stored, text};

pub const SUFFIX: &str = ".berth";

fn public_key(seed: &[u8; 32]) -> Ed25519PublicKey {
    let pair = Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed");
    Ed25519PublicKey(pair.public_key().as_ref().try_into().expect("an Ed25519 key has 32 bytes"))
}

fn identity_path(home: &Path) -> PathBuf {
    home.join("ssh/id_ed25519")
}

/// The public half of the user's key, which is made on first use. The private half never reaches a guest.
pub(crate) fn identity(home: &Path) -> Result<[u8; 32]> {
    let path = identity_path(home);
    let unusable = |error| Error::Invalid(format!("{}: {error}; remove it, and berth makes a new key", path.display()));
    if !path.exists() {
        stored::make_folder(&home.join("ssh"))?;
        let seed = text::random();
        let key = PrivateKey::from(Ed25519Keypair {
            public: public_key(&seed),
            private: Ed25519PrivateKey::from_bytes(&seed),
        });
        let mut file = tempfile::NamedTempFile::new_in(home.join("ssh")).map_err(at(&path))?;
        file.write_all(key.to_openssh(LineEnding::LF).map_err(unusable)?.as_bytes())
            .and_then(|()| file.as_file().sync_data())
            .map_err(at(&path))?;
        // If another process was quicker, its key stands.
        let _ = file.persist_noclobber(&path);
    }
    let key = PrivateKey::from_openssh(fs::read(&path).map_err(at(&path))?).map_err(unusable)?;
    key.public_key().key_data().ed25519().map(|key| key.0).ok_or_else(|| unusable(ssh_key::Error::AlgorithmUnknown))
}

pub(crate) fn known_hosts(home: &Path, name: &Name) -> PathBuf {
    home.join("ssh").join(format!("{name}{SUFFIX}"))
}

/// Makes the host key with this seed the only one that clients accept for `name`.
pub(crate) fn trust(home: &Path, name: &Name, seed: &[u8; 32]) -> Result {
    stored::make_folder(&home.join("ssh"))?;
    let key = PublicKey::from(public_key(seed)).to_openssh().map_err(std::io::Error::other)?;
    stored::replace(
        &known_hosts(home, name),
        format!("{}{SUFFIX} {key}\n", name.to_string().to_lowercase()).as_bytes(),
        false,
    )
}

/// Lines of `ssh_config`, each also fit to follow `-o`.
pub fn options(settings: &Settings) -> Result<Vec<String>> {
    identity(&settings.home)?;
    // OpenSSH expands `%` and `${` everywhere, and has no escape for the second.
    let literal =
        |path: &Path| match path.to_str().filter(|text| !text.contains(char::is_control) && !text.contains("${")) {
            Some(text) => Ok(text.replace('%', "%%")),
            None => invalid(format!("an SSH configuration cannot name {path:?}; move it to a plainer path")),
        };
    let for_ssh = |path: &Path| literal(path).map(|text| text.replace('\\', "\\\\").replace('"', "\\\""));
    let for_shell = |path: &Path| literal(path).map(|text| shlex::try_quote(&text).unwrap_or_default().into_owned());
    Ok(vec![
        format!(
            "ProxyCommand {} ssh-proxy --home {} -- '%n'",
            for_shell(&settings.program)?,
            for_shell(&settings.home)?
        ),
        format!("User {DEFAULT_LOGIN}"),
        format!("IdentityFile \"{}\"", for_ssh(&identity_path(&settings.home))?),
        "IdentitiesOnly yes".into(),
        format!("UserKnownHostsFile \"{}/%n\"", for_ssh(&settings.home.join("ssh"))?),
        "StrictHostKeyChecking yes".into(),
        "UpdateHostKeys no".into(),
    ])
}
