//! The Linux processes of the workload, as `/proc` has them.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

use berth_protocol::{TaskReport, accounts::entries, clip};
use nix::errno::Errno;

use crate::files::read_text;

const MAX_COMMAND: usize = 300;
const MAX_USER: usize = 32;
const PAGE: u64 = 4096;
const MILLIS_PER_TICK: u64 = 10;
// Fields of /proc/PID/stat, as proc(5) counts them.
const STATE: usize = 3;
const PARENT: usize = 4;
const USER_TICKS: usize = 14;
const SYSTEM_TICKS: usize = 15;
const RESIDENT_PAGES: usize = 24;

pub struct Task {
    /// The name of the one below `work` that it is in.
    pub cgroup: String,
    pub report: TaskReport,
}

/// Each pid under `work`, with its cgroup. One that ends meanwhile is left out.
fn members() -> io::Result<Vec<(u32, String)>> {
    let mut members = Vec::new();
    for entry in fs::read_dir("/proc")? {
        let Some(pid) = entry?.file_name().to_str().and_then(|name| name.parse().ok()) else { continue };
        let Ok(line) = fs::read_to_string(format!("/proc/{pid}/cgroup")) else { continue };
        if let Some(path) = line.trim_end().strip_prefix("0::/work/") {
            members.push((pid, path.split('/').next().unwrap_or(path).into()));
        }
    }
    Ok(members)
}

pub fn list(most: usize) -> io::Result<Vec<Task>> {
    let passwd = read_text("/etc/passwd");
    let task = |(pid, cgroup)| Some(Task { cgroup, report: describe(pid, &passwd)? });
    Ok(members()?.into_iter().filter_map(task).take(most).collect())
}

/// `None` if it has ended.
fn describe(pid: u32, passwd: &str) -> Option<TaskReport> {
    let stat = String::from_utf8_lossy(&fs::read(format!("/proc/{pid}/stat")).ok()?).into_owned();
    // The program's name is in brackets, and may hold anything.
    let (name, fields) = stat.split_once('(')?.1.rsplit_once(") ")?;
    let field = |number: usize| fields.split(' ').nth(number - STATE)?.parse::<u64>().ok();
    if fields.starts_with('Z') {
        return None;
    }
    let mut arguments = Vec::new();
    File::open(format!("/proc/{pid}/cmdline")).ok()?.take(MAX_COMMAND as u64).read_to_end(&mut arguments).ok()?;
    let command = String::from_utf8_lossy(&arguments).replace('\0', " ");
    let uid = fs::metadata(format!("/proc/{pid}")).ok()?.uid();
    let user = entries(passwd).find(|entry| entry.1 == uid).map(|entry| clip(entry.0, MAX_USER).to_owned());
    Some(TaskReport {
        pid,
        parent_pid: field(PARENT)? as u32,
        user: user.unwrap_or(uid.to_string()),
        cpu_millis: (field(USER_TICKS)? + field(SYSTEM_TICKS)?) * MILLIS_PER_TICK,
        memory_bytes: field(RESIDENT_PAGES)? * PAGE,
        command: if command.is_empty() { format!("[{name}]") } else { clip(command.trim_end(), MAX_COMMAND).into() },
        process: None,
        is_leftover: false,
    })
}

pub fn signal(cgroup: &str, signal: i32) -> io::Result<()> {
    for (pid, _) in members()?.into_iter().filter(|member| member.1 == cgroup) {
        // SAFETY: the call takes no pointer. nix has no name for real-time signals.
        match Errno::result(unsafe { libc::kill(pid as i32, signal) }) {
            Ok(_) | Err(Errno::ESRCH) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}
