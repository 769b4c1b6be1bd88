//! Holds projects to their quotas. Only what is new is refused, so nothing that runs is harmed.

use std::collections::HashMap;
use std::sync::Arc;
use std::thread::sleep;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::util::jitter;
use crate::{Error, ErrorKind, Project, Quota, Result, SandboxId, Shape, format_size};

/// Counting stored bytes reads the whole store's folder, so a count that leaves room stands for this long.
const STORED_LASTS: Duration = Duration::from_secs(1);

/// Guests that run or are about to, each with its shape.
pub(crate) type Demand = Vec<(SandboxId, Shape)>;

/// Two daemons that race for a project's last place may each see the other's start. They then try again.
const ATTEMPTS: u32 = 6;
const BACKOFF: Duration = Duration::from_millis(20);

/// What a project has on one or more daemons.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Guests {
    pub running: Demand,
    pub starting: Demand,
}

#[derive(Default)]
pub(crate) struct Quotas {
    starting: Mutex<HashMap<Project, Vec<Arc<Demand>>>>,
    stored: Mutex<HashMap<Project, (Instant, u64)>>,
    /// When each project's requests so far will have been paid for.
    paid_until: Mutex<HashMap<Project, Instant>>,
}

/// Counts guests against their project's quota until they are listed as running.
pub(crate) struct Admission<'a>(&'a Quotas, Project, Arc<Demand>);

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let Self(quotas, project, demand) = self;
        if let Some(starting) = quotas.starting.lock().get_mut(project) {
            starting.retain(|other| !Arc::ptr_eq(other, demand));
        }
    }
}

fn refusal(project: &Project, limit: String, needed: String) -> Error {
    Error::new(
        ErrorKind::Quota,
        format!("the project {project} has a quota of {limit}, and this would need {needed}"),
    )
}

/// How many guests there are, their vCPUs and their memory. One that comes twice counts once, at its larger size.
fn totals<'a>(guests: impl Iterator<Item = &'a (SandboxId, Shape)>) -> [u64; 3] {
    let mut sizes = HashMap::<_, [u64; 2]>::new();
    for (id, shape) in guests {
        let size = sizes.entry(id).or_default();
        *size = [shape.cpus.into(), size[1].max(shape.memory_bytes)];
    }
    sizes.values().fold([0; 3], |[count, cpus, memory], size| [count + 1, cpus + size[0], memory + size[1]])
}

fn limits(quota: Quota) -> [Option<u64>; 3] {
    [quota.running, quota.vcpus, quota.memory_bytes]
}

fn check(project: &Project, quota: Quota, present: &[&Demand], wanted: &Demand) -> Result<()> {
    let present = || present.iter().copied().flatten();
    let [before, after] = [totals(present()), totals(present().chain(wanted))];
    let words: [fn(u64) -> String; 3] = [
        |count| format!("{count} running sandboxes"),
        |count| format!("{count} vCPUs"),
        |bytes| format!("{} of memory", format_size(bytes)),
    ];
    for (index, limit) in limits(quota).into_iter().enumerate() {
        if let Some(limit) = limit.filter(|limit| after[index] > before[index].max(*limit)) {
            return Err(refusal(project, words[index](limit), words[index](after[index])));
        }
    }
    Ok(())
}

