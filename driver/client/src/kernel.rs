//! The guest kernel: where it is, and how `berth setup` builds it.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use berth_image::Digest;
use berth_model::{Code, Error, Result, at};
use berth_protocol::RELOCATIONS_MARK;
use berth_store::files::{self, Wait};
use berth_store::{AtomicWrite, Staging};

use crate::host::Host;
use crate::settings::Settings;

pub const CONFIG: &str = include_str!("../../../images/kernel.config");
/// The key of the configuration that berth was first released with. Its kernel does all but run containers and 32 bits.
const RELEASED_KEY: &str = "dab57a96557e169c";
const DEBIAN_SOURCE: &str = "/usr/src/linux-source-6.12.tar.xz";
const TOOLS: &str = "gcc, make, flex, bison, bc, xz and libelf's headers";
const QUOTED_LINES: usize = 5;

fn options() -> impl Iterator<Item = &'static str> {
    CONFIG.lines().filter(|line| line.starts_with("CONFIG_") || line.starts_with("# CONFIG_"))
}

/// Where the kernel for this configuration is kept. Beside it are its `config` and a note of its `source`.
pub fn cached(settings: &Settings) -> PathBuf {
    let key = Digest::of(options().chain([RELOCATIONS_MARK]).collect::<String>().as_bytes());
    settings.cache.join("kernel").join(&key.hex()[..16]).join("vmlinux")
}

/// Where an older berth has built its kernel, which serves until `berth setup` is run again.
pub fn released(settings: &Settings) -> PathBuf {
    settings.cache.join("kernel").join(RELEASED_KEY).join("vmlinux")
}

fn default_kernel(settings: &Settings) -> Option<PathBuf> {
    let if_built = |path: PathBuf| path.exists().then_some(path);
    if_built(cached(settings)).or_else(|| settings.packaged("vmlinux")).or_else(|| if_built(released(settings)))
}

/// Removes the kernels that other versions of berth have built, unless one is in use.
pub(crate) fn prune(settings: &Settings, named: &[PathBuf]) -> Result {
    let folder = settings.cache.join("kernel");
    Staging::sweep(&folder)?;
    let own = default_kernel(settings);
    let is_needed = |entry: &Path| named.iter().chain(&settings.kernel).chain(&own).any(|path| path.starts_with(entry));
    let built = files::entries(&folder)?.into_iter().filter(|entry| entry.path.join("vmlinux").exists());
    built
        .filter(|entry| !entry.name.starts_with('.') && !is_needed(&entry.path))
        .try_for_each(|entry| files::remove_tree(&entry.path))
}

/// The kernel to boot: the one asked for, the setting's, the one built here, the package's, or the older berth's.
pub fn find(settings: &Settings, host: &dyn Host, asked: Option<&Path>) -> Result<PathBuf> {
    let unusable = |message: String| Error::new(Code::NoKernel, message);
    let path = match asked.or(settings.kernel.as_deref()) {
        Some(named) => Some(named.to_owned()),
        None => default_kernel(settings),
    };
    let Some(path) = path else {
        return Err(unusable("there is no guest kernel yet; run `berth setup`, or name one with --kernel".into()));
    };
    let file = File::open(&path).map_err(|error| {
        unusable(format!("the kernel {}: {error}; name another, or run `berth setup`", path.display()))
    })?;
    host.check_kernel(&file).map_err(|error| unusable(format!("{}: {error}", path.display())))?;
    Ok(path)
}

fn build_failed(message: String) -> Error {
    Error::new(Code::KernelBuildFailed, message)
}

