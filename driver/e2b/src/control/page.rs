//! One page of a list.

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use serde::Deserialize;
use serde_json::Value;

use crate::error::{Answer, Kind};

const DEFAULT_LIMIT: usize = 100;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Asc,
    #[default]
    Desc,
}

pub struct Item {
    /// Its time and then its name. A page's token is that of its last item, so nothing shifts when others go.
    key: String,
    object: Value,
}

impl Item {
    pub fn new(created_at: &str, name: &impl std::fmt::Display, object: Value) -> Self {
        Self { key: format!("{created_at} {name}"), object }
    }
}

pub fn respond(mut items: Vec<Item>, order: Order, limit: Option<usize>, token: Option<&str>) -> Answer<Response> {
    let limit = limit.unwrap_or(DEFAULT_LIMIT);
    if limit == 0 {
        return Err(Kind::Invalid.because("a page has at least one item; raise `limit`"));
    }
    items.sort_by(|a, b| if order == Order::Asc { a.key.cmp(&b.key) } else { b.key.cmp(&a.key) });
    if let Some(token) = token.filter(|token| !token.is_empty()) {
        let last = hex::decode(token).ok().and_then(|bytes| String::from_utf8(bytes).ok());
        let last =
            last.ok_or_else(|| Kind::Invalid.because("that `nextToken` is none of this server's; start over"))?;
        items.retain(|item| if order == Order::Asc { item.key > last } else { item.key < last });
    }
    let next = (items.len() > limit).then(|| ("x-next-token", hex::encode(&items[limit - 1].key)));
    let objects: Vec<Value> = items.into_iter().take(limit).map(|item| item.object).collect();
    Ok((AppendHeaders(next), Json(objects)).into_response())
}
