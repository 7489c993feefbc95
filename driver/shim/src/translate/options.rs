//! The options of a container's sandbox, and the spec of each of its processes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use berth_client::{Fixtures, Limit, Network, Options, Pod, ProcessSpec};
use oci_spec::runtime::{PosixRlimit, Process};

use super::namespaces::{self, Shared};
use super::refusal::refuse;
use super::{mounts, privileges, resources};
use crate::bundle::Bundle;

/// It has containerd's namespace and the container's id.
pub const IDENTITY_LABEL: &str = "containerd.id";
/// It has the folder of the container's bundle.
pub const BUNDLE_LABEL: &str = "containerd.bundle";
/// The CRI's annotations, and the labels that they become.
const LABELS: [(&str, &str); 4] = [
    ("io.kubernetes.cri.sandbox-namespace", "k8s.namespace"),
    ("io.kubernetes.cri.sandbox-name", "k8s.pod"),
    ("io.kubernetes.cri.container-name", "k8s.container"),
    ("io.kubernetes.cri.image-name", "k8s.image"),
];
/// The pod's own network decides, as it does for any container. A wide range leaves out the narrow ones.
const EVERYWHERE: [&str; 5] = ["0.0.0.0/0", "127.0.0.0/8", "169.254.0.0/16", "::/0", "::1"];
/// The kubelet has the log. This is for what a stopped sandbox has yet to hand over, and for `berth logs`.
const KEPT_OUTPUT: u64 = 32 << 20;

pub fn options(defaults: Options, bundle: &Bundle, shared: Shared, cgroups: Vec<PathBuf>) -> Result<Options> {
    namespaces::check(bundle)?;
    check_host_things(bundle)?;
    let spec = &bundle.spec;
    let main = spec.process().as_ref().context("the container has no process")?;
    let ProcessSpec { env, workdir, user, .. } = process(main)?;
    // As the kubelet has it on a node. Programs reserve more than a guest's whole memory, and use little of that.
    let overcommit = ("vm/overcommit_memory".into(), "1".into());
    let mut options = Options {
        name: Some(bundle.sandbox_name()?),
        labels: labels(bundle),
        hostname: shared.hostname,
        // So `berth exec` on the node has them too.
        env,
        workdir,
        user,
        limits: main.rlimits().iter().flatten().map(limit).collect::<Result<_>>()?,
        read_only: spec.root().as_ref().and_then(|root| root.readonly()).unwrap_or(false),
        network: if shared.network_namespace.is_some() { everywhere()? } else { Network::none() },
        proxy: None,
        fixtures: Fixtures { sysctls: [overcommit].into_iter().chain(shared.sysctls).collect(), ..Fixtures::default() },
        init: Some(false),
        keep_output: Some(KEPT_OUTPUT),
        ..defaults
    };
    let pod = Pod {
        network_namespace: shared.network_namespace,
        cgroups,
        oom_score_adjustment: main.oom_score_adj().unwrap_or(0),
        memory_limit: resources::shape(&mut options, bundle)?,
        privileges: privileges::of(spec, main)?,
        copies: mounts::add(&mut options, spec.mounts().as_deref().unwrap_or_default())?,
    };
    Ok(Options { pod: Some(pod), ..options })
}

fn check_host_things(bundle: &Bundle) -> Result<()> {
    if let Some(device) = bundle.spec.linux().iter().flat_map(|linux| linux.devices()).flatten().next() {
        return Err(refuse(format_args!("the host's device {}", device.path().display())));
    }
    let hooks = serde_json::to_value(bundle.spec.hooks())?;
    let mut kinds = hooks.as_object().into_iter().flatten();
    if let Some((kind, _)) = kinds.find(|(_, hooks)| hooks.as_array().is_some_and(|hooks| !hooks.is_empty())) {
        return Err(refuse(format_args!("an OCI {kind} hook")));
    }
    Ok(())
}

fn everywhere() -> Result<Network> {
    let rules = EVERYWHERE.iter().flat_map(|range| [range.parse(), format!("udp:{range}").parse()]);
    Ok(Network { public: true, allow: rules.collect::<Result<_, _>>()? })
}

fn labels(bundle: &Bundle) -> BTreeMap<String, String> {
    let known = LABELS.iter().filter_map(|(key, label)| Some(((*label).into(), bundle.annotation(key)?.into())));
    let own = [(IDENTITY_LABEL.into(), bundle.identity()), (BUNDLE_LABEL.into(), bundle.folder.display().to_string())];
    known.chain(own).collect()
}

fn limit(limit: &PosixRlimit) -> Result<Limit> {
    let name = limit.typ().to_string();
    let text = format!("{}={}:{}", name.trim_start_matches("RLIMIT_"), limit.soft(), limit.hard());
    text.parse().with_context(|| format!("setting {name}"))
}

/// It lacks what the streams decide.
pub fn process(spec: &Process) -> Result<ProcessSpec> {
    let argv = spec.args().clone().unwrap_or_default();
    ensure!(!argv.is_empty(), "the process has no command; give one");
    let pairs = spec.env().iter().flatten().map(|pair| pair.split_once('=').unwrap_or((pair, "")));
    Ok(ProcessSpec {
        argv,
        env: pairs.map(|(name, value)| (name.into(), value.into())).collect(),
        workdir: spec.cwd().to_str().filter(|path| !path.is_empty()).map(Into::into),
        user: Some(format!("{}:{}", spec.user().uid(), spec.user().gid())),
        ..ProcessSpec::default()
    })
}

pub fn exec(spec: &Process, bundle: &Bundle) -> Result<ProcessSpec> {
    let rights =
        |spec: &Process| (spec.capabilities().clone(), spec.no_new_privileges(), spec.user().additional_gids().clone());
    if bundle.spec.process().as_ref().map(rights) != Some(rights(spec)) {
        return Err(refuse("an exec with other groups or capabilities than its container's"));
    }
    process(spec)
}
