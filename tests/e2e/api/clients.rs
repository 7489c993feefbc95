//! The SDKs' own suites, outside clients, and the examples of the manual.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::json;
use tar::EntryType;

use super::server::{KEY, Server};
use crate::guide::{blocks, check_shell_examples};
use crate::harness::*;
use crate::layers::{Layer, layout};

fn checkout(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path).canonicalize().unwrap()
}

fn isolated() -> Home {
    let home = Home::new();
    private_network(&home);
    home
}

/// One of those that `scripts/tools` installs.
fn tool(home: &Home, name: &str) -> Command {
    let tools = std::env::var("BERTH_TEST_TOOLS").expect("scripts/e2e sets BERTH_TEST_TOOLS");
    let mut command = home.tool(name);
    command.env("PATH", format!("{}:{tools}:/usr/bin:/bin:/usr/sbin", program().parent().unwrap().display()));
    command.env("BERTH_PROGRAM", program()).env("PYTHONPATH", checkout("sdk/python/src"));
    command.env("PYTHONDONTWRITEBYTECODE", "1").envs(is_soak().then_some(("BERTH_SOAK", "1")));
    command.envs(std::env::var_os("TMPDIR").map(|folder| ("TMPDIR", folder)));
    command
}

#[test]
fn the_python_sdk_passes_its_suite() {
    let home = isolated();
    let mut pytest = tool(&home, "pytest");
    println!("{}", pytest.args(["-qs", "-p", "no:cacheprovider", "--tb=short"]).arg(checkout("sdk/python")).run().ok());
}

#[test]
fn the_typescript_sdk_passes_its_suite() {
    let home = isolated();
    let script = r#"node --test --test-concurrency=1 --test-reporter=spec "$0"/*.test.js"#;
    println!("{}", tool(&home, "sh").args(["-c", script]).arg(checkout("sdk/typescript/build")).run().ok());
}

#[test]
fn the_official_client_uses_every_tool_of_mcp() {
    let home = isolated();
    home.ok("create --name s -m 128M builtin");
    tool(&home, "python").arg(checkout("tests/clients/mcp_session.py")).arg(checkout("docs/mcp.md")).run().ok();
}

#[test]
fn schemathesis_finds_no_server_error_and_no_mismatch() {
    let home = isolated();
    home.shell("berth create --name other -m 128M builtin; berth stop other").ok();
    home.shell("berth create --name s builtin; berth exec --id p s echo hello").ok();
    let server = Server::start(&home, "--listen 127.0.0.1:0 --max-cpus 1");
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,\
        response_schema_conformance,negative_data_rejection,unsupported_method";
    let mut fuzzer = tool(&home, "schemathesis");
    fuzzer.arg("--config-file").arg(checkout("tests/clients/schemathesis.toml"));
    fuzzer.args(["run", &format!("{}/v1/openapi.json", server.url), "-H", &format!("Authorization: Bearer {KEY}")]);
    fuzzer.args([
        "--checks",
        checks,
        "--seed",
        "1",
        "--request-timeout",
        "300",
        "--max-examples",
        &scale(5, 100).to_string(),
    ]);
    println!("{}", fuzzer.args(["--phases", "examples,coverage,fuzzing"]).run().ok());
}

#[test]
fn the_examples_of_the_api_and_of_mcp_work() {
    let home = isolated();
    check_shell_examples(&home, include_str!("../../../docs/api.md"));
    check_shell_examples(&home, include_str!("../../../docs/mcp.md"));
}

/// Each line that ends in a comment with `prints TEXT` has to.
#[test]
fn the_examples_of_the_sdks_work() {
    let home = isolated();
    let tree = std::fs::read(std::env::var("BERTH_TEST_DEBIAN").unwrap()).unwrap();
    let python = Layer::new().entry("usr/bin/python", EntryType::Symlink, "python3", |_| {}).tar();
    layout(&home, "debian", &[tree, python], json!({}), <[u8]>::to_vec);
    home.shell("berth pull oci:debian; berth tag oci:debian python:3.12; mkdir node_modules").ok();
    std::os::unix::fs::symlink(checkout("sdk/typescript"), home.path("node_modules/berth-sandbox")).unwrap();
    let expected = |example: &str| -> String {
        example.lines().filter_map(|line| line.split_once(" prints ")).map(|(_, text)| format!("{text}\n")).collect()
    };
    let manual = [include_str!("../../../README.md"), include_str!("../../../docs/sdk.md")].concat();
    for example in blocks(&manual, "python") {
        assert_eq!(tool(&home, "python").args(["-c", example]).run().ok(), expected(example));
    }
    let modules = checkout("sdk/typescript/node_modules");
    for example in blocks(&manual, "ts") {
        home.write("example.mts", example);
        let mut compiler = tool(&home, "node");
        compiler.arg(modules.join("typescript/bin/tsc")).arg("--typeRoots").arg(modules.join("@types"));
        compiler
            .args("--strict --skipLibCheck --target es2022 --lib esnext --module nodenext example.mts".split(' '))
            .run()
            .ok();
        assert_eq!(tool(&home, "node").arg("example.mjs").run().ok(), expected(example));
    }
    assert_eq!((blocks(&manual, "python").count(), blocks(&manual, "ts").count()), (5, 1));
    home.assert_nothing_left();
}
