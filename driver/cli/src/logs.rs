//! `logs`.

use std::collections::VecDeque;
use std::io;
use std::str::FromStr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use berth_client::{Client, Offsets, PerStream, Position, ProcessEvent, ProcessInfo, Sandbox, Stream, Times, View};
use clap::Args;

use crate::attach::{self, Outputs};
use crate::output::say_plain;
use crate::target::Target;

#[derive(Debug, Args)]
pub struct LogsArgs {
    /// Go on until it exits
    #[arg(short, long)]
    follow: bool,
    /// Begin with the last lines
    #[arg(short = 'n', long, value_name = "N|all", allow_negative_numbers = true)]
    tail: Option<Tail>,
    /// Begin at a time: 10m ago, 2030-01-02T15:04:05Z, or seconds since 1970
    #[arg(long, value_name = "TIME", value_parser = moment)]
    since: Option<SystemTime>,
    /// Begin each line with the time at which the host got it
    #[arg(short, long)]
    timestamps: bool,
    /// Print the guest kernel's log instead
    #[arg(long, conflicts_with_all = ["follow", "since", "timestamps"])]
    console: bool,
    /// Print the log of the sandbox's keeper and vmm instead
    #[arg(long, conflicts_with_all = ["follow", "since", "timestamps", "console"])]
    keeper: bool,
    #[arg(value_name = "S[/ID]")]
    process: Target,
}

/// `None` for all.
#[derive(Debug, Clone, Copy)]
struct Tail(Option<usize>);

impl FromStr for Tail {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.parse::<i64>() {
            Ok(count) => Ok(Self(count.try_into().ok())),
            Err(_) if text.eq_ignore_ascii_case("all") => Ok(Self(None)),
            Err(_) => Err("write a number of lines, or all"),
        }
    }
}

fn moment(text: &str) -> Result<SystemTime, &'static str> {
    let since_epoch = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let ago = || SystemTime::now().checked_sub(humantime::parse_duration(text).ok()?);
    let dated = || text.parse::<jiff::Timestamp>().ok().map(SystemTime::from);
    let local = || {
        let time = text.parse::<jiff::civil::DateTime>().ok()?.to_zoned(jiff::tz::TimeZone::system()).ok()?;
        Some(SystemTime::from(time))
    };
    let moment = since_epoch.and_then(|time| SystemTime::UNIX_EPOCH.checked_add(time)).or_else(ago);
    moment.or_else(dated).or_else(local).ok_or("write a time such as 10m, 2030-01-02T15:04:05Z or 1893596645")
}

pub async fn run(client: &Client, arguments: LogsArgs) -> Result<()> {
    let LogsArgs { follow, tail, since, timestamps, console, keeper, process: target } = arguments;
    let tail = tail.and_then(|Tail(count)| count);
    let sandbox = client.open(&target.sandbox)?;
    if keeper && !target.id.is_main() {
        bail!("the keeper's log is of the whole sandbox; run `berth logs --keeper {}`", target.sandbox);
    }
    if console || keeper {
        let log = if console { sandbox.console().await? } else { sandbox.keeper_log()? };
        return say_plain(log.lines().skip(tail.map_or(0, |tail| log.lines().count().saturating_sub(tail))));
    }
    let view = if follow { View::Follow { from: Position::Oldest, input: false } } else { View::Kept };
    if tail.is_none() && since.is_none() && !timestamps {
        return attach::watch(&sandbox, &target, view).await;
    }

    let from = match tail {
        Some(count) => start_of_tail(&sandbox, &target, count).await?,
        None => Offsets::default(),
    };
    let has_written =
        |process: &ProcessInfo| process.id == target.id && process.stdout_bytes.max(process.stderr_bytes) > 0;
    let needs_times = (since.is_some() || timestamps) && sandbox.processes().await?.iter().any(has_written);
    let times = sandbox.output_times(&target.id)?;
    if needs_times && times.is_empty() {
        bail!(
            "only output that the host has recorded has times; start the process with -d, or leave -t and --since out"
        );
    }
    let mut printer =
        Printer { from, since, timestamps, times, lines: PerStream::default(), outputs: Outputs::default() };
    let mut process = if tail.is_some() {
        sandbox.attach(&target.id, view).await?
    } else {
        attach::open(&sandbox, &target, view).await?
    };
    loop {
        match process.next().await? {
            ProcessEvent::Output(stream, data) => {
                printer.print(stream, process.offsets()[stream] - data.len() as u64, &data)?
            }
            ProcessEvent::OutputEnd(_) => {}
            ProcessEvent::Exited(_) => return Ok(()),
            ProcessEvent::CaughtUp => return attach::tell_if_lost(&sandbox, &target).await,
        }
    }
}

