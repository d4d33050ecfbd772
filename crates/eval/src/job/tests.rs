//! Whole evaluations in one thread. The poll interval is an hour, so a tick that slept would hang its test.

use std::fs;
use std::path::Path;
use std::time::Duration;

use dawnwatch_core::config::{DataRecord, DataSource, ImageSize, Overrides, PhaseList, Recipe, RecipeName, RunConfig};
use dawnwatch_core::run::names::{self, EvalNames};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_models::builtin::Role;
use dawnwatch_models::checkpoint::native::{self, Metadata};
use dawnwatch_storage::StorageHandle;
use tempfile::TempDir;

use super::*;
use crate::backlog::Policy;
use crate::claims::Claims;
use crate::settings::*;

const FINISHED: Tick = Tick::Done(Ending::Outcome(Outcome::Finished));
const HOUR: Duration = Duration::from_secs(3600);
/// The class of each validation image. Always answering one class gives a top-1 of 12.5, 25 or 62.5.
const LABELS: [usize; 8] = [0, 1, 1, 2, 2, 2, 2, 2];

fn settings() -> Settings {
    Settings {
        run: Default::default(),
        scoring: ScoringSettings {
            command: None,
            command_timeout: HOUR,
            network: None,
            batch_size: 8,
            max_batches: None,
            skip_bad_images: false,
            slices: None,
            save_predictions: false,
        },
        hardware: Default::default(),
        leaves_gpus_alone: false,
        outputs: OutputSettings {
            names: EvalNames::default(),
            clock: dawnwatch_core::run::clock::Clock::Wall,
            criteria: Default::default(),
            stop_at_target: false,
            stop_dead_runs: false,
            write_exports: true,
            averages: false,
            trackers: Default::default(),
        },
        watch: WatchSettings {
            once: false,
            started_by_trainer: false,
            start_delay: Duration::ZERO,
            idle_timeout: None,
            poll_interval: Some(HOUR),
            takes_notifications: false,
        },
        backlog: Policy { settle_time: Duration::ZERO, latest_only: false, throttle: Duration::ZERO },
        claim_duration: None,
    }
}

/// A run of our trainer's, with three steps of one epoch and one hour each. Its folder is made by the first save.
struct Run {
    scratch: TempDir,
    storage: StorageHandle,
    file: RunFile,
}

impl Run {
    fn new() -> Self {
        let scratch = tempfile::tempdir().unwrap();
        for (index, label) in LABELS.into_iter().enumerate() {
            let folder = scratch.path().join(format!("data/{label}"));
            fs::create_dir_all(&folder).unwrap();
            image::RgbImage::new(8, 8).save(folder.join(format!("{index}.png"))).unwrap();
        }
        let data = DataRecord {
            source: DataSource::Path(scratch.path().join("data")),
            small_copies: None,
            val_split: None,
            classes: 3,
            train_images: 8,
            image_size: 8,
            fingerprint: String::new(),
        };
        let flags = Overrides {
            phases: Some(PhaseList(vec![(0.0, 8)])),
            epochs: Some(3.0),
            batch_size: Some(8),
            ..Overrides::default()
        };
        let config = RunConfig::resolve(&Recipe::named(RecipeName::Demo), &flags, data, None).unwrap();
        let file = RunFile::new(config, ["0", "1", "2"].map(String::from).into(), WallTime::from_unix_seconds(1e9));
        Self { storage: dawnwatch_storage::open(&scratch.path().join("run")).unwrap(), scratch, file }
    }

    /// Saves a network that always answers `class`.
    fn save(&self, step: u64, class: usize) {
        let metadata = Metadata {
            run_id: self.file.run_id.clone(),
            step: Step(step),
            epoch: step as f64,
            image_size: ImageSize::square(8),
            saved_at: self.file.started_at.plus_hours(step as f64),
            train_seconds: 3600.0 * step as f64,
            model: self.file.config.model.clone(),
            classes: self.file.classes.clone(),
            preprocessing: self.file.config.preprocessing,
            assumed: Vec::new(),
        };
        let slots = metadata.architecture().slots();
        let values = |index: usize| {
            let slot = &slots[index];
            let is_one = |at| slot.role == Role::Variance || (slot.role == Role::Bias && at == class);
            Ok((0..slot.len()).map(|at| f32::from(is_one(at))).collect())
        };
        fs::create_dir_all(self.path("")).unwrap();
        self.file.write(&*self.storage).unwrap();
        self.storage
            .publish(&names::checkpoint(Step(step)), &native::encode(&slots, values, &metadata).unwrap())
            .unwrap();
    }

    fn finished() -> Self {
        let run = Self::new();
        (1..=3).for_each(|step| run.save(step, 0));
        run
    }

    fn job<'a>(&'a self, settings: &'a Settings) -> Job<'a> {
        static DEVICE: Device = Device::CPU;
        let io = EvalIo { model_dir: &self.storage, output_dir: &self.storage, on_row: &drop, on_progress: &drop };
        let common = Box::leak(Box::new(Common::new(settings, &DEVICE)));
        Job::new(io, common, Seat::new(&common.turns, true, Arc::default()), None)
    }

