//! `tree`.

use std::collections::HashMap;

use anyhow::Result;
use forkling_engine::{HolderKind, TreeNode, format_size};

use crate::output::{age, or_dash, print, print_json, table};
use crate::session::Session;

/// Beyond this indent the last sibling goes straight below its parent too, so that a long search stays narrow.
const MAX_INDENT: usize = 16;

pub fn tree(session: &Session, root: Option<&str>, json: bool) -> Result<u8> {
    let nodes = match root {
        Some(root) => session.client_for(root)?.tree(Some(root))?,
        None => session.list(|client| client.tree(None))?,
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

    let mut rows = vec![["NODE", "NAME", "STATE", "AGE", "ADDED", "OWN", "AT"].map(str::to_owned)];
    while let Some((place, lead, indent)) = waiting.pop() {
        let node = &nodes[place];
        if rows.len() > 1 && place_of(&node.origin).is_none() {
            rows.push(Default::default());
        }
        let mark = if node.kind == HolderKind::Sandbox { '●' } else { '○' };
        let head = node.head.as_ref().map(|id| {
            place_of(&node.head).and_then(|head| nodes[head].name.clone()).unwrap_or_else(|| short(id))
        });
        let [name, head] = [node.name.clone(), head].map(or_dash);
        let [added, own] = [node.added_bytes, node.own_bytes].map(format_size);
        let label = format!("{lead}{mark} {}", short(&node.id));
        rows.push([label, name, node.state.clone(), age(&node.created_at), added, own, head]);

        let trunk = children[place].iter().copied().max_by_key(|child| sizes[*child]);
        let branches_off = children[place].len() > 1 && indent.chars().count() < MAX_INDENT;
        let (corner, below) = if branches_off { ("└─", "  ") } else { ("", "") };
        waiting.extend(trunk.map(|trunk| (trunk, format!("{indent}{corner}"), format!("{indent}{below}"))));
        let branches = children[place].iter().rev().filter(|child| Some(**child) != trunk);
        waiting.extend(branches.map(|child| (*child, format!("{indent}├─"), format!("{indent}│ "))));
    }
    table(&rows)
}

fn short(id: &str) -> String {
    id.chars().take(12).collect()
}
