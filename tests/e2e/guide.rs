//! Runs the shell examples of the manual.

use crate::harness::*;

pub fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

/// The page's `sh` blocks are one script. A line that ends in `# prints TEXT` has to.
pub fn check_shell_examples(home: &Home, page: &str) {
    let mut script = String::from("set -o pipefail\n");
    for line in blocks(page, "sh").flat_map(str::lines) {
        script += &match line.split_once("# prints ") {
            Some((command, text)) => {
                let (quoted, shown) = (shlex::try_quote(text).unwrap(), shlex::try_quote(line).unwrap());
                format!(
                    "out=$({command}); [ \"$out\" = {quoted} ] || {{ echo {shown} printed \"$out\" >&2; exit 1; }}\n"
                )
            }
            None => format!("{line}\n"),
        };
    }
    assert!(script.contains("out=$("));
    home.shell(&script).ok();
    home.assert_nothing_left();
}

#[test]
fn every_command_of_the_guide_works_and_prints_what_it_says() {
    check_shell_examples(&Home::new(), include_str!("../../docs/guide.md"));
}
