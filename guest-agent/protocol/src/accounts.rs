//! What `USER[:GROUP]` means, given the text of an image's account files. The rules are Docker's.

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct User {
    /// Absent for a number that the image does not list.
    pub name: Option<String>,
    pub uid: u32,
    pub gid: u32,
    pub groups: Vec<u32>,
    pub home: String,
    pub shell: String,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Unknown {
    #[error("there is no user {0:?} in the image's /etc/passwd; name another with --user, or give a number")]
    User(String),
    #[error("there is no group {0:?} in the image's /etc/group; name another, or give a number")]
    Group(String),
}

/// The lines of an account file: name, number, and the fields after that.
pub fn entries(text: &str) -> impl Iterator<Item = (&str, u32, Vec<&str>)> {
    text.lines().filter_map(|line| {
        let mut fields = line.trim().split(':');
        Some((fields.next()?, number(fields.nth(1)?)?, fields.collect()))
    })
}

/// To the kernel, the largest number means "leave the id as it is".
fn number(text: &str) -> Option<u32> {
    text.parse().ok().filter(|id| *id != u32::MAX)
}

pub fn find(spec: &str, passwd: &str, groups: &str) -> Result<User, Unknown> {
    let (user, group) = spec.split_once(':').unwrap_or((spec, ""));
    let user = if user.is_empty() { "0" } else { user };
    let entry = entries(passwd).find(|(name, uid, _)| number(user).map_or(*name == user, |wanted| wanted == *uid));
    let uid = entry.as_ref().map(|(_, uid, _)| *uid).or(number(user)).or((user == "root").then_some(0));
    let uid = uid.ok_or_else(|| Unknown::User(user.into()))?;
    let field =
        |index| entry.as_ref().and_then(|(.., rest)| rest.get(index).copied()).filter(|text: &&str| !text.is_empty());
    let name = entry.as_ref().map(|(name, ..)| *name);
    let (gid, extra) = if group.is_empty() {
        let lists_user =
            |rest: &[&str]| rest.first().is_some_and(|members| members.split(',').any(|member| Some(member) == name));
        (
            field(0).and_then(number).unwrap_or(0),
            entries(groups).filter(|(.., rest)| lists_user(rest)).map(|(_, gid, _)| gid).collect(),
        )
    } else {
        let named = || entries(groups).find(|(name, ..)| *name == group).map(|(_, gid, _)| gid);
        (number(group).or_else(named).ok_or_else(|| Unknown::Group(group.into()))?, Vec::new())
    };
    Ok(User {
        name: name.map(Into::into),
        uid,
        gid,
        groups: [gid].into_iter().chain(extra.into_iter().filter(|extra| *extra != gid)).collect(),
        home: field(2).unwrap_or("/").into(),
        shell: field(3).unwrap_or("/bin/sh").into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(spec: &str) -> Result<(u32, u32, Vec<u32>), Unknown> {
        let user =
            find(spec, "root:x:0:0::/root:\r\napp:x:1000:1001::/home/app:/bin/sh\r\n", "audio:x:29:app,bob\r\n")?;
        Ok((user.uid, user.gid, user.groups))
    }

    #[test]
    fn users_and_groups_resolve_as_in_docker() {
        assert_eq!(ids("app"), Ok((1000, 1001, vec![1001, 29])));
        assert_eq!(ids("1000:audio"), Ok((1000, 29, vec![29])));
        assert_eq!(ids("65532"), Ok((65532, 0, vec![0])));
        assert_eq!(ids("app:staff"), Err(Unknown::Group("staff".into())));
    }

    #[test]
    fn an_unknown_user_is_never_root() {
        assert_eq!(ids("ghost"), Err(Unknown::User("ghost".into())));
        assert!(ids("4294967295").is_err());
    }
}
