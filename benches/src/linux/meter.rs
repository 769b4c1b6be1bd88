//! Runs one side's rounds of a row, and accounts for all that the host does in them.
//!
//! A round's busy time has three parts: the timed span, the other requests, and the rest. The rest is "off the
//! path": background work, teardown, and processes started ahead.

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::Result;

use super::counters::{Counters, FOLDER};
use super::host::HostWatch;
use super::side::Side;
use crate::Clock;
use crate::clock::{Sample, sample};
use crate::row::{Figures, millis, percentiles, phases};

/// Outlasts the delay of background work that starts when guests go quiet.
const QUIET_SPAN: Duration = Duration::from_millis(200);

/// One side's results.
pub struct Outcome {
    pub unit: &'static str,
    pub values: Vec<f64>,
    pub phases: Figures,
    pub details: Figures,
    pub notes: Vec<String>,
}

/// Which rounds a row has, and what a round's value is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Plan {
    /// A round that is thrown away, the samples, and a round in which the side is asked for its phases. Asking
    /// disturbs it, so no sample does. The value is the timed span.
    Latency,
    /// The same without the last round, for long work.
    LongLatency,
    /// The same, but the value is all of a round's busy time, delayed work included. The side's phases are those of
    /// the round that is thrown away.
    BusyTime,
    /// Only the samples, for rounds that each leave something behind.
    SamplesOnly,
}

/// What one round measured. Several spans in a round add up.
#[derive(Default)]
struct Round {
    timed: Sample,
    figures: Figures,
    /// The host's busy time during requests, and during what is not counted at all.
    on_path: f64,
    /// `Some` in the round that asks the side for its phases.
    side_phases: Option<Figures>,
    /// What the side's caches held before the timed span of that round.
    caches: Figures,
}

/// Drives one side.
pub struct Meter<'a> {
    /// What is done to it directly during a round counts as off the path.
    pub side: &'a mut dyn Side,
    watch: &'a mut HostWatch,
    clock: Clock,
    round: Round,
}

impl<'a> Meter<'a> {
    pub fn new(side: &'a mut dyn Side, watch: &'a mut HostWatch, clock: Clock) -> Self {
        Self { side, watch, clock, round: Round::default() }
    }

    /// The name of a figure in the clock's unit.
    pub fn time_name(&self, name: &str) -> String {
        format!("{name}_{}", self.clock.unit().to_lowercase())
    }

    /// Runs `work` as the span that the row is about.
    pub fn timed<T>(&mut self, work: impl FnOnce(&mut dyn Side) -> Result<T>) -> Result<T> {
        let mut phases_before = None;
        if self.round.side_phases.is_some() {
            self.round.caches = self.side.caches()?;
            phases_before = self.side.phase_totals()?;
        }
        let before = self.watch.unobserved(Counters::read);
        let busy_before = self.round.on_path;
        let (span, result) = self.on_path(work)?;
        let after = self.watch.unobserved(Counters::read);

        self.round.timed.total += span.total;
        if self.clock == Clock::Counted {
            // Idle time passes in real time, so this much of the span is not instructions.
            let idle = millis(span.total) - (self.round.on_path - busy_before);
            self.add("idle_ms".into(), idle.max(0.0));
        }
        for (name, time) in span.phases {
            *self.round.timed.phases.entry(name).or_default() += time;
        }
        if let Some([exits, faults]) = after.zip(before).and_then(|(after, before)| after.since(&before)) {
            self.add("exits".into(), exits as f64);
            self.add("page_faults".into(), faults as f64);
        }
        if let Some(before) = phases_before {
            self.round.side_phases = self.side.phase_totals()?.map(|after| growth(&before, after));
        }
        Ok(result)
    }

    /// Runs another request of the round, whose time the row gives under `name`.
    pub fn request<T>(&mut self, name: &str, work: impl FnOnce(&mut dyn Side) -> Result<T>) -> Result<T> {
        let (span, result) = self.on_path(work)?;
        self.add(self.time_name(name), millis(span.total));
        Ok(result)
    }

    /// Runs `work` without counting it anywhere.
    pub fn uncounted(&mut self, work: impl FnOnce(&mut dyn Side) -> Result<()>) -> Result<()> {
        self.on_path(work).map(drop)
    }

