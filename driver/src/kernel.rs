//! The guest kernel: where it is, and how `berth setup` builds it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use berth_image::Digest;

use crate::error::{Result, at, invalid};
use crate::{Settings, stored};

pub const CONFIG: &str = include_str!("../../images/kernel.config");
const DEBIAN_SOURCE: &str = "/usr/src/linux-source-6.12.tar.xz";
const TOOLS: &str = "gcc, make, flex, bison, bc, xz and libelf's headers";

fn options() -> impl Iterator<Item = &'static str> {
    CONFIG.lines().filter(|line| line.starts_with("CONFIG_") || line.starts_with("# CONFIG_"))
}

/// Where the kernel for this configuration is kept. Beside it are its `config` and a note of its `source`.
pub fn cached(settings: &Settings) -> PathBuf {
    let key = Digest::of(options().collect::<String>().as_bytes());
    settings.cache.join("kernel").join(&key.hex()[..16]).join("vmlinux")
}

/// The kernel to boot: the one asked for, the setting's, the one built here, or the package's.
pub fn find(settings: &Settings, asked: Option<&Path>) -> Result<PathBuf> {
    let named = asked.or(settings.kernel.as_deref()).map(Path::to_owned);
    let Some(path) =
        named.or_else(|| Some(cached(settings)).filter(|path| path.exists())).or_else(|| settings.packaged("vmlinux"))
    else {
        return invalid("there is no guest kernel yet; run `berth setup`, or name one with --kernel");
    };
    let file = File::open(&path).or_else(|error| {
        invalid(format!("the kernel {}: {error}; name another, or run `berth setup`", path.display()))
    })?;
    berth_vmm::host::check_kernel(&file).or_else(|error| invalid(format!("{}: {error}", path.display())))?;
    Ok(path)
}

/// Builds the kernel, unless the cache has it from this source. `progress` hears each step.
pub fn build(settings: &Settings, source: Option<&Path>, force: bool, progress: impl Fn(&str)) -> Result<PathBuf> {
    let kernel = cached(settings);
    let (folder, note) = (kernel.with_file_name(""), kernel.with_file_name("source"));
    stored::make_folder(&folder)?;
    let _one_build = stored::lock(&folder)?;
    let tarball = std::path::absolute(source.unwrap_or(Path::new(DEBIAN_SOURCE)))?;
    let origin = tarball.metadata().map(|file| format!("{} ({} bytes)\n", tarball.display(), file.len()));
    let same_source = origin.as_ref().map_or(source.is_none(), |origin| {
        source.is_none() || fs::read_to_string(&note).is_ok_and(|noted| noted == *origin)
    });
    if !force && same_source && find(settings, Some(&kernel)).is_ok() {
        return Ok(kernel);
    }
    let Ok(origin) = origin else {
        return invalid(format!(
            "{} is missing; install linux-source-6.12, or name a Linux 6.12 tarball with --source",
            tarball.display()
        ));
    };
    let work = stored::Staging::new(&settings.cache.join("kernel"))?;
    let run = |program: &str, arguments: &[&str]| {
        run(Command::new(program).args(arguments).current_dir(work.path()), &progress)
    };
    progress("unpacking the source");
    run("tar", &["--strip-components=1", "--no-same-owner", "-xf", &tarball.to_string_lossy()])?;
    run("make", &["tinyconfig"])?;
    let config = work.path().join(".config");
    fs::read_to_string(&config).and_then(|tiny| fs::write(&config, tiny + CONFIG)).map_err(at(&config))?;
    run("make", &["olddefconfig"])?;
    let settled = fs::read_to_string(&config).map_err(at(&config))?;
    if let Some(lost) =
        options().find(|option| option.starts_with("CONFIG_") && !settled.lines().any(|line| line == *option))
    {
        return invalid(format!("this source does not offer {lost}; use Linux 6.12"));
    }
    let jobs = format!("-j{}", std::thread::available_parallelism().map_or(1, usize::from));
    run("make", &[&jobs, "KBUILD_BUILD_USER=berth", "KBUILD_BUILD_HOST=berth", "vmlinux"])?;
    run("strip", &["vmlinux"])?;
    stored::replace(&note, origin.as_bytes(), false)?;
    stored::replace(&kernel.with_file_name("config"), settled.as_bytes(), false)?;
    fs::rename(work.path().join("vmlinux"), &kernel).map_err(at(&kernel))?;
    Ok(kernel)
}

fn run(command: &mut Command, progress: impl Fn(&str)) -> Result {
    let name = command.get_program().display().to_string();
    let (output, sink) = std::io::pipe()?;
    let child = command.stdin(Stdio::null()).stdout(sink.try_clone()?).stderr(sink).env_remove("MAKEFLAGS").spawn();
    let mut child =
        child.or_else(|error| invalid(format!("cannot run {name}: {error}; building the kernel needs {TOOLS}")))?;
    // The command holds the pipe's other end until it is given another.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut lines = Vec::new();
    for line in BufReader::new(output).lines().map_while(Result::ok) {
        progress(line.trim());
        lines.push(line);
    }
    let last = lines[lines.len().saturating_sub(5)..].join(" | ");
    if child.wait()?.success() {
        Ok(())
    } else {
        invalid(format!("{name} failed: {last}; building the kernel needs {TOOLS}"))
    }
}
