//! Builds the guest agent as a static program and packs it as the guest's initramfs.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

const TARGET: &str = "x86_64-unknown-linux-gnu";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    println!("cargo::rerun-if-env-changed=BERTH_AGENT");
    let agent = match env::var_os("BERTH_AGENT") {
        Some(prebuilt) => {
            println!("cargo::rerun-if-changed={}", prebuilt.display());
            prebuilt.into()
        }
        None => build_agent(&out)?,
    };
    let initramfs = [cpio_entry("init", 0o100_755, &fs::read(agent)?), cpio_entry("TRAILER!!!", 0, &[])].concat();
    let mut hasher = DefaultHasher::new();
    initramfs.hash(&mut hasher);
    println!("cargo::rustc-env=BERTH_AGENT_HASH={:016x}", hasher.finish());
    Ok(fs::write(out.join("initramfs"), initramfs)?)
}

fn build_agent(out: &Path) -> Result<PathBuf, Box<dyn std::error::Error>> {
    for input in ["../../guest-agent", "../../Cargo.toml", "../../Cargo.lock"] {
        println!("cargo::rerun-if-changed={input}");
    }
    // A folder of its own, so that the two cargos cannot deadlock, and one that a build and a lint share.
    let folder = out.ancestors().nth(3).ok_or("OUT_DIR is too shallow")?.join("guest-agent");
    let profile = env::var("PROFILE")?;
    let mut cargo = Command::new(env::var("CARGO")?);
    // What describes this build script would make the agent's dependencies rebuild whenever it differs.
    let ours = |name: &String| {
        ["OUT_DIR", "CARGO_PKG_", "CARGO_MANIFEST_", "CARGO_CFG_"].iter().any(|it| name.starts_with(it))
    };
    for name in env::vars_os().flat_map(|(name, _)| name.into_string()).filter(ours) {
        cargo.env_remove(name);
    }
    // Every boot copies it twice, and each page that it uses after a restore is a fault on the host.
    cargo.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "s");
    if env::var_os("CARGO_PROFILE_RELEASE_LTO").is_none() {
        cargo.env("CARGO_PROFILE_RELEASE_LTO", "fat").env("CARGO_PROFILE_RELEASE_CODEGEN_UNITS", "1");
    }
    let status = cargo
        .args(["build", "--locked", "--package", "berth-agent", "--target", TARGET])
        .args((profile == "release").then_some("--release"))
        .arg("--target-dir")
        .arg(&folder)
        .env("CARGO_BUILD_BUILD_DIR", &folder)
        .env("CARGO_ENCODED_RUSTFLAGS", "-Ctarget-feature=+crt-static\x1f-Crelocation-model=static")
        .env_remove("RUSTC_WORKSPACE_WRAPPER")
        .status()?;
    if !status.success() {
        return Err("the guest agent did not build; it needs a C compiler and libc.a (libc6-dev)".into());
    }
    Ok(folder.join(TARGET).join(profile).join("berth-agent"))
}

/// One file in the "newc" format that the kernel unpacks.
fn cpio_entry(name: &str, mode: usize, data: &[u8]) -> Vec<u8> {
    let fields = [1, mode, 0, 0, 1, 0, data.len(), 0, 0, 0, 0, name.len() + 1, 0].map(|field| format!("{field:08x}"));
    let mut entry = format!("070701{}{name}\0", fields.concat()).into_bytes();
    entry.resize(entry.len().next_multiple_of(4), 0);
    entry.extend(data);
    entry.resize(entry.len().next_multiple_of(4), 0);
    entry
}
