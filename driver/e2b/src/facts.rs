//! What E2B knows of a sandbox and berth does not. It is kept in the sandbox's labels.

use std::collections::BTreeMap;

use berth_client::OnExpire;
use serde::{Deserialize, Serialize};

use crate::error::{Answer, Kind};

pub type Labels = BTreeMap<String, String>;

/// A sandbox that has it is E2B's.
pub const TEMPLATE: &str = "e2b.template";
/// That of the default user, once that has been set up.
pub const HOME: &str = "e2b.home";
/// It is there until the sandbox's creation has been answered.
pub const UNFINISHED: &str = "e2b.unfinished";
const SETTINGS: &str = "e2b.settings";
const METADATA: &str = "e2b.metadata.";

#[derive(Debug, Clone)]
pub struct Facts {
    pub template: String,
    pub metadata: BTreeMap<String, String>,
    pub settings: Settings,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Settings {
    /// Commands and files need the access token.
    pub secure: bool,
    /// Ports need no token.
    pub public_traffic: bool,
    /// While it is paused, berth's own setting is never to remove it.
    pub on_timeout: OnExpire,
    /// If set, traffic resumes the sandbox for this many seconds.
    pub auto_resume: Option<u32>,
    pub mask_request_host: Option<String>,
    pub egress: Egress,
}

/// The rules as they were asked for.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Egress {
    pub internet: Option<bool>,
    pub allow: Vec<String>,
    pub deny: Vec<String>,
}

impl Settings {
    pub fn label(&self) -> (String, String) {
        (SETTINGS.into(), serde_json::to_string(self).expect("its keys are strings"))
    }
}

impl Facts {
    /// `None` for a sandbox that is not E2B's.
    pub fn read(labels: &Labels) -> Answer<Option<Self>> {
        let Some(template) = labels.get(TEMPLATE) else { return Ok(None) };
        let settings = serde_json::from_str(labels.get(SETTINGS).map_or("", String::as_str)).map_err(|error| {
            Kind::Internal.because(format!("a sandbox's label {SETTINGS} is damaged ({error}); use `berth rm` on it"))
        })?;
        let metadata =
            labels.iter().filter_map(|(key, value)| Some((key.strip_prefix(METADATA)?.into(), value.clone())));
        Ok(Some(Self { template: template.clone(), metadata: metadata.collect(), settings }))
    }

    /// In place of any that were there.
    pub fn write(&self, labels: &mut Labels) {
        labels.retain(|key, _| !key.starts_with(METADATA));
        labels.extend(self.metadata.iter().map(|(key, value)| (format!("{METADATA}{key}"), value.clone())));
        labels.extend([(TEMPLATE.into(), self.template.clone()), self.settings.label()]);
    }
}