impl Quotas {
    /// `running` gives the project's guests that are listed.
    pub fn admit(
        &self,
        project: &Project,
        quota: Quota,
        wanted: Demand,
        running: impl FnOnce() -> Demand,
    ) -> Result<Admission<'_>> {
        let mut starting = self.starting.lock();
        let starting = starting.entry(project.clone()).or_default();
        if limits(quota) != [None; 3] {
            let running = running();
            check(
                project,
                quota,
                &Vec::from_iter(starting.iter().map(|it| &**it).chain([&running])),
                &wanted,
            )?;
        }
        let wanted = Arc::new(wanted);
        starting.push(wanted.clone());
        Ok(Admission(self, project.clone(), wanted))
    }

    /// The same in a fleet. A start counts here before `elsewhere` is asked, so of two that race, one sees the other.
    pub fn admit_among(
        &self,
        project: &Project,
        quota: Quota,
        wanted: Demand,
        running: impl Fn() -> Demand,
        elsewhere: impl Fn() -> Guests,
    ) -> Result<Admission<'_>> {
        let mut attempt = 1;
        loop {
            let admission = self.admit(project, Quota::default(), wanted.clone(), Vec::new)?;
            if limits(quota) == [None; 3] {
                return Ok(admission);
            }
            let here = self.guests_before(project, Some(&admission), &running);
            let there = elsewhere();
            let settled = [&here.running, &here.starting, &there.running];
            let Err(refusal) = check(project, quota, &[&settled[..], &[&there.starting]].concat(), &wanted)
            else {
                return Ok(admission);
            };
            drop(admission);
            ensure!(
                attempt < ATTEMPTS && check(project, quota, &[settled[0], settled[2]], &wanted).is_ok(),
                refusal
            );
            sleep(jitter(BACKOFF * (1 << attempt)));
            attempt += 1;
        }
    }

    /// The project's guests here. With `own`, only the starts that came before that one.
    pub fn guests_before(
        &self,
        project: &Project,
        own: Option<&Admission<'_>>,
        running: impl FnOnce() -> Demand,
    ) -> Guests {
        let starting = self.starting.lock();
        let is_earlier = |demand: &&Arc<Demand>| own.is_none_or(|own| !Arc::ptr_eq(demand, &own.2));
        let earlier = starting.get(project).into_iter().flatten().take_while(is_earlier);
        Guests { starting: earlier.flat_map(|demand| demand.iter().cloned()).collect(), running: running() }
    }

    /// How many of the project's starts and builds are under way.
    pub fn starting(&self, project: &Project) -> usize {
        self.starting.lock().get(project).map_or(0, Vec::len)
    }

    /// Refuses what needs `more` bytes, or with 0 any that it will come to need.
    pub fn check_stored(
        &self,
        project: &Project,
        quota: Quota,
        more: u64,
        count: impl FnOnce() -> Result<u64>,
    ) -> Result<()> {
        let Some(limit) = quota.stored_bytes else { return Ok(()) };
        let fits = |stored: u64| stored.saturating_add(more) <= limit;
        let known = self.stored.lock().get(project).copied();
        if more == 0 && known.is_some_and(|(time, stored)| time.elapsed() < STORED_LASTS && fits(stored)) {
            return Ok(());
        }
        let needed = count()?.saturating_add(more);
        self.stored.lock().insert(project.clone(), (Instant::now(), needed));
        ensure!(
            needed <= limit,
            refusal(
                project,
                format!("{} stored", format_size(limit)),
                format!("over {}", format_size(needed))
            )
        );
        Ok(())
    }

    pub fn count_request(&self, project: &Project, quota: Quota, now: Instant) -> Result<()> {
        let Some(rate) = quota.requests_per_second else { return Ok(()) };
        let second = Duration::from_secs(1);
        let mut all = self.paid_until.lock();
        let paid_until = all.entry(project.clone()).or_insert(now);
        let cost = second.checked_div(rate.try_into().unwrap_or(u32::MAX));
        let next = cost.map(|cost| now.max(*paid_until) + cost).filter(|next| *next <= now + second);
        let too_fast =
            || format!("the project {project} has a quota of {rate} requests a second; try again shortly");
        *paid_until = next.ok_or_else(|| Error::new(ErrorKind::RateLimited, too_fast()))?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_guest_counts_once_and_one_that_asks_for_nothing_new_is_let_through() {
        let (quotas, project) = (Quotas::default(), Project::default());
        let [a, b, c] = [(); 3].map(|()| vec![(SandboxId::random(), Shape::default())]);
        let quota = |running| Quota { running: Some(running), ..Quota::default() };
        let _starting = quotas.admit(&project, quota(2), a.clone(), Vec::new).unwrap();
        let second = quotas.admit(&project, quota(2), b, || a.clone()).unwrap();
        assert!(quotas.admit(&project, quota(2), c.clone(), Vec::new).is_err());
        assert!(quotas.admit(&project, quota(0), a, Vec::new).is_ok());
        drop(second);
        assert!(quotas.admit(&project, quota(2), c, Vec::new).is_ok());
    }

    #[test]
    fn a_seconds_requests_may_come_at_once() {
        let (quotas, project, start) = (Quotas::default(), Project::default(), Instant::now());
        let quota = Quota { requests_per_second: Some(10), ..Quota::default() };
        let taken = |ms| {
            (0..99)
                .filter(|_| quotas.count_request(&project, quota, start + Duration::from_millis(ms)).is_ok())
                .count()
        };
        assert_eq!([0, 250, 9000].map(taken), [10, 2, 10]);
    }
}
