//! Tables for people, and JSON for scripts.

use anyhow::Result;
use berth_client::text::plain;
use berth_client::{
    ChangeKind, ChannelInfo, Client, FileChange, Happening, ProcessId, ProcessInfo, Sandbox, SandboxInfo, State,
};
use clap::Args;
use indicatif::HumanBytes;
use serde::Serialize;
use serde_json::{Value, json};

use crate::output::{json_text, say};
use crate::template::Template;

/// How a list is printed.
#[derive(Debug, Args)]
pub struct Style {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print only the names
    #[arg(short, long, conflicts_with_all = ["json", "format"])]
    quiet: bool,
    /// Print a template for each, such as '{{.Name}}' or '{{json .}}'
    #[arg(long, value_name = "TEMPLATE", conflicts_with = "json")]
    format: Option<Template>,
}

/// How one object is printed.
#[derive(Debug, Args)]
pub struct ObjectStyle {
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print a template, such as '{{.Field}}' or '{{json .}}'
    #[arg(short, long, value_name = "TEMPLATE", conflicts_with = "json")]
    format: Option<Template>,
}

impl Style {
    /// Each item has a `name`. `aliases` gives Docker's fields for a template.
    pub fn print<T: Serialize, const N: usize>(
        &self,
        items: &[T],
        header: [&str; N],
        row: impl Fn(&T) -> [String; N],
        aliases: impl Fn(&T) -> Value,
    ) -> Result<()> {
        let names = self.quiet.then(|| "{{.name}}".parse()).transpose()?;
        let Some(template) = self.format.as_ref().or(names.as_ref()) else {
            return list(items, self.json, header, row);
        };
        let lines = items.iter().map(|item| template.render(&serde_json::to_value(item)?, &aliases(item)));
        let lines = lines.collect::<Result<Vec<_>>>()?;
        if !template.is_table {
            return lines.iter().try_for_each(say);
        }
        table([template.header()].iter().chain(&lines).map(|line| line.split('\t').map(Into::into).collect::<Vec<_>>()))
    }
}

impl ObjectStyle {
    pub fn print(&self, value: &impl Serialize, aliases: &Value) -> Result<()> {
        match &self.format {
            Some(template) => say(template.render(&serde_json::to_value(value)?, aliases)?),
            None => object(value, self.json),
        }
    }
}

pub fn json(value: &impl Serialize, pretty: bool) -> Result<()> {
    say(json_text(value, pretty)?)
}

/// A value as JSON spells it, without quotes; `-` for nothing.
pub fn word(value: impl Serialize) -> String {
    match serde_json::to_value(value).unwrap_or_default() {
        Value::Null => "-".into(),
        Value::String(text) => text,
        other => other.to_string(),
    }
}

fn table(rows: impl Iterator<Item = impl AsRef<[String]>>) -> Result<()> {
    let rows: Vec<Vec<_>> = rows.map(|row| row.as_ref().iter().map(|cell| plain(cell)).collect()).collect();
    let width = |column: usize| rows.iter().filter_map(|row| row.get(column)).map(|cell| cell.chars().count()).max();
    let widths: Vec<_> = (0..).map_while(width).map(|width| width.min(256)).collect();
    rows.iter().try_for_each(|row| {
        say(row.iter().zip(&widths).map(|(cell, width)| format!("{cell:width$}  ")).collect::<String>().trim_end())
    })
}

