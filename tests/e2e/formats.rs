//! Stored formats, settings files and help.

use std::fs;

use serde_json::json;

use crate::harness::*;

/// A home as format 1 has it. Every later berth must open it, so it is never regenerated.
const HOME_V1: &[u8] = include_bytes!("../fixtures/home-v1.tar.zst");

fn stored_home() -> Home {
    let home = Home::new();
    home.write("home.tar", zstd::decode_all(HOME_V1).unwrap());
    home.shell("tar -xf home.tar").ok();
    home
}

#[test]
fn a_home_of_format_one_opens_whole() {
    let home = stored_home();
    home.lists("ps -a", json!({ "name": "s", "state": "stopped", "labels": { "made": "v1" } }));
    home.lists("channels -a s", json!({ "kind": "copy", "reason": "exited" }));
    assert_eq!((home.json("images ")[0]["name"].as_str(), home.run("wait s/done").code), (Some("tiny:latest"), 127));
    home.ok("start s");
    home.ok("cp s:/kept kept");
    home.ok("cp s:/from-image from-image");
    assert_eq!(home.shell("cat kept from-image").ok(), "written in the guest\npart of the image\n");
}

#[test]
fn a_newer_format_is_refused_and_left_untouched() {
    let home = stored_home();
    home.shell(
        r#"sed -i -E 's/"version": ?1/"version":2/' home/sandboxes/s/spec.json home/images/names/*; cp -a home before"#,
    )
    .ok();
    for line in ["start s", "inspect s", "rm -f s", "images", "run tiny true", "prune -a"] {
        home.run(line).refused(&["format 2", "upgrade berth"]);
    }
    home.shell("diff -r home before").ok();
}

#[test]
fn a_sandbox_stays_usable_when_its_program_is_replaced() {
    let home = Home::new();
    fs::copy(program(), home.path("old")).unwrap();
    assert_eq!(
        home.shell("./old create --name s builtin; rm old; berth exec s echo alive; berth stop s").ok(),
        "s\nalive\ns\n"
    );
}

#[test]
fn settings_read_as_people_save_them_and_flags_win() {
    let home = Home::new();
    home.write(".config/berth/config.toml", "\u{feff}CPUs = 40\r\nMemory = \"1g\"\r\n");
    home.run("create builtin").refused(&["1 to 32 CPUs"]);
    home.berth("create -m 9m builtin").env("BERTH_CPUS", "2").run().refused(&["9 MiB", "2 CPUs"]);
    home.write(".config/berth/config.toml", "cpsu = 1");
    home.run("ps").refused(&["config.toml", "cpsu", "cpus"]);
}

#[test]
fn every_command_has_an_example() {
    let home = Home::new();
    let help = home.ok("--help");
    let commands: Vec<_> = help
        .lines()
        .skip_while(|line| *line != "Commands:")
        .skip(1)
        .map_while(|line| line.split_whitespace().next())
        .collect();
    assert!(
        commands.len() > 30
            && home.ok("completions bash").contains("snapshots")
            && home.ok("doctor").contains("ok    kernel")
    );
    for command in commands.into_iter().filter(|command| *command != "help") {
        assert!(home.ok(&format!("{command} --help")).contains(&format!("Example:\n  berth {command}")), "{command}");
    }
}

#[test]
fn a_guests_text_puts_no_escape_in_a_table() {
    let home = Home::with_sandbox("");
    home.run("ssh s 'true \x1b[2J\u{9b}'");
    home.guest("printf '\\033[2J\\n' >/dev/kmsg # \x1b[2J").ok();
    for line in ["procs s", "channels -a s", "events s", "events --json s", "logs --console s"] {
        let shown = home.ok(line);
        assert!(shown.contains("[2J") && !shown.contains(['\x1b', '\u{9b}']), "{line}");
    }
}