/// Builds the kernel, unless the cache has it from this source. `progress` hears each step.
pub fn build(
    settings: &Settings,
    host: &dyn Host,
    source: Option<&Path>,
    force: bool,
    progress: impl Fn(&str),
) -> Result<PathBuf> {
    let kernel = cached(settings);
    let folder = kernel.with_file_name("");
    files::make_folder(&folder)?;
    let _one_build = files::lock(&folder, Wait::Yes).map_err(at(&folder))?;
    let tarball = std::path::absolute(source.unwrap_or(Path::new(DEBIAN_SOURCE)))?;
    let origin = files::if_present(&tarball, tarball.metadata())?
        .map(|file| format!("{} ({} bytes)\n", tarball.display(), file.len()));
    let note = folder.join("source");
    let same_source =
        source.is_none() || (origin.is_some() && files::read(&note)? == origin.clone().map(String::into_bytes));
    if !force && same_source && find(settings, host, Some(&kernel)).is_ok() {
        return Ok(kernel);
    }
    let Some(origin) = origin else {
        let remedy = "install linux-source-6.12, or name a Linux 6.12 tarball with --source";
        return Err(build_failed(format!("{} is missing; {remedy}", tarball.display())));
    };
    let work = Staging::new(&settings.cache.join("kernel"))?;
    let config = compile(&tarball, work.path(), &progress)?;
    for (path, text) in [(note, origin), (folder.join("config"), config)] {
        AtomicWrite::to(&path).write(text.as_bytes()).map_err(at(&path))?;
    }
    fs::rename(work.path().join("vmlinux"), &kernel).map_err(at(&kernel))?;
    Ok(kernel)
}

/// Leaves `vmlinux` in `work`, and returns its whole configuration.
fn compile(tarball: &Path, work: &Path, progress: &impl Fn(&str)) -> Result<String> {
    let run =
        |program: &str, arguments: &[&str]| run(Command::new(program).args(arguments).current_dir(work), progress);
    progress("unpacking the source");
    run("tar", &["--strip-components=1", "--no-same-owner", "-xf", &tarball.to_string_lossy()])?;
    run("make", &["tinyconfig"])?;
    let config = work.join(".config");
    fs::read_to_string(&config).and_then(|tiny| fs::write(&config, tiny + CONFIG)).map_err(at(&config))?;
    run("make", &["olddefconfig"])?;
    let settled = fs::read_to_string(&config).map_err(at(&config))?;
    for option in options().filter(|option| option.starts_with("CONFIG_")) {
        if !settled.lines().any(|line| line == option) {
            return Err(build_failed(format!("this source does not offer {option}; use Linux 6.12")));
        }
    }
    let jobs = format!("-j{}", std::thread::available_parallelism().map_or(1, usize::from));
    run("make", &[&jobs, "KBUILD_BUILD_USER=berth", "KBUILD_BUILD_HOST=berth", "vmlinux"])?;
    run("strip", &["vmlinux"])?;
    append_relocations(work).map_err(at(work))?;
    Ok(settled)
}

/// With them the vmm can give the kernel's code a random address.
fn append_relocations(work: &Path) -> io::Result<()> {
    let table = fs::read(work.join("arch/x86/boot/compressed/vmlinux.relocs"))?;
    File::options().append(true).open(work.join("vmlinux"))?.write_all(&[RELOCATIONS_MARK.as_bytes(), &table].concat())
}

fn run(command: &mut Command, progress: impl Fn(&str)) -> Result {
    let name = command.get_program().display().to_string();
    let (output, sink) = io::pipe()?;
    command.stdin(Stdio::null()).stdout(sink.try_clone()?).stderr(sink).env_remove("MAKEFLAGS");
    let mut child = command.spawn().map_err(|error| {
        Error::new(Code::MissingProgram, format!("cannot run {name}: {error}; building the kernel needs {TOOLS}"))
    })?;
    // The command holds the pipe's other end until it is given another.
    command.stdout(Stdio::null()).stderr(Stdio::null());
    let mut lines = Vec::new();
    for line in BufReader::new(output).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).into_owned();
        progress(line.trim());
        lines.push(line);
    }
    if child.wait()?.success() {
        return Ok(());
    }
    let last = lines[lines.len().saturating_sub(QUOTED_LINES)..].join(" | ");
    Err(build_failed(format!("{name} failed: {last}; building the kernel needs {TOOLS}")))
}
