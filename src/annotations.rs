//! The flags that put labels and scores on sandboxes and checkpoints.

use forkling_engine::Annotations;

use crate::variables::parse_flag;

#[derive(clap::Args)]
#[group(skip)]
pub struct AnnotationFlags {
    /// Add or change a label; may be repeated
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = parse_flag, group = "changes")]
    labels: Vec<(String, String)>,
    /// Remove a label; may be repeated
    #[arg(long, value_name = "NAME", group = "changes")]
    unlabel: Vec<String>,
    /// How good its state is, for `tree`; higher is better
    #[arg(long, value_name = "NUMBER|off", value_parser = parse_score, allow_hyphen_values = true, group = "changes")]
    score: Option<Score>,
}

#[derive(Clone)]
struct Score(Option<f64>);

pub fn parse_number(text: &str) -> Result<f64, String> {
    text.trim()
        .parse()
        .ok()
        .filter(|number: &f64| number.is_finite())
        .ok_or_else(|| "write a number, such as -1.5".into())
}

fn parse_score(text: &str) -> Result<Score, String> {
    if text.eq_ignore_ascii_case("off") {
        Ok(Score(None))
    } else {
        parse_number(text).map(|it| Score(Some(it)))
    }
}

impl From<AnnotationFlags> for Annotations {
    fn from(AnnotationFlags { labels, unlabel, score }: AnnotationFlags) -> Self {
        let mut changes = Self::default();
        let added = labels.into_iter().map(|(name, value)| (name, Some(value)));
        changes.labels = unlabel.into_iter().map(|name| (name, None)).chain(added).collect();
        changes.score = score.map(|Score(score)| score);
        changes
    }
}
