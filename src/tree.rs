//! `tree`.

use std::collections::HashMap;

use anyhow::Result;
use forkling_engine::{HolderKind, TreeNode, TreeOptions, format_size};

use crate::annotations::parse_number;
use crate::output::{age, or_dash, print, print_json, printable, table_without_empty};
use crate::session::Session;

/// Beyond this indent the last sibling goes straight below its parent too, so that a long search stays narrow.
const MAX_INDENT: usize = 16;
/// A label's value is cut to this many characters.
const MAX_VALUE: usize = 40;

#[derive(clap::Args)]
pub struct TreeArguments {
    /// Show only what descends from this
    #[arg(value_name = "SB|CP")]
    root: Option<String>,
    /// Show only those with this label, and their ancestors; may be repeated
    #[arg(short, long = "label", value_name = "NAME[=VALUE]")]
    labels: Vec<String>,
    /// Likewise, those with at least this score
    #[arg(long, value_name = "NUMBER", value_parser = parse_number, allow_hyphen_values = true)]
    min_score: Option<f64>,
    /// Likewise, the N with the highest scores
    #[arg(long, value_name = "N")]
    best: Option<usize>,
    #[arg(long)]
    json: bool,
}

pub fn tree(
    session: &Session,
    TreeArguments { root, labels, min_score, best, json }: TreeArguments,
) -> Result<u8> {
    let mut options = TreeOptions::default();
    (options.labels, options.min_score, options.best) = (labels, min_score, best);
    let nodes = match root.as_deref() {
        Some(root) => session.client_for(root)?.tree_with(Some(root), &options)?,
        None => session.list(|client| client.tree_with(None, &options))?,
    };
    if json { print_json(&nodes) } else { print(draw(&nodes)).map(|()| 0) }
}

/// An only child goes straight below its parent. Siblings branch off, the largest family last.
pub fn draw(nodes: &[TreeNode]) -> String {
    let places: HashMap<_, _> =
        nodes.iter().enumerate().map(|(place, node)| (node.id.as_str(), place)).collect();
    let place_of = |id: &Option<String>| places.get(id.as_deref()?).copied();
    let mut children = vec![Vec::new(); nodes.len()];
    let mut order = Vec::new();
    for (place, node) in nodes.iter().enumerate() {
        place_of(&node.origin).map_or(&mut order, |origin| &mut children[origin]).push(place);
    }
    let mut waiting: Vec<_> = order.iter().rev().map(|root| (*root, String::new(), String::new())).collect();
    let mut next = 0;
    let mut sizes = vec![1; nodes.len()];
    while let Some(&place) = order.get(next) {
        order.extend(&children[place]);
        next += 1;
    }
    for &place in order.iter().rev() {
        place_of(&nodes[place].origin).inspect(|origin| sizes[*origin] += sizes[place]);
    }

    let mut rows = Vec::new();
    while let Some((place, lead, indent)) = waiting.pop() {
        let node = &nodes[place];
        if !rows.is_empty() && place_of(&node.origin).is_none() {
            rows.push(Default::default());
        }
        let mark = if node.kind == HolderKind::Sandbox { '●' } else { '○' };
        let head = node.head.as_ref().map(|id| {
            place_of(&node.head).and_then(|head| nodes[head].name.clone()).unwrap_or_else(|| short(id))
        });
        let [name, head] = [node.name.clone(), head].map(or_dash);
        let [added, own] = [node.added_bytes, node.own_bytes].map(format_size);
        let label = format!("{lead}{mark} {}", short(&node.id));
        let score = or_dash(node.score.map(|score| score.to_string()));
        let labels = own_labels(node, place_of(&node.origin).map(|origin| &nodes[origin]));
        rows.push([label, name, node.state.clone(), age(&node.created_at), added, own, head, score, labels]);

        let trunk = children[place].iter().copied().max_by_key(|child| sizes[*child]);
        let branches_off = children[place].len() > 1 && indent.chars().count() < MAX_INDENT;
        let (corner, below) = if branches_off { ("└─", "  ") } else { ("", "") };
        waiting.extend(trunk.map(|trunk| (trunk, format!("{indent}{corner}"), format!("{indent}{below}"))));
        let branches = children[place].iter().rev().filter(|child| Some(**child) != trunk);
        waiting.extend(branches.map(|child| (*child, format!("{indent}├─"), format!("{indent}│ "))));
    }
    let header = ["NODE", "NAME", "STATE", "AGE", "ADDED", "OWN", "AT", "SCORE", "LABELS"];
    table_without_empty(&["SCORE", "LABELS"], header, rows.into_iter())
}

/// Those that the node above it does not have too.
fn own_labels(node: &TreeNode, above: Option<&TreeNode>) -> String {
    let own =
        node.labels.iter().filter(|(name, value)| above.and_then(|it| it.labels.get(*name)) != Some(value));
    let shown = |(name, value): (&String, &String)| {
        let cut = if value.chars().count() > MAX_VALUE { "…" } else { "" };
        printable(&format!("{name}={value:.MAX_VALUE$}{cut}"))
    };
    Vec::from_iter(own.map(shown)).join(", ")
}

fn short(id: &str) -> String {
    id.chars().take(12).collect()
}
