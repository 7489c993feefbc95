//! E2B's stock SDKs, by the suite in `tests/e2b`.

use std::path::Path;

use serde_json::json;

use crate::harness::*;
use crate::layers::layout;

/// It stands for this template in the config file.
fn add_template(home: &Home, template: &str, variable: &str) -> String {
    let tree = std::fs::read(std::env::var(variable).expect("scripts/e2e sets it")).unwrap();
    layout(home, template, &[tree], json!({}), <[u8]>::to_vec);
    home.ok(&format!("pull oci:{template}"));
    home.ok(&format!("tag oci:{template} local/{template}"));
    std::fs::remove_dir_all(home.path(template)).unwrap();
    format!("{template} = 'local/{template}'\n")
}

fn with_templates(templates: &[(&str, &str)]) -> Home {
    let home = Home::new();
    private_network(&home);
    let aliases: String =
        templates.iter().map(|(template, variable)| add_template(&home, template, variable)).collect();
    home.write(".config/berth/config.toml", format!("[e2b_templates]\n{aliases}"));
    home
}

/// `sdk` is `oldest` or `newest`.
fn run_suite(home: &Home, sdk: &str, topics: &[&str]) {
    let suite = Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/e2b");
    let tools = std::env::var("BERTH_TEST_TOOLS").expect("scripts/e2e sets BERTH_TEST_TOOLS");
    let mut pytest = home.tool(format!("{}/../e2b-{sdk}/bin/pytest", tools.split(':').next().unwrap()));
    pytest.env("PATH", format!("{}:{tools}:/usr/bin:/bin:/usr/sbin", program().parent().unwrap().display()));
    pytest.envs([("PYTHONDONTWRITEBYTECODE", "1"), ("HF_HUB_OFFLINE", "1"), ("HF_HUB_DISABLE_TELEMETRY", "1")]);
    pytest.args(["-q", "-p", "no:cacheprovider", "--tb=short"]);
    println!("{}", pytest.args(topics.iter().map(|topic| suite.join(format!("test_{topic}.py")))).run().ok());
}

const BASE: (&str, &str) = ("base", "BERTH_TEST_DEBIAN");

#[test]
fn the_oldest_and_the_newest_python_sdk_work() {
    let home = with_templates(&[BASE]);
    run_suite(&home, "oldest", &["commands", "files", "sandboxes"]);
    run_suite(&home, "newest", &["commands", "files", "sandboxes", "previews"]);
    home.assert_nothing_left();
}

#[test]
fn memory_is_saved_where_the_engine_can() {
    let home = with_templates(&[BASE]);
    run_suite(&home, "newest", &["memory"]);
    home.assert_nothing_left();
}

#[test]
fn the_interpreter_smolagents_and_the_javascript_sdks_work() {
    let home = with_templates(&[BASE, ("code-interpreter-v1", "BERTH_TEST_INTERPRETER")]);
    run_suite(&home, "newest", &["interpreter"]);
    home.assert_nothing_left();
}
