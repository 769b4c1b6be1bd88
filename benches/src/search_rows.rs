//! The probe rows for the steps of a search.

use anyhow::Result;

use crate::clock::sample;
use crate::probe_rows::{after_small_changes, clean, dirty, finish, ping, rest, subjects, usual};
use crate::subject::{Vm, alternate};
use crate::{Bench, Row};

pub fn checkpoint(bench: &Bench) -> Result<Vec<Row>> {
    after_small_changes(bench, "checkpoint", 100, |subject, vm, _| {
        Ok(sample(|| subject.checkpoint(vm).and_then(|_| ping(subject, vm)))?.0)
    })
}

/// With `past_one`, Forkling's guest has taken a later checkpoint, so what it falls back to changes, durably.
fn rollbacks(bench: &Bench, name: &str, past_one: bool) -> Result<Row> {
    let guest = usual(bench, true);
    let subjects = subjects(bench, &guest)?;
    let prepare = |side: usize| -> Result<(Vm, String)> {
        let mut vm = clean(bench, &*subjects[side])?;
        // The second step of a search. After the first, Forkling expects the same pages to be written again.
        let mut step =
            |number| dirty(&*subjects[side], &mut vm, number).and_then(|()| subjects[side].checkpoint(&vm));
        step(0).and_then(|_| step(1)).map(|checkpoint| (vm, checkpoint))
    };
    let starts = (0..subjects.len()).map(prepare).collect::<Result<Vec<_>>>()?;
    let samples = alternate(subjects.len(), bench.samples(100), |side, step| {
        let subject = &*subjects[side];
        let (start, checkpoint) = &starts[side];
        dirty(subject, &mut start.clone(), step + 2)?;
        if past_one && subject.has_ancestry() {
            subject.checkpoint(start)?;
        }
        rest(subject)?;
        Ok(sample(|| subject.rollback(start, checkpoint).and_then(|()| ping(subject, &mut start.clone())))?.0)
    })?;
    subjects.iter().zip(starts).try_for_each(|(subject, (vm, _))| finish(&**subject, vm))?;
    Ok(Row::against_peer(bench, name, &guest, &samples))
}

pub fn rollback(bench: &Bench) -> Result<Vec<Row>> {
    Ok(vec![rollbacks(bench, "rollback", false)?, rollbacks(bench, "rollback-further", true)?])
}
