//! The tools' arguments. An agent reads each field's comment.

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Create {
    /// Letters, digits, '_', '.' and '-'. Random by default.
    pub name: Option<String>,
    /// Let it stay when this server ends.
    #[serde(default)]
    pub keep: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfSandbox {
    pub sandbox: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Run {
    pub sandbox: String,
    /// A script for /bin/sh.
    pub command: String,
    pub workdir: Option<String>,
    /// How long to wait for its end, 30 by default. After that it runs on.
    pub wait_seconds: Option<f64>,
    /// Kill it after this long. By default it has no limit.
    pub timeout_seconds: Option<f64>,
    /// Keep its standard input open, for send_input.
    #[serde(default)]
    pub stdin: bool,
    /// Give it a terminal, which also takes input.
    #[serde(default)]
    pub terminal: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadOutput {
    pub sandbox: String,
    pub process: String,
    /// The byte of its standard output to begin at.
    #[serde(default)]
    pub stdout_offset: u64,
    /// The byte of its standard error to begin at.
    #[serde(default)]
    pub stderr_offset: u64,
    /// How long to wait for its end first, 0 by default.
    pub wait_seconds: Option<f64>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct SendInput {
    pub sandbox: String,
    pub process: String,
    /// It is sent as it is, so end a line with a newline.
    #[serde(default)]
    pub text: String,
    /// End its input after this.
    #[serde(default)]
    pub close: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct OfProcess {
    pub sandbox: String,
    pub process: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ReadFile {
    pub sandbox: String,
    pub path: String,
    /// The byte to begin at.
    #[serde(default)]
    pub offset: u64,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct WriteFile {
    pub sandbox: String,
    pub path: String,
    pub content: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EditFile {
    pub sandbox: String,
    pub path: String,
    /// The exact text to replace. It must occur once, unless replace_all is set.
    pub old_text: String,
    pub new_text: String,
    #[serde(default)]
    pub replace_all: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ListFiles {
    pub sandbox: String,
    pub path: String,
    /// How many levels, 1 by default.
    pub depth: Option<std::num::NonZeroU32>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExposePort {
    pub sandbox: String,
    pub port: std::num::NonZeroU16,
}
