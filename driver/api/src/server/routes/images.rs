//! The image store.

use std::time::{Duration, Instant};

use async_stream::stream;
use axum::extract::State;
use axum::http::StatusCode;
use axum::response::Response;
use axum::{Extension, Json};
use berth_client::image::{self, Digest, Progress, Source};
use berth_client::{Code, Pull};
use parking_lot::Mutex;
use serde::Deserialize;
use tokio::sync::mpsc;
use utoipa::{IntoParams, ToSchema};

use crate::server::access::Caller;
use crate::server::error::{Answer, Failure};
use crate::server::extract::{Fields, Query, parse};
use crate::server::idempotency::Attempt;
use crate::server::state::Api;
use crate::server::streams::{self, JSON_LINES, KEEPALIVE};
use crate::server::wire::events::PullEvent;
use crate::server::wire::objects::{Image, all};

const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
const UNREAD_EVENTS: usize = 256;

/// Lists the stored images
#[utoipa::path(get, path = "/v1/images", responses((status = 200, description = "The images", body = Vec<Image>)))]
pub async fn list_images(State(api): State<Api>) -> Answer<Json<Vec<Image>>> {
    Ok(all(api.client.images().list()?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Named {
    /// An image's name or id.
    name: String,
}

/// Removes a stored image
#[utoipa::path(delete, path = "/v1/images", params(Named), responses((status = 204, description = "It is gone")))]
pub async fn remove_image(
    State(api): State<Api>,
    Query(Named { name }): Query<Named>,
    Extension(attempt): Extension<Attempt>,
) -> Answer<StatusCode> {
    attempt.begin()?;
    match api.client.images().remove(&name).map_err(Failure::from) {
        Err(failure) if !(attempt.was_begun && failure.0.code() == Code::NoSuchImage) => Err(failure),
        _ => Ok(StatusCode::NO_CONTENT),
    }
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PullRequest {
    #[schema(example = "builtin")]
    image: String,
}

struct Reporter {
    events: mpsc::Sender<PullEvent>,
    last: Mutex<Option<Instant>>,
}

impl Progress for Reporter {
    fn layer(&self, stage: &'static str, digest: &Digest, done: u64, total: u64) {
        let mut last = self.last.lock();
        let is_due = done == total || last.is_none_or(|last| last.elapsed() >= PROGRESS_INTERVAL);
        // A reader that is behind or gone misses some, and the pull goes on.
        if is_due && self.events.try_send(PullEvent::Progress { stage, layer: digest.to_string(), done, total }).is_ok()
        {
            *last = Some(Instant::now());
        }
    }
}

/// Pulls an image, whether or not it is stored. The pull goes on if its caller leaves
#[utoipa::path(post, path = "/v1/images/pull", request_body = PullRequest, responses((status = 200, description = "Events", body = PullEvent, content_type = JSON_LINES)))]
pub async fn pull_image(
    State(api): State<Api>,
    caller: Caller,
    Fields(request): Fields<PullRequest>,
) -> Answer<Response> {
    let source: Source = parse("image", &request.image)?;
    if caller.is_remote() {
        let (shared, source) = (api.clone(), source.clone());
        api.threads.run(async move || shared.permits.check_image(&shared.client, &source, Pull::Always)).await?;
    }
    let (events, mut progress) = mpsc::channel(UNREAD_EVENTS);
    let store = api.client.images();
    let pull = async move || -> berth_client::Result<image::Image> {
        Ok(store.pull(&source, &Reporter { events, last: Mutex::default() })?)
    };
    Ok(streams::json_lines(stream! {
        let mut pull = std::pin::pin!(api.threads.run(pull));
        let pulled = loop {
            tokio::select! {
                biased;
                Some(event) = progress.recv() => yield event,
                pulled = &mut pull => break pulled,
                () = tokio::time::sleep(KEEPALIVE) => yield PullEvent::Keepalive,
            }
        };
        yield match pulled {
            Ok(image) => PullEvent::Pulled { image: image.record.into() },
            Err(error) => PullEvent::Error((&error).into()),
        };
    }))
}
