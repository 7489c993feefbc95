//! Dependencies point one way: between the crates, and between the modules of each.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

/// Each crate's folder, and the crates that it may use. `docs/architecture.md` draws the same.
const CRATES: [(&str, &[&str]); 20] = [
    ("guest-agent/protocol", &[]),
    ("guest-agent/runtime", &["protocol"]),
    ("guest-agent", &["protocol", "runtime"]),
    ("driver/files", &["protocol"]),
    ("driver/vmm", &["files", "protocol"]),
    ("driver/model", &["protocol"]),
    ("driver/store", &["model", "protocol"]),
    ("driver/tls", &[]),
    ("driver/image", &["model", "runtime", "store", "tls"]),
    ("driver/secrets", &["model", "protocol", "runtime", "tls", "vmm"]),
    ("driver/keeper", &["model", "protocol", "runtime", "secrets", "store", "vmm"]),
    ("driver/client", &["image", "model", "protocol", "runtime", "store", "tls"]),
    ("driver/cli", &["client", "runtime"]),
    ("driver/openshell", &["client", "runtime"]),
    ("driver/serving", &["client", "runtime"]),
    ("driver/api", &["client", "runtime", "serving"]),
    ("driver/e2b", &["client", "serving", "tls"]),
    ("driver/mcp", &["client"]),
    ("driver/shim", &["client"]),
    (
        "driver",
        &[
            "api",
            "cli",
            "client",
            "e2b",
            "files",
            "image",
            "keeper",
            "mcp",
            "model",
            "openshell",
            "protocol",
            "runtime",
            "secrets",
            "shim",
            "store",
            "vmm",
        ],
    ),
];

/// A module's path from its crate's root.
type Module = Vec<String>;

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

#[test]
fn each_crate_uses_only_those_below_it() {
    let workspace = fs::read_to_string(root().join("Cargo.toml")).unwrap();
    let members = workspace.split_once("members = [").unwrap().1.split_once(']').unwrap().0;
    assert_eq!(members.matches('"').count() / 2, CRATES.len(), "a crate is missing from the table");
    for (folder, allowed) in CRATES {
        let manifest = fs::read_to_string(root().join(folder).join("Cargo.toml")).unwrap();
        for used in manifest.lines().filter_map(|line| line.strip_prefix("berth-")?.split(['.', ' ']).next()) {
            assert!(allowed.contains(&used), "{folder} must not use berth-{used}");
        }
    }
}

#[test]
fn no_module_depends_on_itself_through_others() {
    let mut cycles = Vec::new();
    for (folder, _) in CRATES {
        let mut sources = BTreeMap::new();
        read_modules(&root().join(folder).join("src"), &[], &mut sources);
        cycles.extend(find_cycle(&sources).map(|cycle| format!("{folder}: {cycle}")));
    }
    assert_eq!(cycles, [""; 0]);
}

#[test]
fn a_cycle_is_found_through_groups_and_parents() {
    let sources = |texts: [&str; 3]| {
        let modules = [vec!["a".into()], vec!["b".into()], vec!["b".into(), "c".into()]];
        modules.into_iter().zip(texts.map(String::from)).collect()
    };
    let cycle = find_cycle(&sources(["use crate::{b::Thing, z};", "pub use c::Thing;", "fn f() { crate::a::g() }"]));
    assert_eq!(cycle.as_deref(), Some("a -> b -> b::c -> a"));
    assert_eq!(find_cycle(&sources(["use crate::b::Thing;", "pub use c::Thing;", "// crate::a"])), None);
}

fn read_modules(folder: &Path, parent: &[String], sources: &mut BTreeMap<Module, String>) {
    for entry in fs::read_dir(folder).unwrap() {
        let path = entry.unwrap().path();
        let name = path.file_stem().unwrap().to_str().unwrap().to_owned();
        let is_parent = ["lib", "main", "mod"].contains(&name.as_str());
        let module = if is_parent { parent.to_vec() } else { [parent, &[name]].concat() };
        if path.is_dir() {
            read_modules(&path, &module, sources);
        } else if path.extension().is_some_and(|extension| extension == "rs") && !path.ends_with("tests.rs") {
            sources.insert(module, fs::read_to_string(path).unwrap());
        }
    }
}

fn find_cycle(sources: &BTreeMap<Module, String>) -> Option<String> {
    let mut uses: BTreeMap<_, _> = sources.keys().map(|module| (module.clone(), used_by(module, sources))).collect();
    // Whatever is left once each module that uses none of the rest is gone leads into a cycle.
    while let Some(leaf) = uses.keys().find(|module| !uses[*module].iter().any(|used| uses.contains_key(used))) {
        uses.remove(&leaf.clone());
    }
    let mut walk = vec![uses.keys().next()?];
    loop {
        let next = uses[walk[walk.len() - 1]].iter().find(|used| uses.contains_key(*used))?;
        let closes = walk.contains(&next);
        walk.push(next);
        if closes {
            return Some(walk.iter().map(|module| module.join("::")).collect::<Vec<_>>().join(" -> "));
        }
    }
}

fn used_by(module: &Module, sources: &BTreeMap<Module, String>) -> BTreeSet<Module> {
    let production = sources[module].split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code: Vec<_> = production.lines().map(|line| line.split("//").next().unwrap()).collect();
    let mut used = BTreeSet::new();
    for path in paths(&code.join("\n")) {
        let mut target = module.clone();
        for word in path {
            match word.as_str() {
                "crate" => target.clear(),
                "super" => _ = target.pop(),
                "self" => {}
                _ => target.push(word),
            }
        }
        while !target.is_empty() && !sources.contains_key(&target) {
            target.pop();
        }
        used.insert(target);
    }
    used.remove(module);
    used
}

/// Every `a::b::c` in `code`, with groups such as `a::{b, c}` spelled out.
fn paths(code: &str) -> Vec<Vec<String>> {
    let spaced = code.replace("::{", " :{ ").replace("::", " :: ").replace('}', " } ").replace([',', ';', '('], " , ");
    let words = spaced.split(|letter: char| !letter.is_alphanumeric() && !"_:{},".contains(letter));
    let mut found = Vec::new();
    let mut groups: Vec<Vec<String>> = Vec::new();
    let mut path: Vec<String> = Vec::new();
    let mut joined = false;
    for word in words.filter(|word| !word.is_empty()) {
        match word {
            "::" => {}
            ":{" => groups.push(std::mem::take(&mut path)),
            _ if joined => path.push(word.into()),
            _ => {
                found.push(std::mem::take(&mut path));
                if word == "}" {
                    groups.pop();
                } else if word != "," {
                    path = [groups.last().cloned().unwrap_or_default(), vec![word.into()]].concat();
                }
            }
        }
        joined = word == "::";
    }
    found.push(path);
    found.retain(|path| path.len() > 1);
    found
}
