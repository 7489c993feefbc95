//! The host's cgroups for a container's keeper and machine, of either version.
//!
//! In a pod they lie in the pod's, and not under the container's own name. There the kubelet would find them, and report
//! the machine's use instead of the guest's.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use oci_spec::runtime::LinuxCpu;

use crate::bundle::Bundle;

const ROOT: &str = "/sys/fs/cgroup";

/// One for each hierarchy. They may not exist.
pub fn folders(bundle: &Bundle) -> Result<Vec<PathBuf>> {
    let written = bundle.spec.linux().as_ref().and_then(|linux| linux.cgroups_path().as_deref()?.to_str());
    let Some(mut path) = written.filter(|path| !path.is_empty()).map(expand) else { return Ok(Vec::new()) };
    if bundle.pod().is_some() {
        path.set_file_name(format!("berth-{}", bundle.sandbox_name()?));
    }
    let mut folders: Vec<_> = hierarchies()?.iter().map(|root| root.join(&path)).collect();
    // The kubelet would not remove a pod's cgroup that it has not made.
    folders.retain(|folder| bundle.pod().is_none() || folder.parent().is_some_and(Path::exists));
    Ok(folders)
}

/// systemd's form is `a-b.slice:prefix:name`.
fn expand(written: &str) -> PathBuf {
    let [slice, prefix, name] = written.split(':').collect::<Vec<_>>()[..] else {
        return written.trim_start_matches('/').into();
    };
    let slice = slice.trim_end_matches(".slice");
    let ends = slice.match_indices('-').map(|(end, _)| end).chain([slice.len()]);
    let slices = ends.filter(|_| !matches!(slice, "" | "-")).map(|end| format!("{}.slice", &slice[..end]));
    slices.chain([format!("{prefix}-{name}.scope")]).collect()
}

fn is_unified() -> bool {
    Path::new(ROOT).join("cgroup.controllers").exists()
}

fn hierarchies() -> io::Result<Vec<PathBuf>> {
    if is_unified() {
        return Ok(vec![ROOT.into()]);
    }
    let mut all = fs::read_dir(ROOT)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    all.retain(|root| !root.is_symlink() && root.join("cgroup.procs").exists());
    Ok(all)
}

pub fn create(folders: &[PathBuf]) -> Result<()> {
    folders.iter().try_for_each(|folder| make(folder).with_context(|| format!("making {}", folder.display())))
}

fn make(folder: &Path) -> io::Result<()> {
    let Some(parent) = folder.parent().filter(|_| !folder.exists()) else { return Ok(()) };
    make(parent)?;
    fs::create_dir_all(folder)?;
    // In version 1, a new set is empty and takes no process.
    if !is_unified() && folder.join("cpuset.cpus").exists() {
        for name in ["cpuset.cpus", "cpuset.mems"] {
            fs::write(folder.join(name), fs::read(parent.join(name))?)?;
        }
    }
    Ok(())
}

/// Keeps the machine on the CPUs and memory nodes that the container has been given, if any.
pub fn pin(folders: &[PathBuf], cpu: &LinuxCpu) -> Result<()> {
    for (name, set) in [("cpuset.cpus", cpu.cpus()), ("cpuset.mems", cpu.mems())] {
        let Some(set) = set.as_ref().filter(|set| !set.is_empty()) else { continue };
        if let Some(parent) = folders.first().and_then(|folder| folder.parent()).filter(|_| is_unified()) {
            fs::write(parent.join("cgroup.subtree_control"), "+cpuset").context("turning on the cpuset controller")?;
        }
        let file = folders.iter().map(|folder| folder.join(name)).find(|file| file.exists());
        fs::write(file.context("the container has no cpuset cgroup; leave its set of CPUs out")?, set)
            .with_context(|| format!("setting {name}"))?;
    }
    Ok(())
}

pub fn remove(folders: &[PathBuf]) -> Result<()> {
    let remove = |folder: &PathBuf| unless_absent(fs::remove_dir(folder));
    folders.iter().try_for_each(|folder| remove(folder).with_context(|| format!("removing {}", folder.display())))
}

/// The outcome of a removal, which has succeeded if there was nothing to remove.
pub fn unless_absent(removal: io::Result<()>) -> io::Result<()> {
    match removal {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_drivers_paths_are_understood() {
        for (written, path) in [
            ("/kubepods/pod1/c", "kubepods/pod1/c"),
            ("kubepods-pod1_2.slice:cri-containerd:c", "kubepods.slice/kubepods-pod1_2.slice/cri-containerd-c.scope"),
            ("-.slice:ctr:c", "ctr-c.scope"),
        ] {
            assert_eq!(expand(written), Path::new(path));
        }
    }
}
