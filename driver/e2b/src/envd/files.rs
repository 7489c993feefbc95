//! Calls about files. As in E2B they have root's rights: the user gives only the home, and the owner of what is made.

use berth_client::{Code, FileEntry, FileKind, Files};
use serde::Deserialize;
use serde_json::{Value, json};

use super::entries;
use super::rpc::Call;
use crate::account::Account;
use crate::error::{Answer, Kind};
use crate::hosted::Hosted;

pub async fn files_of(hosted: &Hosted, account: &Account) -> Answer<Files> {
    Ok(hosted.roots_files().await?.giving_to(account.user.clone()))
}

/// The files, and the whole of `path`.
pub async fn locate(hosted: &Hosted, call: &Call, path: &str) -> Answer<(Files, String)> {
    let account = hosted.account(call.user.as_deref()).await?;
    Ok((files_of(hosted, &account).await?, account.resolve(path)?))
}

pub async fn stat_if_present(files: &Files, path: &str) -> Answer<Option<FileEntry>> {
    match files.stat(path).await {
        // The second is for a file where the path has a folder.
        Err(error) if matches!(error.code(), Code::NoSuchFile | Code::WrongFileType) => Ok(None),
        entry => Ok(Some(entry?)),
    }
}

fn with_entry(entry: &FileEntry) -> Value {
    json!({"entry": entries::object(entry)})
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Place {
    path: String,
}

pub async fn stat(hosted: &Hosted, call: &Call, place: Place) -> Answer<Value> {
    let (files, path) = locate(hosted, call, &place.path).await?;
    let entry = stat_if_present(&files, &path).await?;
    Ok(with_entry(&entry.ok_or_else(|| Kind::NotFound.because(format!("there is no file {path}; check the path")))?))
}

pub async fn make_folder(hosted: &Hosted, call: &Call, place: Place) -> Answer<Value> {
    let (files, path) = locate(hosted, call, &place.path).await?;
    if stat_if_present(&files, &path).await?.is_some_and(|entry| entries::kind(&entry) == FileKind::Folder) {
        return Err(Kind::Exists.because(format!("the folder {path} is there already")));
    }
    Ok(with_entry(&files.make_folder(&path, None).await?))
}

pub async fn remove(hosted: &Hosted, call: &Call, place: Place) -> Answer<Value> {
    // It would stand for the home.
    if place.path.is_empty() {
        return Err(Kind::Invalid.because("the path is empty; name what is to be removed"));
    }
    let (files, path) = locate(hosted, call, &place.path).await?;
    match files.remove(&path, true).await {
        Err(error) if error.code() != Code::NoSuchFile => Err(error.into()),
        _ => Ok(json!({})),
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Move {
    source: String,
    destination: String,
}

pub async fn rename(hosted: &Hosted, call: &Call, request: Move) -> Answer<Value> {
    let account = hosted.account(call.user.as_deref()).await?;
    let (source, destination) = (account.resolve(&request.source)?, account.resolve(&request.destination)?);
    Ok(with_entry(&files_of(hosted, &account).await?.rename(&source, &destination).await?))
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct List {
    path: String,
    depth: u32,
}

pub async fn list(hosted: &Hosted, call: &Call, request: List) -> Answer<Value> {
    let (files, path) = locate(hosted, call, &request.path).await?;
    let entries: Vec<Value> = files.list(&path, request.depth.max(1)).await?.iter().map(entries::object).collect();
    Ok(json!({"entries": entries}))
}
