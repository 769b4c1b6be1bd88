//! The tools that compare states and try things from them.

use std::fmt::Write;

use anyhow::Result;
use forkling_engine::{Annotations, DiffOptions, EachOptions, TreeOptions, Trial};
use rmcp::model::CallToolResult;

use super::arguments::{Annotate, Diff, Each, Tree};
use super::call::{Call, said};
use super::commands::TIMEOUT_SECONDS;
use crate::{compare, tree};

pub fn diff(call: &Call, given: Diff) -> Result<CallToolResult> {
    let mut options = DiffOptions::default();
    (options.paths, options.patches, options.exclude) = (given.paths, given.patches, given.exclude);
    (options.gitignore, options.relative) = (given.gitignore, given.relative);
    let diff = call.session.client()?.diff(&call.find(&given.from)?, &call.find(&given.to)?, &options)?;
    let text = diff.patch.clone().unwrap_or_else(|| compare::lines(&diff).join("\n"));
    Ok(call.said(if text.is_empty() { "no differences".to_owned() } else { text }))
}

pub fn each(call: &Call, given: Each) -> Result<CallToolResult> {
    let mut options = EachOptions::default();
    (options.commands, options.workdir) = (given.commands, given.workdir);
    (options.keep_first, options.keep_best, options.score) = (given.keep_first, given.keep_best, given.score);
    options.timeout_ms = Some(u64::from(given.timeout_seconds.unwrap_or(TIMEOUT_SECONDS)) * 1000);
    let mut diff = DiffOptions::default();
    diff.paths = given.paths;
    options.diff = (!diff.paths.is_empty()).then_some(diff);
    let source = call.find(&given.source)?;
    let trials =
        call.session.client()?.each_until(&source, &options, &|| call.cancellation.is_cancelled())?;
    let kept = Vec::from_iter(trials.iter().filter_map(|trial| Some(trial.kept.as_ref()?.as_str())));
    kept.iter().try_for_each(|id| call.scope.add(id))?;
    call.undo_if_cancelled(&kept)?;
    // The summary comes first, so that it is in the part that is shown.
    let details = trials.iter().enumerate().map(|(place, trial)| details(place + 1, trial));
    Ok(call.said(compare::table_of(&trials) + &String::from_iter(details)))
}

fn details(number: usize, Trial { error, stdout, stderr, files, .. }: &Trial) -> String {
    let files = Vec::from_iter(files.iter().flatten().map(compare::summary)).join("\n");
    let mut text = String::new();
    for (title, part) in [
        ("error", error.as_deref().unwrap_or("")),
        ("output", stdout),
        ("standard error", stderr),
        ("files", &files),
    ] {
        if !part.is_empty() {
            let _ = write!(text, "\n\n[command {number}: {title}]\n{}", part.trim_end());
        }
    }
    text
}

pub fn annotate(call: &Call, Annotate { target, labels, score }: Annotate) -> Result<CallToolResult> {
    // A model that could set this label could hand a sandbox to another scope.
    anyhow::ensure!(!labels.contains_key(super::scope::MADE_BY), "that label is the server's own");
    let mut changes = Annotations::default();
    (changes.labels, changes.score) = (labels, score.map(Some));
    call.session.client()?.annotate(&call.find(&target)?, &changes)?;
    Ok(said("noted"))
}

pub fn tree(call: &Call, Tree { root, labels, min_score, best }: Tree) -> Result<CallToolResult> {
    let root = root.map(|root| call.find(&root)).transpose()?;
    let mut nodes = call.scope.tree(&call.session, root.as_deref())?;
    let mut options = TreeOptions::default();
    (options.labels, options.min_score, options.best) = (labels, min_score, best);
    options.filter(&mut nodes);
    Ok(call.said(tree::draw(&nodes)))
}
