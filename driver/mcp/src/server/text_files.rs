//! Reads and edits files as text.

use berth_client::{Code, Error, FileEntry, Files, Result};
use serde_json::{Value, json};

use super::excerpt::whole_characters;
use super::requests::EditFile;

const PAGE: u64 = 64 << 10;
const MAX_EDITED: u64 = 8 << 20;

/// Up to `most` bytes, and whether more follow.
async fn read(files: &Files, path: &str, offset: u64, most: u64) -> Result<(FileEntry, Vec<u8>, bool)> {
    let (entry, mut contents) = files.read(path, offset, Some(most + 1)).await?;
    let mut bytes = Vec::new();
    while bytes.len() as u64 <= most
        && let Some(piece) = contents.next_bytes().await?
    {
        bytes.extend(piece);
    }
    let has_more = bytes.len() as u64 > most;
    bytes.truncate(most as usize);
    Ok((entry, bytes, has_more))
}

pub async fn page(files: &Files, path: &str, offset: u64) -> Result<Value> {
    let (entry, bytes, has_more) = read(files, path, offset, PAGE).await?;
    let shown = if has_more { whole_characters(&bytes) } else { bytes.len() };
    let next_offset = has_more.then(|| offset.saturating_add(shown as u64));
    Ok(json!({ "content": String::from_utf8_lossy(&bytes[..shown]), "size": entry.size, "next_offset": next_offset }))
}

pub async fn edit(files: &Files, edit: &EditFile) -> Result<Value> {
    let path = &edit.path;
    let (_, bytes, has_more) = read(files, path, 0, MAX_EDITED).await?;
    if has_more {
        return Err(Error::new(Code::LimitReached, format!("{path} exceeds the limit of 8 MiB; edit it with run")));
    }
    let text =
        String::from_utf8(bytes).map_err(|_| Error::invalid(format!("{path} is not UTF-8; edit it with run")))?;
    let (edited, count) = replace(&text, edit)?;
    files.write(path, None, edited.as_bytes()).await?;
    Ok(json!({ "replaced": count }))
}

/// In a file whose lines all end with CRLF, a bare LF in either text stands for that.
fn replace(text: &str, edit: &EditFile) -> Result<(String, usize)> {
    let has_crlf = text.contains('\n') && text.matches('\n').count() == text.matches("\r\n").count();
    let fit = |part: &str| if has_crlf { part.replace("\r\n", "\n").replace('\n', "\r\n") } else { part.into() };
    let (old, new) = (fit(&edit.old_text), fit(&edit.new_text));
    match text.matches(&old).count() {
        _ if old.is_empty() => Err(Error::invalid("old_text is empty; give the text to replace")),
        0 => Err(Error::invalid("old_text is not in the file; read it, and copy the text exactly")),
        count @ 2.. if !edit.replace_all => {
            Err(Error::invalid(format!("old_text occurs {count} times; add the text around it, or set replace_all")))
        }
        count if count.saturating_mul(new.len()) > 4 * MAX_EDITED as usize => {
            Err(Error::new(Code::LimitReached, "the new text would exceed the limit of 32 MiB; edit it with run"))
        }
        count => Ok((text.replace(&old, &new), count)),
    }
}