    fn on_path<T>(&mut self, work: impl FnOnce(&mut dyn Side) -> Result<T>) -> Result<(Sample, T)> {
        let before = self.watch.busy()?;
        let measured = sample(|| work(self.side))?;
        self.round.on_path += self.watch.busy()? - before;
        Ok(measured)
    }

    fn add(&mut self, name: String, value: f64) {
        *self.round.figures.entry(name).or_default() += value;
    }

    /// Lets the side get ready for the next request, and waits until the host is quiet.
    pub fn rest(&mut self) -> Result<()> {
        self.side.tidy()?;
        self.watch.wait_until_quiet(QUIET_SPAN)
    }

    /// Also waits for the work that the side puts off for longer.
    pub fn rest_fully(&mut self) -> Result<()> {
        self.side.tidy()?;
        self.watch.wait_until_quiet(QUIET_SPAN + self.side.longest_delay())
    }

    /// Runs `round` as the plan says, with a rest after each. The host must be quiet before the first.
    pub fn rounds(
        &mut self,
        plan: Plan,
        samples: usize,
        mut round: impl FnMut(&mut Self) -> Result<()>,
    ) -> Result<Outcome> {
        let mut whole_round = Figures::new();
        if plan != Plan::SamplesOnly {
            let before = if plan == Plan::BusyTime { self.side.phase_totals()? } else { None };
            self.rest()?;
            round(self)?;
            self.rest_fully()?;
            if let Some(before) = before {
                whole_round = growth(&before, self.side.phase_totals()?.unwrap_or_default());
            }
        }
        let mut rounds = Vec::new();
        let mut off_path = 0.0;
        for number in 1..=samples {
            self.round = Round::default();
            let before = self.watch.busy()?;
            round(self)?;
            if plan == Plan::BusyTime || number == samples {
                self.rest_fully()?;
            } else {
                self.rest()?;
            }
            let busy = self.watch.busy()? - before;
            off_path += busy - self.round.on_path;
            let value = if plan == Plan::BusyTime { busy } else { millis(self.round.timed.total) };
            rounds.push((value, std::mem::take(&mut self.round)));
        }

        let mut outcome = self.summarise(rounds);
        outcome.phases.extend(whole_round);
        // A mean, since delayed work falls into few of the rounds.
        outcome.details.insert(self.time_name("off_path"), off_path.max(0.0) / samples as f64);
        outcome.details.extend(self.side.caches()?);
        if plan == Plan::Latency && self.side.phase_totals()?.is_some() {
            self.round.side_phases = Some(Figures::new());
            round(self)?;
            outcome.phases.extend(self.round.side_phases.take().unwrap_or_default());
            // The worker that a request claims is no longer in the cache afterwards.
            for (name, before) in std::mem::take(&mut self.round.caches) {
                let held = outcome.details.entry(name).or_default();
                *held = held.max(before);
            }
        }
        Ok(outcome)
    }

    fn summarise(&self, rounds: Vec<(f64, Round)>) -> Outcome {
        let mut values = Vec::new();
        let mut spans = Vec::new();
        let mut figures = BTreeMap::<String, Vec<f64>>::new();
        for (value, round) in rounds {
            values.push(value);
            spans.push(round.timed);
            for (name, figure) in round.figures {
                figures.entry(name).or_default().push(figure);
            }
        }
        let details: Figures = figures.into_iter().map(|(name, all)| (name, percentiles(all)[0])).collect();
        let mut notes = Vec::new();
        if !details.contains_key("exits") {
            notes.push(format!("exits and page faults are missing, since {FOLDER} cannot be read"));
        }
        if self.watch.gave_up {
            notes.push("the host never went quiet, so these figures include other work".to_owned());
        }
        Outcome { unit: self.clock.unit(), values, phases: phases(&spans), details, notes }
    }
}

/// The totals that have grown, each by how much.
fn growth(before: &Figures, mut after: Figures) -> Figures {
    after.retain(|name, total| {
        *total -= before.get(name).copied().unwrap_or_default();
        *total > 0.0
    });
    after
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_phases_that_ran_are_reported() {
        let before = Figures::from([("boot".into(), 900.0), ("restore".into(), 4.0)]);
        let after = Figures::from([("boot".into(), 900.0), ("restore".into(), 6.0), ("greet".into(), 1.0)]);
        assert_eq!(growth(&before, after), Figures::from([("restore".into(), 2.0), ("greet".into(), 1.0)]));
    }
}