/// Where the last `count` lines of both streams together begin.
async fn start_of_tail(sandbox: &Sandbox, target: &Target, count: usize) -> Result<Offsets> {
    let mut process = sandbox.attach(&target.id, View::Kept).await?;
    let mut starts = PerStream::<VecDeque<u64>>::default();
    let mut is_inside_line = PerStream::<bool>::default();
    loop {
        let (stream, data) = match process.next().await? {
            ProcessEvent::Output(stream, data) => (stream, data),
            ProcessEvent::OutputEnd(_) => continue,
            ProcessEvent::Exited(_) | ProcessEvent::CaughtUp => break,
        };
        let mut offset = process.offsets()[stream] - data.len() as u64;
        for piece in data.split_inclusive(|byte| *byte == b'\n') {
            if !is_inside_line[stream] {
                starts[stream].push_back(offset);
            }
            if starts[stream].len() > count {
                starts[stream].pop_front();
            }
            is_inside_line[stream] = !piece.ends_with(b"\n");
            offset += piece.len() as u64;
        }
    }
    let (times, now) = (sandbox.output_times(&target.id)?, SystemTime::now());
    let lines = Stream::BOTH.into_iter().flat_map(|stream| starts[stream].iter().map(move |offset| (stream, *offset)));
    let mut lines: Vec<_> = lines.collect();
    lines.sort_by_key(|(stream, offset)| times.of(*stream, *offset).unwrap_or(now));
    let mut from = process.offsets();
    for (stream, offset) in lines.into_iter().rev().take(count) {
        from[stream] = from[stream].min(offset);
    }
    Ok(from)
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
enum Line {
    #[default]
    NotBegun,
    Shown,
    Skipped,
}

struct Printer {
    from: Offsets,
    since: Option<SystemTime>,
    timestamps: bool,
    times: Times,
    lines: PerStream<Line>,
    outputs: Outputs,
}

impl Printer {
    fn print(&mut self, stream: Stream, mut offset: u64, data: &[u8]) -> Result<()> {
        let now = SystemTime::now();
        let skipped = self.from[stream].saturating_sub(offset).min(data.len() as u64);
        offset += skipped;
        let mut text = Vec::new();
        for piece in data[skipped as usize..].split_inclusive(|byte| *byte == b'\n') {
            if self.lines[stream] == Line::NotBegun {
                // What the host did not have when this began is arriving now.
                let time = self.times.of(stream, offset).unwrap_or(now);
                self.lines[stream] =
                    if self.since.is_some_and(|since| time < since) { Line::Skipped } else { Line::Shown };
                if self.timestamps && self.lines[stream] == Line::Shown {
                    text.extend(format!("{} ", humantime::format_rfc3339_nanos(time)).bytes());
                }
            }
            if self.lines[stream] == Line::Shown {
                text.extend(piece);
            }
            if piece.ends_with(b"\n") {
                self.lines[stream] = Line::NotBegun;
            }
            offset += piece.len() as u64;
        }
        self.outputs.write(stream, &text).map_err(io::Error::from).with_context(|| format!("cannot write {stream}"))
    }
}
