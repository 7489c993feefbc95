//! Describes one sandbox, or those that match a filter.

use axum::Json;
use axum::response::{IntoResponse, Response};
use berth_client::SandboxInfo;
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::json;
use tracing::warn;

use super::describe;
use super::page::{self, Item, Order};
use crate::error::{Answer, Kind};
use crate::facts::Facts;
use crate::front::Front;
use crate::hosted::{Hosted, past_deadline};
use crate::request::unescape;

pub async fn get(front: &Front, hosted: &Hosted) -> Answer<Response> {
    let mut detail = describe::detail(front, &hosted.info(front.client()).await?, &hosted.facts);
    detail["envdAccessToken"] = json!(front.access_token(hosted.sandbox.id()));
    Ok(Json(detail).into_response())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Query {
    #[serde(default)]
    metadata: String,
    #[serde(default)]
    state: Vec<String>,
    template: Option<String>,
    started_after: Option<String>,
    #[serde(default)]
    order: Order,
    limit: Option<usize>,
    next_token: Option<String>,
}

struct Filter {
    metadata: Vec<(String, String)>,
    states: Vec<String>,
    template: Option<String>,
    started_after: Option<Timestamp>,
}

impl Query {
    fn filter(&self) -> Answer<Filter> {
        let wrong = |name: &str, remedy: &str| Kind::Invalid.because(format!("cannot read `{name}`; write {remedy}"));
        let pairs: Vec<(String, String)> =
            serde_html_form::from_str(&self.metadata).map_err(|_| wrong("metadata", "KEY=VALUE&KEY=VALUE"))?;
        let states: Vec<String> =
            self.state.iter().flat_map(|list| list.split_terminator(',')).map(Into::into).collect();
        if states.iter().any(|state| state != "running" && state != "paused") {
            return Err(wrong("state", "running, paused, or both"));
        }
        let started_after = self.started_after.as_deref().map(str::parse).transpose();
        Ok(Filter {
            // The SDKs escape each key and value once more.
            metadata: pairs.iter().map(|(key, value)| (unescape(key), unescape(value))).collect(),
            states,
            template: self.template.clone(),
            started_after: started_after.map_err(|_| wrong("startedAfter", "a time such as 2026-01-31T12:00:00Z"))?,
        })
    }
}

impl Filter {
    /// `None` if it is not E2B's, or does not match.
    async fn item(&self, front: &Front, info: SandboxInfo) -> Answer<Option<Item>> {
        let Some(facts) = Facts::read(&info.labels)? else { return Ok(None) };
        let is_late_enough = |after| info.created_at.parse().is_ok_and(|started: Timestamp| started >= after);
        let matches = self.metadata.iter().all(|(key, value)| facts.metadata.get(key) == Some(value))
            && self.template.as_ref().is_none_or(|template| *template == facts.template)
            && self.started_after.is_none_or(is_late_enough);
        if !matches {
            return Ok(None);
        }
        let info = past_deadline(front.client(), info).await?;
        let has_state = self.states.is_empty() || self.states.iter().any(|state| state == describe::state(&info));
        Ok(has_state.then(|| Item::new(&info.created_at, &info.name, describe::detail(front, &info, &facts))))
    }
}

pub async fn list(front: &Front, query: Query) -> Answer<Response> {
    let filter = query.filter()?;
    let mut items = Vec::new();
    for info in front.client().list().await? {
        match async { filter.item(front, info?).await }.await {
            Ok(item) => items.extend(item),
            Err(failure) if failure.kind == Kind::Gone => {}
            Err(failure) => warn!("left a sandbox out of a list: {}", failure.message),
        }
    }
    page::respond(items, query.order, query.limit, query.next_token.as_deref())
}
