//! `berth mcp`.

use berth_client::image::Source;
use clap::Args;

pub const COMMAND: &str = "mcp";

#[derive(Debug, Clone, Args)]
pub struct McpArgs {
    /// The image of every sandbox
    #[arg(long, default_value = "python:3.12")]
    pub image: Source,
    /// Let every sandbox stay when the server ends
    #[arg(long)]
    pub keep: bool,
    /// The most sandboxes that its tools can have
    #[arg(long, value_name = "N", default_value_t = 8)]
    pub max_sandboxes: usize,
}

/// Without its options, which are [`McpArgs`] and those of a new sandbox.
pub fn command() -> clap::Command {
    clap::Command::new(COMMAND)
        .about("Give an AI agent sandboxes, as an MCP server on standard I/O")
        .after_help("Example:\n  berth mcp --image python:3.12 --allow pypi.org -v .:/work")
}
