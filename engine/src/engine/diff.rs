//! `diff`: what it takes to get from one state to another.

use super::Engine;
use crate::compare::{View, compare};
use crate::replication::Readable;
use crate::util::in_parallel;
use crate::{Diff, DiffOptions, Result};

impl Engine {
    /// What it takes to get from one sandbox or checkpoint to another. Neither is changed or woken.
    pub fn diff(&self, from: &str, to: &str, options: &DiffOptions) -> Result<Diff> {
        let selection = options.selection()?;
        let sides = [
            (from, self.replicator.find_to_read(&self.project, from)?),
            (to, self.replicator.find_to_read(&self.project, to)?),
        ];
        let view = |(name, side): &(&str, Readable)| {
            View::of(&self.sandboxes, &side.named, &selection.roots)
                .map_err(|error| error.during(format_args!("cannot look into {name}")))
        };
        let views = in_parallel(&sides, view).into_iter().collect::<Result<Vec<_>>>()?;
        // Or a slip of the keyboard would pass for no change.
        for root in &selection.roots {
            let exists = views.iter().any(|view| view.files.contains_key(root));
            ensure!(exists, invalid!("{root} is on the disk of neither {from} nor {to}"));
        }
        compare(&views[0], &views[1], options, &selection)
            .map_err(|error| views.iter().fold(error, |error, view| view.explain(error)))
    }
}
