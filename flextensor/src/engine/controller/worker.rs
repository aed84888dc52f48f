//! The controller's thread, and what it does when it is woken.

use super::{Controller, Limit};
use crate::engine::callers::Ended;
use crate::profile::Pass;
use crate::sources::{Batch, Pool, Turn, hold_off_exit, trim_heap};
use crate::sync::Mutex;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// Timed passes that the device may be behind by.
const MOST_TRACES: usize = 4;
/// From here on, what measuring and planning free comes to some megabytes, which `malloc` would keep.
const MANY_WEIGHTS: usize = 20_000;

pub struct Worker {
    pool: Pool,
    latest: Mutex<Option<Arc<Batch>>>,
}

impl Worker {
    pub fn new() -> Self {
        Self { pool: Pool::new("flextensor-plan", 1), latest: Mutex::default() }
    }

    pub fn wake(&self, controller: &Arc<Controller>) {
        let (mut latest, controller) = (self.latest.lock(), controller.clone());
        if latest.as_ref().is_none_or(|batch| batch.times().is_some()) {
            let job = move || {
                controller.work();
                Ok(())
            };
            *latest = Some(self.pool.submit(vec![Box::new(job)], None, Turn::InOrder, 0));
        }
    }

    pub fn wait(&self) {
        let latest = self.latest.lock().clone();
        latest.into_iter().for_each(|batch| drop(batch.wait()));
    }

    /// Called by the operator that begins the next pass. If it `may_wait`, it does so in three cases: when the plan is not for the
    /// weights that there are, when a whole pass of a new loop has gone by since that loop was to be planned for, and when
    /// packing has had to share the disk for too long.
    pub fn end_pass(
        &self,
        controller: &Arc<Controller>,
        mut ended: Ended,
        streams: bool,
        models: usize,
        may_wait: bool,
    ) {
        controller.device().trim(false);
        // A pass that shared the disk and the cores with the packer would make any later plan seem a gain.
        if controller.device().traits().is_host && controller.packer.is_busy() {
            (ended.is_disturbed, ended.trace) = (true, None);
        }
        let (packing, mut knowledge) = (controller.packer.end_pass(may_wait), controller.knowledge.lock());
        let run = knowledge.profile.count(ended.order);
        if !ended.is_disturbed {
            knowledge.schedule.end_pass(&ended, run, streams, models > 1);
        }
        let needs_plan = controller.needs_plan.load(Relaxed);
        let may_review = knowledge.schedule.is_review_round() || knowledge.schedule.is_review_due();
        let has_work = ended.trace.is_some() || may_review || packing || needs_plan;
        let has_room = knowledge.traces.len() < MOST_TRACES;
        knowledge.traces.extend(ended.trace.filter(|_| has_room));
        drop(knowledge);
        if may_wait && streams && (2..=3).contains(&run) {
            self.wait();
        }
        if has_work {
            self.wake(controller);
        }
        if may_wait && needs_plan {
            self.wait();
        }
    }
}

impl Controller {
    fn work(&self) {
        let (_in_libtorch, planning) = (hold_off_exit(), self.planning.lock());
        let has_measured = self.collect();
        if self.packer.collect(&self.shared) {
            self.knowledge.lock().schedule.ask_for_review();
        }
        let is_automatic = self.knowledge.lock().budget.limit() == Limit::Auto;
        let mut outcome = if is_automatic { self.follow_free_memory(&planning) } else { Ok(()) };
        if self.needs_plan.swap(false, Relaxed) {
            outcome = outcome.and(self.budget_for(None, 0).and_then(|it| self.replan(&planning, Some(it))).map(drop));
            self.shared.lock().callers.disturb_passes();
        }
        outcome = outcome.and(self.end_trial(&planning));
        let knows_request = self.knowledge.lock().profile.knows_request();
        let is_due = self.knowledge.lock().schedule.take_review(self.epoch.elapsed(), knows_request);
        if is_due {
            outcome = outcome.and(self.review(&planning, None));
        }
        drop(planning);
        outcome
            .err()
            .into_iter()
            .for_each(|error| self.note(format!("the plan could not change: {}", error.in_full())));
        if has_measured {
            self.save_profiles_if_ripe();
        }
        if has_measured || is_due {
            self.return_planning_memory();
        }
    }

    pub(super) fn return_planning_memory(&self) {
        if self.shared.lock().catalog.len() >= MANY_WEIGHTS {
            trim_heap();
        }
    }

    /// Adds to the profile the link's rate, and the timed passes that the device has finished. Says whether there were any.
    pub(super) fn collect(&self) -> bool {
        let _collecting = self.collecting.lock();
        let (link, mut traces) = (self.device().statistics().link, std::mem::take(&mut self.knowledge.lock().traces));
        let passes: Vec<_> = traces.iter().map_while(|trace| trace.resolve(self.epoch)).collect();
        let (unfinished, has_passes) = (traces.split_off(passes.len()), !passes.is_empty());
        let (is_packing, knowledge) = (self.packer.is_busy(), &mut *self.knowledge.lock());
        knowledge.traces.splice(..0, unfinished);
        // Packing shares the link, and would make it seem slower than it is.
        let sample = (link.0.saturating_sub(knowledge.link.0), link.1 - knowledge.link.1);
        // So does unpacking on the cores that serve the disk. A raw plan would then seem slow too, and never come back.
        let is_held_up = self.device().traits().is_host
            && passes.last().is_some_and(Pass::is_bound_by_unpacking)
            && knowledge.profile.link.get().is_some_and(|rate| (sample.0 as f64) < rate * sample.1);
        if is_packing || is_held_up || knowledge.schedule.is_paused() || knowledge.profile.link.add(sample.0, sample.1)
        {
            knowledge.link = link;
        }
        for pass in passes {
            knowledge.declared.clear();
            let order = pass.order;
            knowledge.trial.iter_mut().for_each(|trial| trial.add(&pass));
            if knowledge.profile.add(pass) {
                knowledge.schedule.begin_workload(order);
            }
        }
        has_passes
    }
}
