//! `berth doctor --report`: one file that tells how berth does on a host.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use berth_client::Client;

use crate::output::{FAILED, notice, say};

const ROUNDS: usize = 5;
/// The lines of /proc/cpuinfo that are kept.
const CPU_FIELDS: [&str; 8] =
    ["vendor_id", "cpu family", "model", "model name", "stepping", "microcode", "flags", "bugs"];
const HOST_FILES: [&str; 5] = [
    "/proc/sys/kernel/osrelease",
    "/sys/devices/system/cpu/online",
    "/sys/devices/system/clocksource/clocksource0/current_clocksource",
    "/sys/kernel/mm/transparent_hugepage/enabled",
    "/sys/module/kvm/parameters/nx_huge_pages",
];
const SHAPE: [&str; 6] = ["--net", "none", "--cpus", "1", "-m", "256M"];

/// Returns the exit status. The file is written whatever fails on the way.
pub fn write(client: &Client, path: &Path) -> Result<u8> {
    let mut file = File::create(path).with_context(|| format!("cannot write {}", path.display()))?;
    let program = &client.settings().program;
    let sections: [(&str, &dyn Fn() -> Result<String>); 4] = [
        ("host", &describe_host),
        ("doctor", &|| run(program, &["doctor"])),
        ("smoke", &|| run(program, &["smoke"])),
        ("benchmark", &|| measure(program)),
    ];
    let mut status = 0;
    for (title, section) in sections {
        notice(format_args!("writing the report's section {title}"));
        let text = section().unwrap_or_else(|error| {
            notice(format_args!("the section {title} has failed, and the report says why"));
            status = FAILED;
            format!("FAILED: {error:#}\n")
        });
        writeln!(file, "## {title}\n\n{text}").with_context(|| format!("cannot write {}", path.display()))?;
    }
    say(path.display())?;
    Ok(status)
}

fn describe_host() -> Result<String> {
    let mut text = format!("berth {}\n", env!("CARGO_PKG_VERSION"));
    for path in HOST_FILES {
        let value = fs::read_to_string(path).unwrap_or_else(|error| error.to_string());
        text += &format!("{path}: {}\n", value.trim());
    }
    let is_kept = |line: &&str| line.split_once(':').is_some_and(|(field, _)| CPU_FIELDS.contains(&field.trim()));
    let cpus = fs::read_to_string("/proc/cpuinfo")?;
    text.extend(cpus.lines().take_while(|line| !line.is_empty()).filter(is_kept).flat_map(|line| [line, "\n"]));
    Ok(text)
}

/// Returns what it has printed. A failure has that too.
fn run(program: &Path, arguments: &[&str]) -> Result<String> {
    let ran = Command::new(program).args(arguments).output()?;
    let text = String::from_utf8_lossy(&[ran.stdout, ran.stderr].concat()).into_owned();
    ensure!(ran.status.success(), "`berth {}` ended with {}\n{text}", arguments.join(" "), ran.status);
    Ok(text)
}

fn measure(program: &Path) -> Result<String> {
    let name = format!("report-{}", std::process::id());
    // If this command is killed, the sandbox removes itself.
    let lease = ["--name", &name, "--idle", "10m", "--on-expire", "remove"];
    run(program, &[&["create"][..], &SHAPE, &lease, &["builtin"]].concat())?;
    let rows = [
        ("run --cold", [&["run", "--cold"][..], &SHAPE, &["builtin", "true"]].concat()),
        ("run", [&["run"][..], &SHAPE, &["builtin", "true"]].concat()),
        ("exec", vec!["exec", &name, "true"]),
        ("64 MiB of output", vec!["exec", &name, "dd", "if=/dev/zero", "bs=64k", "count=1024"]),
    ];
    let table: Result<String> = rows.iter().map(|(title, arguments)| row(program, title, arguments)).collect();
    let stats = run(program, &["stats", &name]);
    run(program, &["rm", "-f", &name])?;
    let legend = format!("The median of {ROUNDS} whole commands, and their range, with {}:", SHAPE.join(" "));
    Ok(format!("{legend}\n\n{}\nThe sandbox that ran the last two:\n\n{}", table?, stats?))
}

fn row(program: &Path, title: &str, arguments: &[&str]) -> Result<String> {
    let once = |_| {
        let began = Instant::now();
        let ran = Command::new(program).args(arguments).stdout(Stdio::null()).output()?;
        ensure!(ran.status.success(), "{title}: {}", String::from_utf8_lossy(&ran.stderr));
        Ok(began.elapsed())
    };
    let mut times = (0..ROUNDS).map(once).collect::<Result<Vec<Duration>>>()?;
    times.sort();
    let [least, median, most] = [0, ROUNDS / 2, ROUNDS - 1].map(|rank| times[rank].as_secs_f64() * 1e3);
    Ok(format!("{title:18} {median:8.1} ms ({least:.1} to {most:.1})\n"))
}
