//! The evaluator's decisions in a simulated directory, without sleeping.

use dawnwatch_testing::seeded;
use proptest::prelude::*;

use super::*;

const PLAIN: Policy = Policy { settle_time: Duration::from_secs(10), latest_only: false, throttle: Duration::ZERO };

#[derive(Clone, Copy, Debug)]
struct File {
    version: u64,
    whole: bool,
    written_at: Instant,
}

struct World {
    start: Instant,
    now: Instant,
    versions: u64,
    files: BTreeMap<Step, File>,
    /// The versions in the last listing.
    listed: BTreeMap<Step, u64>,
    /// What the trainer's journal lists.
    saved: BTreeSet<Step>,
    scores: BTreeMap<Step, StepOutcome>,
    /// Every evaluation made: step and version.
    evaluations: Vec<(Step, u64)>,
    backlog: Backlog,
}

impl World {
    fn new(policy: Policy) -> Self {
        let start = Instant::now();
        Self {
            start,
            now: start,
            versions: 0,
            files: BTreeMap::new(),
            listed: BTreeMap::new(),
            saved: BTreeSet::new(),
            scores: BTreeMap::new(),
            evaluations: Vec::new(),
            backlog: Backlog::new(policy),
        }
    }

    fn at(&self, seconds: u64) -> Instant {
        self.start + Duration::from_secs(seconds)
    }

    fn write(&mut self, step: Step, whole: bool) {
        self.versions += 1;
        self.files.insert(step, File { version: self.versions, whole, written_at: self.now });
        self.saved.insert(step);
    }

    fn restart(&mut self, policy: Policy) {
        self.backlog = Backlog::new(policy);
        for (&step, &outcome) in &self.scores {
            self.backlog.set_outcome(step, outcome);
        }
        self.list();
    }

    fn list(&mut self) {
        for &step in &self.saved {
            self.backlog.note_saved(step);
        }
        self.listed = self.files.iter().map(|(&step, file)| (step, file.version)).collect();
        self.backlog.observe(self.listed.clone(), self.now);
    }

    fn record(&mut self, step: Step, status: Status) {
        let had_row = self.scores.get(&step).is_some_and(|record| record.status == Status::Scored);
        assert!(!had_row || matches!(status, Status::Scored | Status::Corrupt), "step {step} lost its row");
        let status = if had_row { Status::Scored } else { status };
        let record = StepOutcome { status, version: self.listed.get(&step).copied() };
        self.scores.insert(step, record);
        self.backlog.set_outcome(step, record);
        if status == Status::Scored {
            self.backlog.throttle_from(self.now);
        }
    }

    /// Does one thing, as the evaluator would.
    fn act(&mut self, finished: bool) -> Action {
        let action = self.backlog.next(self.now, finished);
        match action {
            Action::Score(step) => match self.files.get(&step).copied() {
                Some(file) if Some(&file.version) != self.listed.get(&step) => self.backlog.retry_at(step, self.now),
                Some(file) if file.whole => {
                    self.evaluations.push((step, file.version));
                    self.record(step, Status::Scored);
                }
                Some(file) => self.backlog.mark_damaged(step, self.now - file.written_at, self.now),
                None => self.backlog.retry_at(step, self.now),
            },
            Action::GiveUp(step, status) => self.record(step, status),
            Action::WaitUntil(_) | Action::Idle => {}
        }
        action
    }

    fn settle(&mut self) {
        self.list();
        for _ in 0..1000 {
            match self.act(true) {
                Action::Idle => return,
                Action::WaitUntil(time) => {
                    self.now = self.now.max(time);
                    self.list();
                }
                _ => {}
            }
        }
        panic!("the backlog never emptied");
    }

    fn statuses(&self) -> Vec<(Step, Status)> {
        self.scores.iter().map(|(&step, record)| (step, record.status)).collect()
    }
}

