//! The program that containerd runs for the runtime `io.containerd.berth.v2`.

use std::process::ExitCode;

use berth_cli::with_client;
use berth_client::Settings;

fn main() -> ExitCode {
    with_client(berth::program::host(), async |client| {
        // containerd's PATH need not lead to this installation.
        let program = std::env::current_exe()?.with_file_name("berth");
        let settings = Settings { program, ..client.settings().clone() };
        berth_shim::run(client.with_settings(settings)).await.map(|()| 0)
    })
}
