//! As much of a process's output as an agent can take in at once.

use std::ops::Range;

use berth_client::{
    Error, Offsets, ProcessEvent, ProcessId, ProcessInfo, ProcessState, Refusal, Result, Sandbox, Stream, View,
};
use serde_json::{Value, json};

/// For each stream.
pub const PAGE: u64 = 16 << 10;

/// What is shown of a stream that has more than a page.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Cut {
    Middle,
    End,
}

/// The length of `bytes` without a character that is cut short at their end.
pub fn whole_characters(bytes: &[u8]) -> usize {
    let rest = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    let is_cut_short = str::from_utf8(rest).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_cut_short { rest.len() } else { 0 }
}

struct Output<'a> {
    sandbox: &'a Sandbox,
    process: &'a ProcessInfo,
    stream: Stream,
}

/// Text, with the offsets of its bytes.
struct Piece {
    text: String,
    range: Range<u64>,
}

impl Output<'_> {
    fn written(&self) -> Offsets {
        Offsets { stdout: self.process.stdout_bytes, stderr: self.process.stderr_bytes }
    }

    /// Up to `most` bytes from `start`, or from the oldest that are kept.
    async fn read(&self, start: u64, most: u64) -> Result<Piece> {
        let end = self.written()[self.stream];
        let mut from = self.written();
        from[self.stream] = start;
        if start == end {
            return Ok(Piece { text: String::new(), range: end..end });
        }
        let mut process = loop {
            match self.sandbox.attach(&self.process.id, View::Follow { from: from.into(), input: false }).await {
                Err(Error::Refused(Refusal::OutputGone { stream, oldest })) if oldest > from[stream] => {
                    from[stream] = oldest
                }
                attached => break attached?,
            }
        };
        let start = from[self.stream];
        let wanted = end.saturating_sub(start).min(most) as usize;
        let mut bytes = Vec::new();
        while bytes.len() < wanted {
            match process.next().await? {
                ProcessEvent::Output(stream, data) if stream == self.stream => bytes.extend(data),
                ProcessEvent::Exited(_) | ProcessEvent::CaughtUp => break,
                _ => {}
            }
        }
        process.remote().detach();
        bytes.truncate(wanted);
        if start + (bytes.len() as u64) < end || self.process.state == ProcessState::Running {
            bytes.truncate(whole_characters(&bytes));
        }
        Ok(Piece { text: String::from_utf8_lossy(&bytes).into(), range: start..start + bytes.len() as u64 })
    }

    /// The text, and the offset of the first byte that it lacks.
    async fn show(&self, start: u64, cut: Cut) -> Result<(String, u64)> {
        let (stream, end) = (self.stream, self.written()[self.stream]);
        let has_middle = cut == Cut::Middle && end.saturating_sub(start) > PAGE;
        let head = self.read(start, if has_middle { PAGE / 2 } else { PAGE }).await?;
        let mut text = head.text;
        if head.range.start > start {
            text.insert_str(0, &format!("[bytes {start} to {} are no longer kept]\n", head.range.start));
        }
        let next = head.range.end;
        if has_middle && next < end {
            let tail = self.read(next.max(end - PAGE / 2), PAGE / 2).await?;
            // It may begin inside a character.
            let rest = tail.text.trim_start_matches(char::REPLACEMENT_CHARACTER);
            let how = format!("read_output with {stream}_offset={next} has them");
            text += &format!("\n[bytes {next} to {} are left out; {how}]\n{rest}", tail.range.start);
        }
        Ok((text, next))
    }
}

/// The process's state, and its output from these offsets.
pub async fn report(sandbox: &Sandbox, id: &ProcessId, from: Offsets, cut: Cut) -> Result<Value> {
    let process = sandbox.processes().await?.into_iter().find(|process| process.id == *id);
    let process = &process.ok_or_else(|| Refusal::NoSuchProcess(id.clone()))?;
    let mut report = json!({ "process": id, "state": process.state });
    if let Some(status) = process.status() {
        report["exit_code"] = status.code().into();
        report["timed_out"] = status.timed_out.into();
        report["oom_killed"] = status.oom_killed.into();
    }
    for stream in Stream::BOTH {
        let output = Output { sandbox, process, stream };
        let (text, next) = output.show(from[stream], cut).await?;
        report[stream.to_string()] = text.into();
        report[format!("{stream}_bytes")] = output.written()[stream].into();
        report[format!("next_{stream}_offset")] = next.into();
    }
    Ok(report)
}