pub fn list<T: Serialize, const N: usize>(
    items: &[T],
    as_json: bool,
    header: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Result<()> {
    if as_json { json(&items, true) } else { table([header.map(Into::into)].into_iter().chain(items.iter().map(row))) }
}

pub fn object(value: &impl Serialize, as_json: bool) -> Result<()> {
    fn rows(name: String, value: Value) -> Vec<[String; 2]> {
        match value {
            Value::Object(fields) => {
                fields.into_iter().flat_map(|(key, value)| rows(format!("{name}.{key}"), value)).collect()
            }
            Value::Number(number) if name.ends_with("_bytes") => {
                vec![[name[1..].into(), HumanBytes(number.as_u64().unwrap_or(0)).to_string()]]
            }
            other => vec![[name[1..].into(), word(other)]],
        }
    }
    if as_json { json(value, true) } else { table(rows(String::new(), serde_json::to_value(value)?).into_iter()) }
}

pub fn sandboxes(infos: &[SandboxInfo], style: &Style) -> Result<()> {
    let row = |info: &SandboxInfo| {
        let ports: Vec<_> = info.ports.iter().map(|port| format!("{}->{}", port.host, port.in_guest())).collect();
        [
            word(&info.name),
            word(info.state),
            info.image.clone(),
            word(info.engine),
            ports.join(","),
            info.reason.clone().unwrap_or_default(),
        ]
    };
    style.print(infos, ["NAME", "STATE", "IMAGE", "ENGINE", "PORTS", "REASON"], row, docker_fields)
}

fn docker_fields(info: &SandboxInfo) -> Value {
    json!({
        "ID": info.name,
        "Names": info.name,
        "Status": info.state,
        "Created": info.created_at,
        "Config": { "Image": info.image, "Labels": info.labels },
        "State": {
            "Status": info.state,
            "Running": matches!(info.state, State::Running | State::Paused),
            "Paused": info.state == State::Paused,
            "Pid": info.vmm_pid.unwrap_or(0),
        },
    })
}

pub async fn inspect(client: &Client, name: &berth_client::Name, style: &ObjectStyle) -> Result<()> {
    let info = client.info(name).await?;
    let mut aliases = docker_fields(&info);
    if style.format.is_some() && info.state.has_ended() {
        let main = client.open(name)?.process(&ProcessId::main()).await?;
        aliases["State"]["OOMKilled"] = main.as_ref().is_some_and(|main| main.oom_killed).into();
        // One that was lost with its VM has none.
        aliases["State"]["ExitCode"] = main.map_or(Some(0), |main| main.status().map(|status| status.code())).into();
    } else {
        aliases["State"]["OOMKilled"] = false.into();
        aliases["State"]["ExitCode"] = 0.into();
    }
    style.print(&info, &aliases)
}

pub fn ports(info: &SandboxInfo, guest_port: Option<berth_client::GuestPort>) -> Result<()> {
    let Some(wanted) = guest_port else {
        return info
            .ports
            .iter()
            .try_for_each(|port| say(format_args!("{}/{} -> {}", port.guest, port.transport, port.host)));
    };
    if !info.ports.iter().any(|port| port.in_guest() == wanted) {
        let name = &info.name;
        anyhow::bail!("sandbox {name} is {} and does not publish port {wanted}; see `berth update -p`", info.state);
    }
    info.ports.iter().filter(|port| port.in_guest() == wanted).try_for_each(|port| say(port.host))
}

pub async fn tasks(sandbox: &Sandbox, as_json: bool) -> Result<()> {
    list(&sandbox.tasks().await?, as_json, ["PID", "PPID", "USER", "TIME", "MEMORY", "PROCESS", "COMMAND"], |task| {
        [
            word(task.pid),
            word(task.parent_pid),
            task.user.clone(),
            format!("{:.1}s", task.cpu_millis as f64 / 1000.0),
            HumanBytes(task.memory_bytes).to_string(),
            word(&task.process) + if task.is_leftover { " (exited)" } else { "" },
            task.command.clone(),
        ]
    })
}

pub fn changes(changes: &[FileChange], as_json: bool) -> Result<()> {
    if as_json {
        let describe = |change: &FileChange| json!({ "kind": change.kind, "path": change.path.to_string_lossy() });
        return json(&changes.iter().map(describe).collect::<Vec<_>>(), true);
    }
    changes.iter().try_for_each(|change| {
        let letter = match change.kind {
            ChangeKind::Added => 'A',
            ChangeKind::Deleted => 'D',
            _ => 'C',
        };
        say(format_args!("{letter} {}", plain(&change.path.to_string_lossy())))
    })
}

pub fn outcome(process: &ProcessInfo) -> String {
    match process {
        ProcessInfo { timed_out: true, .. } => "timed out".into(),
        ProcessInfo { oom_killed: true, .. } => "out of memory".into(),
        ProcessInfo { exit_code: Some(code), .. } => format!("exited with {code}"),
        ProcessInfo { signal: Some(signal), .. } => format!("killed by signal {signal}"),
        _ => word(process.state),
    }
}

pub async fn processes(sandbox: &Sandbox, as_json: bool) -> Result<()> {
    list(&sandbox.processes().await?, as_json, ["ID", "PID", "STATE", "STDOUT", "STDERR", "COMMAND"], |process| {
        [
            word(&process.id),
            word(process.pid),
            outcome(process),
            word(process.stdout_bytes),
            word(process.stderr_bytes),
            process.command.join(" "),
        ]
    })
}

fn subject(channel: &ChannelInfo) -> String {
    let (process, parent) =
        (channel.process.as_ref().map(word), channel.parent.as_ref().map(|parent| format!("in {parent}")));
    let parts = [
        process,
        channel.name.clone(),
        channel.target.clone(),
        parent,
        channel.rule.as_ref().map(|rule| format!("[{rule}]")),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(" ")
}

fn reason(channel: &ChannelInfo) -> String {
    word(channel.reason) + &channel.detail.iter().map(|detail| format!(": {detail}")).collect::<String>()
}

pub async fn channels(sandbox: &Sandbox, all: bool, as_json: bool) -> Result<()> {
    list(
        &sandbox.channels(all).await?,
        as_json,
        ["ID", "KIND", "TO", "STATE", "IN", "OUT", "CLOSED AT", "BY", "REASON"],
        |channel| {
            let ChannelInfo { id, kind, state, bytes_in, bytes_out, closed_at, closed_by, .. } = channel;
            [
                word(id),
                word(kind),
                subject(channel),
                word(state),
                word(bytes_in),
                word(bytes_out),
                word(closed_at),
                word(closed_by),
                reason(channel),
            ]
        },
    )
}

pub async fn events(sandbox: &Sandbox, follow: bool, as_json: bool) -> Result<()> {
    let mut events = sandbox.events(follow).await?;
    while let Some(event) = events.next().await? {
        let name = |channel: &ChannelInfo| {
            format!("channel {} ({})", channel.id, format!("{} {}", word(channel.kind), subject(channel)).trim_end())
        };
        let line = match &event.what {
            Happening::Sandbox { generation, state, reason: None } => format!("generation {generation} is {state}"),
            Happening::Sandbox { generation, state, reason: Some(reason) } => {
                format!("generation {generation} is {state}: {reason}")
            }
            Happening::ChannelOpened(channel) => format!("{} opened", name(channel)),
            Happening::ChannelClosed(channel) => {
                let ChannelInfo { closed_by, bytes_in, bytes_out, .. } = channel;
                format!(
                    "{} closed by the {} after {bytes_in} bytes in and {bytes_out} out: {}",
                    name(channel),
                    word(closed_by),
                    reason(channel)
                )
            }
            Happening::ProcessEnded(process) => format!("process {}: {}", process.id, outcome(process)),
            Happening::OutOfMemory { process, kills, .. } => {
                let within = process.as_ref().map_or("an SSH session".into(), |id| format!("process {id}"));
                format!("out of memory: the kernel killed {kills} in {within}")
            }
        };
        if as_json { json(&event, false) } else { say(plain(&format!("{}  {line}", event.time))) }?;
    }
    Ok(())
}

pub fn images(client: &Client, style: &Style) -> Result<()> {
    let describe = |record: berth_client::image::Record| {
        let stored_at = std::time::UNIX_EPOCH + std::time::Duration::from_secs(record.stored_at.min(u32::MAX.into()));
        let stored_at = humantime::format_rfc3339_seconds(stored_at).to_string();
        serde_json::json!({ "name": record.name, "id": record.id, "size_bytes": record.size, "stored_at": stored_at })
    };
    let images: Vec<_> = client.images().list()?.into_iter().map(describe).collect();
    let size = |image: &Value| HumanBytes(image["size_bytes"].as_u64().unwrap_or(0)).to_string();
    let row = |image: &Value| {
        [word(&image["name"]), word(&image["id"])[7..19].into(), size(image), word(&image["stored_at"])]
    };
    let aliases = |image: &Value| {
        let name = word(&image["name"]);
        let (repository, tag) = name.rsplit_once(':').unwrap_or((&name, "<none>"));
        json!({ "Repository": repository, "Tag": tag, "Size": size(image), "CreatedAt": image["stored_at"] })
    };
    style.print(&images, ["NAME", "ID", "SIZE", "STORED"], row, aliases)
}

pub fn snapshots(client: &Client, as_json: bool) -> Result<()> {
    list(&client.snapshots()?, as_json, ["NAME", "SANDBOX", "IMAGE", "SIZE", "CREATED", "HOLDS"], |snapshot| {
        [
            word(&snapshot.name),
            word(&snapshot.sandbox),
            snapshot.image.clone(),
            HumanBytes(snapshot.size_bytes).to_string(),
            snapshot.created_at.clone(),
            if snapshot.disk_only { "disk" } else { "memory and disk" }.into(),
        ]
    })
}
