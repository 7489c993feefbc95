//! The steps of the smoke test. Each runs this very program, as a user would.

use std::path::Path;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use berth_client::{Client, Name, Options, Sandbox};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};

pub const STEPS: [&str; 9] = ["boot", "exec", "streams", "ssh", "forward", "copy", "reattach", "restart", "clean-up"];

/// The guest's own resolver listens here and speaks TCP, so the image needs no server.
const DNS_PORT: u16 = 53;

pub struct Trial<'a> {
    pub client: &'a Client,
    pub image: &'a berth_client::image::Source,
    pub name: Name,
    pub scratch: &'a Path,
    /// The sandbox ends with this, even if the test is killed.
    pub tether: Option<Sandbox>,
}

fn noise() -> Vec<u8> {
    (0..1_u32 << 20).map(|index| (index.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

impl Trial<'_> {
    fn spawn(&self, arguments: &[&str]) -> Result<Child> {
        let mut command = Command::new(&self.client.settings().program);
        command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        Ok(command.kill_on_drop(true).spawn()?)
    }

    /// Standard output and error, if the status is as expected.
    async fn run(&self, arguments: &[&str], input: &[u8], status: i32) -> Result<(Vec<u8>, Vec<u8>)> {
        let mut child = self.spawn(arguments)?;
        let mut stdin = child.stdin.take().context("no pipe")?;
        let (_, output) = tokio::join!(async move { stdin.write_all(input).await }, child.wait_with_output());
        let output = output?;
        let complaint = String::from_utf8_lossy(&output.stderr);
        ensure!(
            output.status.code() == Some(status),
            "`berth {}` ended with {}, not {status}: {}",
            arguments[0],
            output.status,
            complaint.trim()
        );
        Ok((output.stdout, output.stderr))
    }

    pub async fn step(&mut self, step: &str) -> Result<()> {
        let client = self.client;
        let name = &self.name.to_string();
        match step {
            "boot" => {
                let (store, source) = (client.images(), self.image.clone());
                let image =
                    tokio::task::spawn_blocking(move || store.get(&source, &berth_client::image::Silent)).await??;
                let options = Options {
                    name: Some(self.name.clone()),
                    network: berth_client::Network::none(),
                    tethered: true,
                    ..client.options()
                };
                self.tether = Some(client.create(&image, options).await?);
            }
            "exec" => {
                let streams = self.run(&["exec", name, "sh", "-c", "echo out; echo err >&2; exit 7"], b"", 7).await?;
                ensure!(streams == (b"out\n".into(), b"err\n".into()), "the streams were mixed up or lost");
            }
            "streams" => ensure!(
                self.run(&["exec", "-i", name, "cat"], &noise(), 0).await?.0 == noise(),
                "1 MiB through `cat` came back changed"
            ),
            "ssh" => ensure!(
                self.run(&["ssh", name, "echo in; exit 3"], b"", 3).await?.0 == b"in\n",
                "the command's output was lost"
            ),
            "forward" => self.forward(name).await?,
            "copy" => {
                let [there, back] = ["there", "back"].map(|file| self.scratch.join(file).display().to_string());
                std::fs::write(&there, noise())?;
                self.run(&["cp", &there, &format!("{name}:/smoke")], b"", 0).await?;
                self.run(&["cp", &format!("{name}:/smoke"), &back], b"", 0).await?;
                ensure!(std::fs::read(back)? == noise(), "the file came back changed");
            }
            "reattach" => {
                let mut first = self.spawn(&[
                    "exec",
                    "-i",
                    "--id",
                    "smoke",
                    name,
                    "sh",
                    "-c",
                    "echo one; read line; echo $line; exit 5",
                ])?;
                first.stdout.as_mut().context("no pipe")?.read_exact(&mut [0; 4]).await?;
                // Its input stays open until it is dead, so that it passes no end on.
                let _stdin = first.stdin.take();
                first.kill().await?;
                let rest = self.run(&["attach", "-i", "--from", "4", &format!("{name}/smoke")], b"two\n", 5).await?.0;
                ensure!(rest == b"two\n", "the output did not resume where it had stopped");
            }
            "restart" => {
                self.run(&["stop", name], b"", 0).await?;
                self.tether = Some(client.start(&self.name).await?);
                ensure!(
                    self.run(&["exec", name, "cat", "/smoke"], b"", 0).await?.0 == noise(),
                    "a file did not survive"
                );
            }
            _ => {
                self.run(&["rm", "-f", name], b"", 0).await?;
                ensure!(!client.names()?.contains(&self.name), "the sandbox's folder is still there");
            }
        }
        Ok(())
    }

    async fn forward(&self, name: &str) -> Result<()> {
        let mut forwarder = self.spawn(&["forward", name, &format!("0:{DNS_PORT}")])?;
        let address = BufReader::new(forwarder.stdout.as_mut().context("no pipe")?).lines().next_line().await?;
        let mut stream = tokio::net::TcpStream::connect(address.context("`berth forward` printed no address")?).await?;
        stream.write_all(b"\0\x25ok\x01\0\0\x01\0\0\0\0\0\0\x04host\x05berth\x08internal\0\0\x01\0\x01").await?;
        stream.shutdown().await?;
        let mut answer = Vec::new();
        stream.read_to_end(&mut answer).await?;
        ensure!(answer.get(2..4) == Some(b"ok"), "no answer came back through the forward");
        Ok(())
    }
}
