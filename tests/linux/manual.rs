//! The commands of the README and the tutorial do what those pages say.

mod long {
    use std::path::Path;
    use std::{env, fs};

    use crate::common::{Forkling, Outcome, PROGRAM};

    const SEPARATOR: &str = "-- next command --\n";

    fn blocks<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
        let fenced = page.split("```").skip(1).step_by(2);
        fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
    }

    /// Runs the commands in one shell, in a new folder that has a Dockerfile. Returns what each printed.
    fn run(name: &str, commands: &[&str]) -> Vec<String> {
        let mut forkling = Forkling::with_templates(name);
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join("Dockerfile"), "FROM base\nRUN ln -sf python3 /usr/bin/python\n")
            .unwrap();
        let path =
            format!("{}:{}", Path::new(PROGRAM).parent().unwrap().display(), env::var("PATH").unwrap());
        let script: String =
            commands.iter().map(|line| format!("{line}\nprintf %s '{SEPARATOR}'\n")).collect();
        forkling.program = "bash".into();
        let mut shell = forkling.command(&["-exc", &script]);
        forkling.program = PROGRAM.into();
        let printed = Outcome::of(shell.env("PATH", path).current_dir(&folder), &[]);
        assert_eq!(printed.code, 0, "{printed:#?}");
        printed.stdout.split_terminator(SEPARATOR).map(str::to_owned).collect()
    }

    #[test]
    fn the_tutorial_prints_what_it_shows() {
        let mut commands = Vec::new();
        let mut shown = Vec::new();
        for line in blocks(include_str!("../../docs/tutorial.md"), "console").into_iter().flat_map(str::lines)
        {
            if let Some(command) = line.strip_prefix("$ ") {
                commands.push(command);
                shown.push(String::new());
            } else {
                *shown.last_mut().unwrap() += &format!("{line}\n");
            }
        }
        let printed = run("tutorial", &commands);
        assert!(commands.len() > 10 && printed.len() == commands.len(), "{printed:#?}");
        for ((command, shown), printed) in commands.iter().zip(shown).zip(printed) {
            if shown.starts_with('…') {
                assert_eq!(printed.lines().count(), shown.lines().count(), "{command}");
            } else {
                assert_eq!(printed, shown, "{command}");
            }
        }
    }

    #[test]
    fn the_readmes_commands_succeed() {
        let lines = blocks(include_str!("../../README.md"), "sh").into_iter().flat_map(str::lines);
        let commands: Vec<_> = lines.filter(|line| !line.starts_with("make ")).collect();
        let printed = run("readme", &commands);
        assert!(
            printed.contains(&"42\n".to_owned()) && printed.contains(&"only here\n".to_owned()),
            "{printed:#?}"
        );
    }
}
