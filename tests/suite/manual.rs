//! The README and the manual say what the programs do.

use std::{fs, path::PathBuf};

use crate::harness::*;

const REPOSITORY: &str = env!("CARGO_MANIFEST_DIR");
/// Parts the output of one command from the next.
const MARK: &str = "\u{1e}";

fn pages() -> Vec<(PathBuf, String)> {
    let docs = fs::read_dir(format!("{REPOSITORY}/docs")).unwrap();
    let paths = docs.map(|entry| entry.unwrap().path());
    let others = ["README.md", "CHANGELOG.md", "examples/README.md"];
    let paths = paths.chain(others.map(|name| format!("{REPOSITORY}/{name}").into()));
    let pages = paths.filter(|path| path.extension().is_some_and(|it| it == "md"));
    pages
        .map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
        .collect()
}

fn is_unfinished(command: &str) -> bool {
    command.ends_with(['\\', '|']) || shlex::split(command).is_none()
}

/// Each command of the `console` blocks, with the output that is shown for it.
fn examples(page: &str) -> Vec<(String, String)> {
    let blocks = page.split("```console\n").skip(1);
    let lines = blocks.flat_map(|rest| rest.lines().take_while(|line| !line.starts_with("```")));
    let mut found: Vec<(String, String)> = Vec::new();
    for line in lines {
        match (line.strip_prefix("$ "), found.last_mut()) {
            (None, Some((command, _))) if is_unfinished(command) => {
                *command += &format!("\n{line}")
            }
            (None, Some((_, shown))) => *shown += &format!("{line}\n"),
            (command, _) => found.push((command.expect(line).into(), String::new())),
        }
    }
    found
}

fn fits(printed: &str, shown: &str) -> bool {
    let Some((start, rest)) = shown.split_once("...") else {
        return printed == shown;
    };
    let after = |text: &str| {
        (0..=text.len())
            .filter_map(|at| text.get(at..))
            .any(|it| fits(it, rest))
    };
    printed.strip_prefix(start).is_some_and(after)
}

#[test]
fn every_example_prints_what_it_shows() {
    needs!("curl", "jq");
    let mut count = 0;
    for (path, page) in pages() {
        let (rig, examples) = (Rig::new(), examples(&page));
        // An example that names the default directory must not reach this host's own server.
        rig.tmpfs("/var/lib", "");
        let commands = examples
            .iter()
            .map(|(command, _)| format!("{command}\nprintf {MARK}\n"));
        let commands: String = commands.collect();
        let prologue = "exec 2>&1; sudo() { \"$@\"; }; trap 'sortie shutdown &>/dev/null' EXIT";
        let printed = rig.shell(&format!("{prologue}\n{commands}")).stdout;
        let mut printed = printed.split(MARK);
        for (command, shown) in examples {
            let printed = printed.next().unwrap_or("(it did not run)");
            assert!(
                fits(printed, &shown),
                "{path:?}: {command}\nshows:\n{shown}prints:\n{printed}"
            );
            count += 1;
        }
    }
    assert!(count >= 10, "only {count} examples were found");
}

/// Less those that run a script of the repository, such as these tests.
#[test]
fn the_commands_of_the_readme_succeed() {
    let readme = fs::read_to_string(format!("{REPOSITORY}/README.md")).unwrap();
    let blocks = readme
        .split("```sh\n")
        .skip(1)
        .filter_map(|rest| rest.split("```").next());
    let blocks = blocks.map(|block| block.replace("cargo run --release --", "sortie"));
    let blocks: Vec<_> = blocks.filter(|block| !block.contains("scripts/")).collect();
    assert!(blocks.len() > 1);
    for block in blocks {
        Rig::new().shell(&format!("set -eo pipefail\n{block}")).ok();
    }
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let anchor = |heading: &str| {
        let kept = heading
            .chars()
            .filter(|c| c.is_alphanumeric() || " -_".contains(*c));
        kept.collect::<String>()
            .trim()
            .to_lowercase()
            .replace(' ', "-")
    };
    for (path, page) in pages() {
        let links = page
            .split("](")
            .skip(1)
            .filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').unwrap_or((link, ""));
            let file = if file.is_empty() {
                path.clone()
            } else {
                path.with_file_name(file)
            };
            assert!(file.exists(), "{path:?} links to {link}");
            let text = fs::read_to_string(file).unwrap_or_default();
            let mut headings = text
                .lines()
                .filter(|line| line.starts_with('#'))
                .map(anchor);
            assert!(
                heading.is_empty() || headings.any(|it| it == heading),
                "{path:?} links to {link}"
            );
        }
    }
}
