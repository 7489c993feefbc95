//! What a template's id stands for.

use berth_client::image::Source;
use berth_client::{Client, Name, Pull, Spec};
use berth_serving::Permits;

use crate::error::{Answer, Kind};

pub const BASE: &str = "base";
/// It has what E2B's own has: bash, Python, git, curl and a compiler.
const BASE_IMAGE: &str = "python:3.11";
const INTERPRETER: &str = "code-interpreter-v1";

pub enum Template {
    Image { source: Source, pull: Pull },
    Snapshot(Box<Saved>),
}

pub struct Saved {
    pub name: Name,
    pub spec: Spec,
    pub disk_only: bool,
}

/// E2B's names end in a tag, which is `default` unless one was chosen.
pub fn find_snapshot(client: &Client, id: &str) -> Answer<Option<Saved>> {
    let snapshots = client.home().snapshots();
    let Ok(name) = id.strip_suffix(":default").unwrap_or(id).parse::<Name>() else { return Ok(None) };
    if !snapshots.exists(&name)? {
        return Ok(None);
    }
    let description = snapshots.open(&name)?.description()?;
    Ok(description.map(|saved| Saved { name, spec: saved.spec, disk_only: saved.disk_only }))
}

/// Whether a template that the operator provides has this name, or leads to it.
pub fn is_operators_name(client: &Client, name: &str) -> bool {
    let mut aliases = client.settings().e2b_templates.iter();
    [BASE, INTERPRETER].contains(&name) || aliases.any(|(alias, target)| alias == name || target == name)
}

/// An alias comes first, then a snapshot, and then an image. It blocks.
pub fn find(client: &Client, permits: &Permits, id: &str) -> Answer<Template> {
    let alias = client.settings().e2b_templates.get(id);
    let target = alias.map_or(id, String::as_str);
    if let Some(saved) = find_snapshot(client, target)? {
        return Ok(Template::Snapshot(Box::new(saved)));
    }
    let is_operators = alias.is_some() || id == BASE;
    let image = if target == BASE { BASE_IMAGE } else { target };
    let source = image.parse().map_err(|error| Kind::Invalid.because(format!("the template {id:?}: {error}")))?;
    if target == INTERPRETER && client.images().find(&source)?.is_none() {
        return Err(Kind::NotFound.because(format!(
            "there is no image {INTERPRETER} yet; run berth's images/code-interpreter/build, or give it an alias in \
             the setting e2b_templates"
        )));
    }
    let pull = if is_operators { Pull::Missing } else { permits.check_image(client, &source, Pull::Missing)? };
    Ok(Template::Image { source, pull })
}
