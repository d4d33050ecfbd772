//! Random histories of another trainer's directory, beside a model of what its table must hold.
//!
//! `DAWNWATCH_TEST_HISTORIES` sets how many, and `DAWNWATCH_TEST_FIRST_HISTORY` the first one's seed.

use std::collections::BTreeMap;
use std::fs::File;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use rand::seq::IteratorRandom;
use rand::{RngExt, SeedableRng};

use crate::other_trainers::always_answering;
use crate::support::*;
use crate::watching::WAYS;

const EVENTS: usize = 14;
/// Most of a history is waiting.
const THREADS: usize = 4;
/// The top-1 of a network that always answers one class, on one, two and five images of the three.
const TOP1: [&str; 3] = ["12.50", "25.00", "62.50"];

/// A checkpoint that no rollback has abandoned.
#[derive(Debug)]
struct Save {
    /// After `START`. No two saves share it, so a row's hours tell which one it is of.
    seconds: u64,
    class: usize,
    is_on_disk: bool,
    /// One that is deleted before that may or may not get a row.
    was_seen_in_table: bool,
    begins_rollback: bool,
}

struct History {
    scratch: Scratch,
    random: rand_pcg::Pcg64Mcg,
    folder: String,
    old_folders: Vec<String>,
    start: u64,
    seconds: u64,
    saves: BTreeMap<u64, Save>,
    /// With the folder that it was given.
    evaluator: Option<(Process, String)>,
    events: Vec<String>,
}

impl History {
    fn new(seed: u64) -> Self {
        let scratch = Scratch::empty();
        for (index, class) in [0, 1, 1, 2, 2, 2, 2, 2].into_iter().enumerate() {
            std::fs::create_dir_all(scratch.path(&format!("data/class{class}"))).unwrap();
            picture(class, 0).save(scratch.path(&format!("data/class{class}/{index}.png"))).unwrap();
        }
        std::fs::create_dir(scratch.path("run")).unwrap();
        let start = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs() - 3 * EVENTS as u64;
        let mut history = Self {
            scratch,
            random: rand_pcg::Pcg64Mcg::seed_from_u64(seed),
            folder: "run".into(),
            old_folders: Vec::new(),
            start,
            seconds: 0,
            saves: BTreeMap::new(),
            evaluator: None,
            events: vec![format!("seed {seed}")],
        };
        history.publish("START", start.to_string().as_bytes());
        history
    }

    fn publish(&mut self, name: &str, content: &[u8]) {
        self.scratch.write("partial", content);
        let modified = UNIX_EPOCH + Duration::from_secs(self.start + self.seconds);
        File::open(self.scratch.path("partial")).unwrap().set_modified(modified).unwrap();
        self.scratch.rename("partial", &format!("{}/{name}", self.folder));
        self.seconds += 2;
    }

    fn file(&self, step: u64) -> String {
        format!("{}/model.ckpt-{step}.safetensors", self.folder)
    }

    fn pick(&mut self, is_allowed: impl Fn(&Save) -> bool) -> Option<u64> {
        self.saves.iter().filter(|(_, save)| is_allowed(save)).map(|(&step, _)| step).choose(&mut self.random)
    }

    fn save(&mut self, step: u64, begins_rollback: bool) {
        let (seconds, class) = (self.seconds, self.random.random_range(0..3));
        self.events.push(format!("save {step} at {seconds} s"));
        self.publish(&format!("model.ckpt-{step}.safetensors"), &always_answering(class, seconds));
        self.saves.insert(step, Save { seconds, class, is_on_disk: true, was_seen_in_table: false, begins_rollback });
    }

    fn save_next(&mut self) {
        self.save(self.saves.last_key_value().map_or(1, |(step, _)| step + 1), false);
    }

    /// A rollback leaves no trace if its checkpoint is deleted unseen.
    fn delete(&mut self) {
        if let Some(step) = self.pick(|save| save.is_on_disk && (save.was_seen_in_table || !save.begins_rollback)) {
            self.events.push(format!("delete {step}"));
            self.scratch.remove(&self.file(step));
            self.saves.entry(step).and_modify(|save| save.is_on_disk = false);
        }
    }

    fn copy_again(&mut self) {
        if let Some(step) = self.pick(|save| save.is_on_disk && save.was_seen_in_table) {
            self.events.push(format!("copy {step} again"));
            self.publish(&format!("model.ckpt-{step}.safetensors"), &self.scratch.bytes(&self.file(step)));
        }
    }

    /// With the later files left in place, only a step that has a row shows that its file is not a late copy.
    fn roll_back(&mut self) {
        let Some(step) = self.pick(|_| true) else { return };
        let leaves_files = self.saves[&step].was_seen_in_table && self.random.random_bool(0.3);
        self.events.push(format!("roll back to {step}, leaving files: {leaves_files}"));
        for later in self.scratch.steps(&self.folder).into_iter().filter(|&later| later >= step && !leaves_files) {
            self.scratch.remove(&self.file(later));
        }
        self.saves.split_off(&step);
        self.save(step, true);
    }

