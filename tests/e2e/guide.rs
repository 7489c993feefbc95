//! Runs `docs/guide.md`.

use crate::harness::*;

const GUIDE: &str = include_str!("../../docs/guide.md");

/// Its `sh` blocks are one script. A line that ends in `# prints TEXT` has to.
#[test]
fn every_command_of_the_guide_works_and_prints_what_it_says() {
    let home = Home::new();
    let blocks = GUIDE.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let mut script = String::from("set -o pipefail\n");
    let mut checks = 0;
    for line in blocks.flat_map(str::lines) {
        script += &match line.split_once("# prints ") {
            Some((command, text)) => {
                checks += 1;
                let (quoted, shown) = (shlex::try_quote(text).unwrap(), shlex::try_quote(line).unwrap());
                format!(
                    "out=$({command}); [ \"$out\" = {quoted} ] || {{ echo {shown} printed \"$out\" >&2; exit 1; }}\n"
                )
            }
            None => format!("{line}\n"),
        };
    }
    assert!(checks > 5);
    home.shell(&script).ok();
    home.assert_nothing_left();
}