#[derive(Clone, Debug)]
enum Event {
    Write { step: Step, whole: bool },
    Delete(Step),
    Restart { latest_only: bool },
    List,
    Act,
    Pass(u8),
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        3 => (0..8u64, any::<bool>()).prop_map(|(step, whole)| Event::Write { step: Step(step), whole }),
        1 => (0..8u64).prop_map(|step| Event::Delete(Step(step))),
        1 => any::<bool>().prop_map(|latest_only| Event::Restart { latest_only }),
        3 => Just(Event::List),
        5 => Just(Event::Act),
        2 => (0..12u8).prop_map(Event::Pass),
    ]
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn every_checkpoint_is_accounted_for_exactly_once(events in proptest::collection::vec(event(), 0..80)) {
        let mut world = World::new(PLAIN);
        for event in events {
            match event {
                Event::Write { step, whole } => world.write(step, whole),
                Event::Delete(step) => drop(world.files.remove(&step)),
                Event::Restart { latest_only } => world.restart(Policy { latest_only, ..PLAIN }),
                Event::List => world.list(),
                Event::Act => drop(world.act(false)),
                Event::Pass(seconds) => world.now += Duration::from_secs(seconds.into()),
            }
        }
        world.restart(PLAIN);
        world.settle();

        prop_assert!(world.scores.keys().eq(&world.saved));
        let distinct: BTreeSet<_> = world.evaluations.iter().collect();
        prop_assert_eq!(distinct.len(), world.evaluations.len());
        for (&step, record) in &world.scores {
            let ever_scored = distinct.iter().any(|(scored, _)| *scored == step);
            prop_assert_eq!(record.status == Status::Scored, ever_scored);
            match world.files.get(&step) {
                Some(file) if file.whole => prop_assert!(distinct.contains(&(step, file.version))),
                Some(_) => prop_assert!(ever_scored || record.status == Status::Corrupt),
                None => {}
            }
        }
    }
}

#[test]
fn a_half_written_checkpoint_holds_up_nothing_and_is_corrupt_only_once_it_has_settled() {
    let mut world = World::new(PLAIN);
    for (step, whole) in [(1, false), (2, true), (3, true)] {
        world.write(Step(step), whole);
    }
    world.list();
    let actions = [(); 4].map(|()| world.act(false));
    assert_eq!(
        actions,
        [Action::Score(Step(1)), Action::Score(Step(2)), Action::Score(Step(3)), Action::WaitUntil(world.at(10))]
    );

    world.now = world.at(8);
    world.write(Step(1), false);
    world.now = world.at(11);
    world.list();
    assert_eq!([(); 2].map(|()| world.act(false)), [Action::Score(Step(1)), Action::WaitUntil(world.at(18))]);
    world.now = world.at(18);
    world.list();
    assert_eq!(world.act(false), Action::GiveUp(Step(1), Status::Corrupt));
}

#[test]
fn latest_only_falls_back_to_the_last_sound_checkpoint() {
    let mut world = World::new(Policy { latest_only: true, ..PLAIN });
    for (step, whole) in [(1, true), (2, true), (3, false), (4, true)] {
        world.write(Step(step), whole);
    }
    world.files.remove(&Step(4));
    world.settle();
    let expected = [
        (Step(1), Status::Skipped),
        (Step(2), Status::Scored),
        (Step(3), Status::Corrupt),
        (Step(4), Status::Vanished),
    ];
    assert_eq!(world.statuses(), expected);
}

#[test]
fn the_throttle_lifts_when_the_run_ends() {
    let mut world = World::new(Policy { latest_only: true, throttle: Duration::from_secs(60), ..PLAIN });
    for step in [1, 2] {
        world.write(Step(step), true);
        world.list();
        assert_eq!(world.act(false), if step == 1 { Action::Score(Step(1)) } else { Action::WaitUntil(world.at(60)) });
    }
    assert_eq!(world.act(true), Action::Score(Step(2)));
}
