//! Named volumes.

use axum::extract::State;
use axum::http::StatusCode;
use axum::{Extension, Json};
use berth_client::Name;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::server::error::Answer;
use crate::server::extract::{Fields, Segment};
use crate::server::idempotency::Attempt;
use crate::server::state::Api;
use crate::server::wire::objects::{Volume, all};
use crate::server::wire::options::{Size, bytes};

/// Lists the volumes
#[utoipa::path(get, path = "/v1/volumes", responses((status = 200, description = "The volumes", body = Vec<Volume>)))]
pub async fn list_volumes(State(api): State<Api>) -> Answer<Json<Vec<Volume>>> {
    Ok(all(api.client.volumes()?))
}

/// Describes a volume
#[utoipa::path(get, path = "/v1/volumes/{volume}", responses((status = 200, description = "The volume", body = Volume)))]
pub async fn get_volume(State(api): State<Api>, Segment(name): Segment<Name>) -> Answer<Json<Volume>> {
    Ok(Json(api.client.volume(&name)?.into()))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewVolume {
    size: Option<Size>,
}

/// Makes a volume, of 10G by default, unless it is there
#[utoipa::path(put, path = "/v1/volumes/{volume}", request_body = Option<NewVolume>, responses((status = 200, description = "The volume", body = Volume)))]
pub async fn create_volume(
    State(api): State<Api>,
    Segment(name): Segment<Name>,
    Fields(new): Fields<NewVolume>,
) -> Answer<Json<Volume>> {
    api.client.create_volume(&name, bytes(&new.size)?).await?;
    Ok(Json(api.client.volume(&name)?.into()))
}

/// Removes a volume that no sandbox has among its mounts
#[utoipa::path(delete, path = "/v1/volumes/{volume}", responses((status = 204, description = "It is gone")))]
pub async fn remove_volume(
    State(api): State<Api>,
    Segment(name): Segment<Name>,
    Extension(attempt): Extension<Attempt>,
) -> Answer<StatusCode> {
    if attempt.begin_removal(api.client.home().volumes().open(&name))?.is_some() {
        api.client.remove_volume(&name)?;
    }
    Ok(StatusCode::NO_CONTENT)
}
