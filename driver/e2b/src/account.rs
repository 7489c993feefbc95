//! The users of a guest, and the account that E2B's programs expect there.

use std::path::{Component, Path, PathBuf};

use berth_client::{Files, accounts};

use crate::error::{Answer, Failure, Kind};
use crate::facts;
use crate::hosted::Hosted;
use crate::scripts::{ROOT, Script};
const DEFAULT_USER: &str = "user";
const MAX_ACCOUNT_FILE: u64 = 1 << 20;

pub struct Account {
    /// As berth takes it: a name or a number, perhaps with a group.
    pub user: String,
    pub home: String,
}

async fn read_text(files: &Files, path: &str) -> Answer<String> {
    let (_, mut contents) = files.read(path, 0, Some(MAX_ACCOUNT_FILE)).await?;
    let mut bytes = Vec::new();
    while let Some(piece) = contents.next_bytes().await? {
        bytes.extend_from_slice(&piece);
        if bytes.len() as u64 > MAX_ACCOUNT_FILE {
            return Err(Kind::Internal.because(format!("the guest has sent more of {path} than was asked for")));
        }
    }
    Ok(String::from_utf8_lossy(&bytes).into())
}

impl Hosted {
    pub async fn roots_files(&self) -> Answer<Files> {
        Ok(self.sandbox.files(Some(ROOT.into())).await?)
    }

    /// A small file of the system's.
    pub async fn read_text(&self, path: &str) -> Answer<String> {
        read_text(&self.roots_files().await?, path).await
    }

    /// Without a name, it is the image's user, or else `user`.
    pub async fn account(&self, name: Option<&str>) -> Answer<Account> {
        let default = self.options.user.as_deref().unwrap_or(DEFAULT_USER);
        let user = name.filter(|name| !name.is_empty()).unwrap_or(default);
        if let Some(home) = self.options.labels.get(facts::HOME).filter(|_| user == default) {
            return Ok(Account { user: user.into(), home: home.clone() });
        }
        let without_group = user.split(':').next().unwrap_or(user);
        match accounts::find(without_group, &self.read_text("/etc/passwd").await?, "") {
            Ok(found) => Ok(Account { user: user.into(), home: found.home }),
            Err(_) => Err(Kind::Unauthenticated.because(format!("the sandbox has no user {user:?}; name another"))),
        }
    }

    /// Where a process starts unless it is told.
    pub fn workdir(&self, account: &Account) -> String {
        self.options.workdir.clone().unwrap_or(account.home.clone())
    }

    /// What each process gets. They are not among the sandbox's own, because a fork has another id.
    pub fn variables(&self) -> Vec<(String, String)> {
        vec![
            ("E2B_SANDBOX".into(), "true".into()),
            ("E2B_SANDBOX_ID".into(), self.name().to_string()),
            ("E2B_TEMPLATE_ID".into(), self.facts.template.clone()),
        ]
    }

    /// Gives the guest `user` and `sudo`, unless it has them.
    pub async fn set_up_account(&self) -> Answer<()> {
        let scripts = [("SET_UP", include_str!("../guest/set-up.sh")), ("SUDO", include_str!("../guest/sudo.sh"))];
        let script = Script {
            id: None,
            argv: ["/bin/sh", "-c", r#"eval "$SET_UP""#].map(String::from).into(),
            env: scripts.map(|(name, script)| (name.into(), script.into())).into(),
        };
        script.run_until_ready(&self.sandbox).await.map_err(|Failure { kind, message }| {
            kind.because(format!(
                "cannot add the account `user` ({message}); use an image with sh, mkdir, cp and chown"
            ))
        })
    }
}

impl Account {
    /// `~` and a relative path start at the home. A `..` is taken by its letter, as in E2B.
    pub fn resolve(&self, path: &str) -> Answer<String> {
        let from_home = match path.strip_prefix('~') {
            Some(rest) if rest.is_empty() || rest.starts_with('/') => rest.trim_start_matches('/'),
            Some(_) => return Err(Kind::Invalid.because(format!("{path:?} names another's home; give its whole path"))),
            None => path,
        };
        let mut whole = PathBuf::from("/");
        for part in Path::new(&self.home).join(from_home).components() {
            match part {
                Component::ParentDir => _ = whole.pop(),
                part => whole.push(part),
            }
        }
        Ok(whole.display().to_string())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_path_starts_at_the_home() {
        let account = Account { user: "u".into(), home: "/home/u".into() };
        for (path, whole) in
            [("", "/home/u"), ("~", "/home/u"), ("~/a", "/home/u/a"), ("./a/../b/", "/home/u/b"), ("/../x", "/x")]
        {
            assert_eq!(account.resolve(path).unwrap(), whole);
        }
        assert_eq!(account.resolve("~root/a").unwrap_err().kind, Kind::Invalid);
    }
}
