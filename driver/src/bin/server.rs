//! The `berth-server` program, to which `berth` hands the commands that are servers.

use std::process::ExitCode;

use anyhow::Result;
use berth::program;
use berth_api::ApiArgs;
use berth_api::server::{Port, SecondFront, Server, print_document};
use berth_cli::{FAILED, Invocation, Shape, notice, say, with_client};
use berth_client::Client;
use berth_mcp::McpArgs;
use berth_mcp::server::Recipe;
use berth_openshell::{ServeArgs, server};
use clap::{ArgMatches, FromArgMatches};

fn main() -> ExitCode {
    // SAFETY: nothing has run yet, so there is one thread.
    unsafe { berth_runtime::bulk::keep_freed_frames() };
    if cfg!(target_feature = "crt-static") {
        program::use_built_in_lookups();
    }
    match program::parse(&std::env::args_os().collect::<Vec<_>>()) {
        Invocation::Server(name, arguments) => with_client(program::host(), async |client| match name.as_str() {
            berth_api::COMMAND => api(client, &arguments).await,
            berth_mcp::COMMAND => mcp(client, &arguments).await,
            _ => serve(&client, ServeArgs::from_arg_matches(&arguments)?).await,
        }),
        Invocation::Own(_) => {
            notice("berth-server has only the servers; run this command with `berth`");
            ExitCode::from(FAILED)
        }
        Invocation::Exit(status) => status,
    }
}

/// Unlike a command's warnings, a server's have their time, and may come again.
fn log_warnings() {
    tracing_subscriber::fmt().with_writer(std::io::stderr).with_max_level(tracing::Level::WARN).init();
}

async fn api(client: Client, arguments: &ArgMatches) -> Result<u8> {
    log_warnings();
    let arguments = ApiArgs::from_arg_matches(arguments)?;
    if arguments.openapi {
        return print_document().map(|()| 0);
    }
    let server = Server::bind(client, &arguments)?;
    let e2b = match server.port() {
        Some(port) if arguments.e2b => Some(e2b(&server, port, arguments.e2b_domain.as_deref())?),
        _ => None,
    };
    server.run(e2b).await.map(|()| 0)
}

fn e2b(server: &Server, port: &Port, domain: Option<&str>) -> Result<SecondFront> {
    let front = berth_e2b::Front::new(server.gate(), port.key, domain, port.address.port())?;
    Ok(SecondFront {
        greeting: front.exports(&port.url)?,
        tls: front.tls(),
        join: Box::new(|api| berth_e2b::join(front, api)),
    })
}

async fn mcp(client: Client, arguments: &ArgMatches) -> Result<u8> {
    log_warnings();
    let shape = Shape::from_arg_matches(arguments)?;
    let pull = shape.pull();
    let recipe =
        Recipe { arguments: McpArgs::from_arg_matches(arguments)?, options: shape.options(&client, None)?, pull };
    berth_mcp::server::serve(client, recipe).await.map(|()| 0)
}

async fn serve(client: &Client, arguments: ServeArgs) -> Result<u8> {
    if let Some(folder) = arguments.install {
        let link = server::install(&client.settings().program, folder, arguments.force)?;
        let folder = link.parent().unwrap_or(&link);
        notice(format_args!(
            "set driver_dir = {folder:?} under [openshell.drivers.vm] if the gateway has a driver of its own"
        ));
        say(link.display())?;
    } else {
        server::serve(client, arguments).await?;
    }
    Ok(0)
}
