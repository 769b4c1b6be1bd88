//! `-e` and `--env-file`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};

#[derive(clap::Args, Clone, Debug, Default)]
pub struct Variables {
    /// Set an environment variable; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_flag)]
    pub env: Vec<(String, String)>,
    /// Set the variables of a file with one NAME=VALUE a line; may be repeated
    #[arg(long, value_name = "FILE")]
    pub env_file: Vec<PathBuf>,
}

pub fn parse_flag(text: &str) -> Result<(String, String), &'static str> {
    let (name, value) =
        text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("expected NAME=VALUE")?;
    Ok((name.into(), value.into()))
}

impl Variables {
    /// A later file overrides an earlier one, and `-e` them all.
    pub fn read(&self) -> Result<BTreeMap<String, String>> {
        let mut all = BTreeMap::new();
        for path in &self.env_file {
            let read = || parse_file(&fs::read_to_string(path)?);
            all.extend(read().with_context(|| format!("cannot read {}", path.display()))?);
        }
        all.extend(self.env.iter().cloned());
        Ok(all)
    }
}

/// The `dotenvy` crate would replace `$WORD` in a password, and quotes a bad line, value and all, in its error.
fn parse_file(text: &str) -> Result<Vec<(String, String)>> {
    ensure!(!text.contains('\0'), "it is not UTF-8 text; save it as that");
    let text = text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let mut lines = text.lines().zip(1..);
    let mut variables = Vec::new();
    while let Some((line, number)) = lines.next() {
        let line = line.trim_start();
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let line = line.strip_prefix("export ").unwrap_or(line);
        let (name, value) = line.split_once('=').map_or((line, None), |(name, value)| (name, Some(value)));
        let name = name.trim();
        let is_name =
            !name.is_empty() && name.chars().all(|next| next.is_alphanumeric() || "_.-".contains(next));
        ensure!(is_name, "line {number} is not NAME=VALUE");
        let value = match value {
            Some(value) => parse_value(value, lines.by_ref().map(|(line, _)| line)),
            None => env::var(name).context("it has no value, and neither has the environment"),
        };
        variables.push((name.to_owned(), value.with_context(|| format!("line {number}"))?));
    }
    Ok(variables)
}

/// A quoted value may go on in `later` lines.
fn parse_value<'a>(text: &'a str, later: impl Iterator<Item = &'a str>) -> Result<String> {
    let Some(quote) = text.trim_start().chars().next().filter(|first| ['"', '\''].contains(first)) else {
        // Docker keeps this as part of the value, and Compose takes it for a comment.
        let is_ambiguous = text.contains(" #") || text.contains("\t#");
        ensure!(!is_ambiguous, "a # follows the value; put the value in quotes");
        return Ok(text.trim().to_owned());
    };
    let mut value = String::new();
    for line in [&text.trim_start()[1..]].into_iter().chain(later) {
        let mut rest = line.chars();
        while let Some(next) = rest.next() {
            match next {
                _ if next == quote => {
                    let after = rest.as_str().trim();
                    ensure!(after.is_empty() || after.starts_with('#'), "text follows the closing quote");
                    return Ok(value);
                }
                '\\' if quote == '"' && rest.as_str().starts_with(['n', '"', '\\', '$']) => {
                    value.extend(rest.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped }));
                }
                _ => value.push(next),
            }
        }
        value.push('\n');
    }
    bail!("a closing {quote} is missing")
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_file_reads_as_people_save_it() {
        let clean = "A=1\nB=two words\nC=pa$s#1\nD=\nE=\"x\\ny\"\n";
        let typed = "\u{feff}# note\r\n\r\nexport A = 1 \r\n B='two words' # why\r\nC=\"pa$s#1\"\r\nD=''\r\nE=\"x\r\ny\"";
        let values = Vec::from_iter(parse_file(clean).unwrap().into_iter().map(|(_, value)| value));
        assert_eq!(values, ["1", "two words", "pa$s#1", "", "x\ny"]);
        assert_eq!(parse_file(typed).unwrap(), parse_file(clean).unwrap());
    }

    #[test]
    fn a_refusal_names_the_line_and_not_the_value() {
        for bad in ["B=secret # why", "B='secret", "B='secret'x", "B: secret", "=secret", "FORKLING_NOT_SET"]
        {
            let error = format!("{:#}", parse_file(&format!("A=1\n{bad}\n")).unwrap_err());
            assert!(error.starts_with("line 2") && !error.contains("secret"), "{error}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn any_value_can_be_quoted(value in "[a-z '\"\\\\$#=\né]{0,20}") {
            let quoted = value.replace('\\', r"\\").replace('"', "\\\"");
            prop_assert_eq!(parse_file(&format!("A=\"{quoted}\"")).unwrap(), [("A".to_owned(), value)]);
        }
    }
}
