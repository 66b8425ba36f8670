use clap::CommandFactory;

use super::*;

/// The words of the sortie command in a line of shell.
fn sortie_in(line: &str) -> Option<Vec<String>> {
    let words = shlex::split(line)?.into_iter();
    let words = words.skip_while(|word| word != "sortie");
    let words = words.take_while(|word| !word.starts_with(['|', '>', '<', '&']));
    Some(words.collect())
}

fn check_help(command: &clap::Command) {
    let name = command.get_name();
    let help = command.get_after_help().map(ToString::to_string);
    let help = help.unwrap_or_default();
    let (_, examples) = help
        .split_once("Examples:\n")
        .unwrap_or_else(|| panic!("{name} has no examples"));
    for line in examples
        .lines()
        .filter(|line| line.contains("sortie ") && !line.contains("$("))
    {
        if let Err(error) = Cli::try_parse_from(sortie_in(line).expect(line)) {
            panic!("{line}: {error}");
        }
    }
    for argument in command.get_arguments().filter(|it| !it.is_positional()) {
        assert!(
            argument.get_help().is_some(),
            "{name}: {} has no help",
            argument.get_id()
        );
    }
    let shown = command.get_subcommands().filter(|it| !it.is_hide_set());
    shown.for_each(check_help);
}

#[test]
fn every_command_has_examples_that_parse() {
    Cli::command().debug_assert();
    check_help(&Cli::command());
}