    fn path(&self, name: &str) -> std::path::PathBuf {
        self.scratch.path().join(Path::new("run").join(name))
    }

    fn rows(&self) -> Vec<String> {
        let table = fs::read_to_string(self.path("results.tsv")).unwrap_or_default();
        table.lines().skip(1).map(|row| row.replace('\t', " ")).collect()
    }
}

/// Ticks the job until it has nothing more to do at once.
fn work(job: &mut Job) -> Tick {
    (0..100).map(|_| job.tick().unwrap()).find(|&tick| tick != Tick::Again).expect("it never comes to rest")
}

fn is_waiting(tick: Tick) -> bool {
    matches!(tick, Tick::At(time) if time > Instant::now())
}

#[test]
fn two_runs_take_turns_in_one_thread() {
    let settings = settings();
    let runs = [Run::new(), Run::new()];
    let mut jobs = runs.each_ref().map(|run| run.job(&settings));
    runs[0].save(1, 0);
    assert!(jobs.iter_mut().all(|job| is_waiting(work(job))));
    assert_eq!(runs.each_ref().map(|run| run.rows().len()), [1, 0]);

    for (run, step, class) in [(0, 2, 2), (0, 3, 1), (1, 1, 2), (1, 2, 1)] {
        runs[run].save(step, class);
    }
    let rows_after_each_turn = [(); 3].map(|()| {
        assert!(jobs.iter_mut().all(|job| job.tick().is_ok()));
        runs.each_ref().map(|run| run.rows().len())
    });
    // The second run's first turn goes on finding it.
    assert_eq!(rows_after_each_turn, [[2, 0], [3, 1], [3, 2]]);
    assert_eq!(work(&mut jobs[0]), FINISHED);
    assert!(is_waiting(work(&mut jobs[1])));

    runs[1].save(3, 0);
    assert_eq!(work(&mut jobs[1]), FINISHED);
    assert_eq!(runs[0].rows(), ["1 1.000000 12.50 100.00", "2 2.000000 62.50 100.00", "3 3.000000 25.00 100.00"]);
    assert_eq!(runs[1].rows(), ["1 1.000000 62.50 100.00", "2 2.000000 25.00 100.00", "3 3.000000 12.50 100.00"]);
}

#[test]
fn a_new_best_waits_for_the_claim_on_the_outputs_without_blocking() {
    let settings = Settings { claim_duration: Some(HOUR), ..settings() };
    let run = Run::new();
    let mut rival = Claims::new(run.storage.clone(), settings.outputs.names.claims(), HOUR);
    let mut job = run.job(&settings);
    let mut work_beside_rival = |job: &mut Job| {
        let _claim = rival.take("outputs").unwrap();
        assert!(matches!([work(job), work(job)], [Tick::At(_), Tick::At(_)]));
        run.storage.list("eval/scores").unwrap().unwrap_or_default().len()
    };
    run.save(1, 0);
    assert_eq!(work_beside_rival(&mut job), 0, "it cannot begin");
    work(&mut job);

    run.save(2, 2);
    assert_eq!(work_beside_rival(&mut job), 1, "the export has to come before the score");
    assert!(run.path(".eval.claims/2").exists());
    assert_eq!(job.tick().unwrap(), Tick::Again);
    let exported: serde_json::Value =
        serde_json::from_slice(&fs::read(run.path("export/best/metrics.json")).unwrap()).unwrap();
    assert!(exported["step"] == 2 && run.path("eval/scores/2.json").exists());

    run.save(3, 1);
    work(&mut run.job(&Settings { claim_duration: Some(HOUR), ..self::settings() }));
    assert_eq!(work_beside_rival(&mut job), 3, "it cannot finish");
    assert_eq!(work(&mut job), FINISHED);
    assert_eq!(run.rows().len(), 3);
}

#[test]
fn every_output_is_rebuilt_from_the_scores() {
    let settings = settings();
    let run = Run::finished();
    let event_files = || {
        let files =
            run.storage.list("eval").unwrap().unwrap().into_iter().filter(|file| file.name.contains("tfevents"));
        Vec::from_iter(files.map(|file| format!("eval/{}", file.name)))
    };
    // The first record has the time at which the file was begun.
    let events = || fs::read(run.path(&event_files()[0])).unwrap().split_off(40);
    work(&mut run.job(&settings));
    let before = (run.rows(), events(), fs::read(run.path("eval/scores/1.json")).unwrap());
    work(&mut run.job(&settings));
    assert_eq!(event_files().len(), 1);

    let outputs = [
        "results.tsv",
        "metrics.tsv",
        "results.xlsx",
        "report.html",
        "export/best/model.onnx",
        "export/final/model.onnx",
    ];
    for name in outputs.map(String::from).into_iter().chain(event_files()) {
        fs::remove_file(run.path(&name)).unwrap();
    }
    assert_eq!(work(&mut run.job(&settings)), FINISHED);
    assert!(outputs.iter().all(|name| run.path(name).exists()));
    assert_eq!((run.rows(), events(), fs::read(run.path("eval/scores/1.json")).unwrap()), before);
}