    fn rename(&mut self) {
        self.events.push("rename".into());
        let new = format!("run{}", self.old_folders.len());
        self.scratch.rename(&self.folder, &new);
        self.old_folders.push(std::mem::replace(&mut self.folder, new));
    }

    fn kill(&mut self) {
        self.events.push("kill".into());
        if let Some((mut evaluator, _)) = self.evaluator.take() {
            assert!(evaluator.is_running(), "{}\n{}", self.events.join("\n"), evaluator.log());
            self.events.push(evaluator.log());
        }
    }

    fn start_unless_following(&mut self) {
        if self.evaluator.as_ref().is_some_and(|(_, folder)| *folder == self.folder) {
            return;
        }
        self.kill();
        let way = WAYS[self.random.random_range(0..2)];
        self.events.push(format!("start with {way}"));
        let evaluator = self.scratch.start(&format!(
            "evaluator --model_dir {} --data_dir data --image_size 12 --steps_per_epoch 1 --device cpu --threads 1 \
             --network resnet {PREPROCESSING} --val_split 1 --settle_secs 0.1 {way}",
            self.folder
        ));
        self.evaluator = Some((evaluator, self.folder.clone()));
    }

    fn table(&self) -> String {
        self.scratch.text(&format!("{}/results.tsv", self.folder))
    }

    fn is_table_right(&self, table: &str) -> bool {
        let mut rest = table.strip_prefix(HEADER).unwrap_or(table);
        for (step, save) in &self.saves {
            let row = format!("{step}\t{:.6}\t{}\t100.00\n", save.seconds as f64 / 3600.0, TOP1[save.class]);
            match rest.strip_prefix(&row) {
                Some(after) => rest = after,
                None if save.is_on_disk || save.was_seen_in_table => return false,
                None => {}
            }
        }
        rest.is_empty()
    }

    #[track_caller]
    fn require(&self, holds: bool, what: &str) {
        let log = self.evaluator.as_ref().map(|(evaluator, _)| evaluator.log()).unwrap_or_default();
        assert!(holds, "{what}\n{}\n{log}\n{:#?}\n{}", self.events.join("\n"), self.saves, self.table());
    }

    fn wait_for_right_table(&mut self) {
        self.start_unless_following();
        self.events.push("wait".into());
        let began = Instant::now();
        while !self.is_table_right(&self.table()) {
            self.require(began.elapsed() < Duration::from_secs(60), "the table stays wrong");
            std::thread::sleep(Duration::from_millis(3));
        }
        for save in self.saves.values_mut() {
            save.was_seen_in_table |= save.is_on_disk;
        }
    }

    fn play(mut self) {
        self.save_next();
        for _ in 0..EVENTS {
            match self.random.random_range(0..20) {
                0..6 => self.save_next(),
                6..8 => self.delete(),
                8..11 => self.roll_back(),
                11 => self.copy_again(),
                12 => self.rename(),
                13..15 => self.kill(),
                15..17 => self.start_unless_following(),
                _ => self.wait_for_right_table(),
            }
            if self.evaluator.is_some() && self.random.random_bool(0.5) {
                std::thread::sleep(Duration::from_millis(self.random.random_range(0..30)));
            }
        }
        self.save_next();
        self.start_unless_following();
        self.publish("DONE", b"");
        let status = self.evaluator.as_mut().and_then(|(evaluator, _)| evaluator.wait());
        self.check_end(status);
    }

    fn check_end(&self, status: Option<i32>) {
        // Status 3 says that a checkpoint vanished.
        self.require(matches!(status, Some(0 | 3)), "the evaluator failed");
        self.require(self.is_table_right(&self.table()), "the table is wrong");
        self.require(!self.old_folders.iter().any(|old| self.scratch.has(old)), "a renamed folder was made again");
        for export in ["best", "final"] {
            let name = format!("{}/export/{export}/metrics.json", self.folder);
            // The best checkpoint that is left after a rollback may have been deleted.
            if export == "final" || self.scratch.has(&name) {
                let metrics = self.scratch.json(&name);
                let save = metrics["step"].as_u64().and_then(|step| self.saves.get(&step));
                let hours = metrics["wall_hours"].as_f64().unwrap();
                self.require(
                    save.is_some_and(|save| (hours * 3600.0).round() as u64 == save.seconds),
                    "a stale export",
                );
            }
        }
    }
}

#[test]
fn the_table_holds_the_rows_of_the_checkpoints_that_count() {
    let number = |name: &str, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first = number("DAWNWATCH_TEST_FIRST_HISTORY", 0);
    let seeds = first..first + number("DAWNWATCH_TEST_HISTORIES", 200);
    let next_seed = AtomicU64::new(first);
    let play_all = || {
        while let Some(seed) = Some(next_seed.fetch_add(1, Ordering::Relaxed)).filter(|seed| seeds.contains(seed)) {
            History::new(seed).play();
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..THREADS {
            scope.spawn(play_all);
        }
    });
}
