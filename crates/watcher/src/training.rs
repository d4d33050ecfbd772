//! One training of one model: its passes become the checkpoints of its evaluations.

use std::collections::{BTreeMap, HashMap};

use anyhow::Result;
use dawnwatch_core::config::format_epoch;
use dawnwatch_core::run::hyperparameters::Hyperparameters;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_core::run::watched::PassRecord;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_metrics::{Answers, Label, Metric, Problem, Sample, USUAL_THRESHOLD};
use dawnwatch_models::checkpoint::logits::TrainerLogits;

use crate::evaluations::{self, Evaluation, MAX_EVALUATIONS, Placement};
use crate::joining::Pass;
use crate::marks;
use crate::messages::{Mark, Position, Role};
use crate::notices::Notices;
use crate::run_folder::RunFolder;
use crate::shelf::Shelf;

pub struct Training {
    pub folder: RunFolder,
    hyperparameters: Hyperparameters,
    /// One for each of the folder's evaluations.
    pub shelves: Vec<Shelf>,
    /// While it is open which one `results.tsv` follows.
    waiting: Vec<Pass>,
    /// By their fingerprint: when the trained weights had their row in `results.tsv`.
    validated: HashMap<u64, (Position, WallTime)>,
}

/// The number that shows whether scoring the weights again repeats this pass, with its name.
fn check_value(pass: &TrainerLogits) -> Option<(String, f64)> {
    if !Problem::of(&pass.labels).is_single_label() {
        let answers = Answers::of_logits(&pass.labels, pass.classes, pass.logits.clone(), USUAL_THRESHOLD);
        return Some(("val_map".into(), Metric::MAP.measure(&Sample::whole(&answers))?.value / 100.0));
    }
    let is_hit = |&(&label, row): &(&usize, &[f32])| {
        row.iter()
            .enumerate()
            .all(|(class, &logit)| if class < label { logit < row[label] } else { logit <= row[label] })
    };
    let hits = pass.labels.iter().flat_map(Label::classes).zip(pass.logits.chunks(pass.classes)).filter(is_hit).count();
    Some(("val_acc".into(), hits as f64 / pass.labels.len() as f64))
}

impl Training {
    /// `resumed` is where the script goes on from.
    pub fn new(folder: RunFolder, resumed: Option<Position>, hyperparameters: Hyperparameters) -> Result<Self> {
        let open = |evaluation: &Evaluation| Shelf::open(&folder.path, &evaluation.name, folder.start);
        let mut shelves: Vec<_> = folder.state.evaluations.iter().map(open).collect::<Result<_>>()?;
        let shown = folder.path.display();
        match resumed {
            Some(Position { step, epoch, .. }) => {
                let epoch = epoch.map_or_else(|| format!("step {step}"), |it| format!("epoch {}", format_epoch(it)));
                log::info!("the script starts from the weights of {epoch} in {shown}, so that run goes on");
                for shelf in &mut shelves {
                    if let Some(kept) = shelf.set_aside_after(step)? {
                        log::info!("its later checkpoints are now in {kept}");
                    }
                }
            }
            None => log::info!("training has begun; the run is {shown}"),
        }
        Ok(Self { folder, hyperparameters, shelves, waiting: Vec::new(), validated: HashMap::new() })
    }

    /// The one that `results.tsv` follows.
    pub fn main_shelf(&self) -> Option<&Shelf> {
        self.shelves.iter().find(|shelf| shelf.names.name().is_empty())
    }

    pub fn is_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    pub fn add(&mut self, pass: Pass, notices: &mut Notices) {
        // The script may have saved either the weights that it trains or those that it has validated.
        let Mark { position, weights } = &pass.first.mark;
        for weights in [weights, &pass.first.model.sample] {
            let mark = Mark { position: *position, weights: weights.clone() };
            notices.report(marks::add(&*self.folder.storage, &mark));
        }
        let is_settled = self.main_shelf().is_some() || evaluations::is_plainly_the_main_one(&pass);
        self.waiting.push(pass);
        if is_settled {
            self.place_waiting(false, notices);
        }
    }

    /// For when no more passes will come before the next step. A pass from before the first step cannot tell which model
    /// is the trained one, so it waits for a later one unless the training `is_ending`.
    pub fn place_waiting(&mut self, is_ending: bool, notices: &mut Notices) {
        let is_early = |pass: &Pass| pass.first.mark.position.step == Step(0);
        let has_later = !self.waiting.iter().all(is_early);
        if !has_later && !is_ending {
            return;
        }
        let mut passes = std::mem::take(&mut self.waiting);
        let trained = passes.iter().map(|pass| &pass.first.model).filter(|model| model.is_trained);
        let trained: Vec<_> = trained.map(|model| model.serial).collect();
        for model in passes.iter_mut().map(|pass| &mut pass.first.model) {
            model.is_trained = trained.contains(&model.serial);
        }
        if self.main_shelf().is_none()
            && let Some(main) = evaluations::main_one(passes.iter().filter(|pass| is_early(pass) != has_later))
            && notices.report(self.add_evaluation(String::new(), main)).is_some()
        {
            log::info!("results.tsv follows {}, because {}", evaluations::in_words(main), evaluations::reason(main));
            if main.logits.labels.iter().any(|label| matches!(label, Label::Several(_))) {
                if main.first.threshold.is_none() {
                    log::info!(
                        "its F1 and precision are at a probability of {USUAL_THRESHOLD}, since the script was not seen to \
                         apply one threshold to each batch. Its own may differ; mAP and AUROC need none"
                    );
                }
            } else if main.first.model.is_ranked_unseen {
                log::info!("its top-1 is of the best-scoring class, whatever the script does outside PyTorch");
            }
        }
        for pass in passes {
            let placed = self.place(pass, notices);
            notices.report(placed);
        }
    }

    fn add_evaluation(&mut self, name: String, pass: &Pass) -> Result<usize> {
        self.shelves.push(Shelf::open(&self.folder.path, &name, self.folder.start)?);
        self.folder.state.evaluations.push(Evaluation::new(name, pass));
        Ok(self.shelves.len() - 1)
    }

    fn place(&mut self, mut pass: Pass, notices: &mut Notices) -> Result<()> {
        let known = &self.folder.state.evaluations;
        let index = match evaluations::place(known, &pass) {
            Placement::Repeat => return Ok(()),
            Placement::In(index) => index,
            Placement::New if known.len() >= MAX_EVALUATIONS => {
                notices.no_row(&format!("a run has at most {MAX_EVALUATIONS} pairs of a model and its images"));
                return Ok(());
            }
            Placement::New => {
                let index = self.add_evaluation(evaluations::name(known, &pass), &pass)?;
                log::info!("{} follows {}", self.shelves[index].names.results(), evaluations::in_words(&pass));
                index
            }
        };
        self.date_by_weights(index, &mut pass);
        let record = self.record(index, &pass, notices);
        self.folder.state.evaluations[index].add(&pass);
        // First, so that a kill leaves no checkpoint in an evaluation that a resumed script does not know.
        self.folder.write_state()?;
        self.shelves[index].add(
            pass.first.mark.position.step,
            &record,
            &pass.logits,
            pass.first.model.weights.as_deref(),
        )
    }

    /// A final test of the best weights belongs to their epoch.
    fn date_by_weights(&mut self, index: usize, pass: &mut Pass) {
        let (evaluation, first) = (&self.folder.state.evaluations[index], &mut pass.first);
        if !first.model.is_trained || first.model.sample.is_empty() {
            return;
        }
        let weights = evaluations::fingerprint(&first.model.sample);
        if evaluation.name.is_empty() {
            self.validated.insert(weights, (first.mark.position, first.saved_at));
        } else if let Some(&(position, saved_at)) = self.validated.get(&weights)
            && position.step < first.mark.position.step
            && !evaluation.has_row_at(position.step)
        {
            (first.mark.position, first.saved_at) = (position, saved_at);
        }
    }

    fn record(&self, index: usize, pass: &Pass, notices: &mut Notices) -> PassRecord {
        let (evaluation, first) = (&self.folder.state.evaluations[index], &pass.first);
        let snapshot = pass.snapshot.clone().filter(|_| pass.set == evaluation.set);
        let snapshot = snapshot.or(first.no_snapshot_because.clone().map(Err)).unwrap_or_else(|| {
            let cause = "they differ from one pass to the next, as with a random transform or sampler";
            if first.loader.role != Role::Training {
                let table = self.shelves[index].names.results();
                notices.warn_once(format!(
                    "the rows of {table} are the script's own, but not on the same inputs: {cause}"
                ));
            }
            Err(cause.to_owned())
        });
        // An epoch that has not moved is that of a loader which no longer feeds the steps.
        let latest_epoch = evaluation.position.and_then(|position| position.epoch);
        let is_one_view = first.model.views == 1;
        PassRecord {
            epoch: first.mark.position.epoch.filter(|&epoch| Some(epoch) > latest_epoch),
            saved_at: first.saved_at.max(self.folder.start),
            image_size: first.shape.input().size,
            classes: first.classes.clone(),
            validation_set: ValidationSet {
                id: evaluation.set.clone(),
                images: pass.logits.labels.len(),
                problem: Problem::of(&pass.logits.labels),
                no_snapshot_because: snapshot.clone().err(),
                snapshot: snapshot.ok(),
            },
            evaluation: evaluation.name.clone(),
            model: first.model.name.clone(),
            pickled: first.model.pickled.clone(),
            undescribed: first.model.undescribed.clone(),
            unscorable: first.model.unscorable.clone(),
            threshold: first.threshold,
            metrics: BTreeMap::from_iter(is_one_view.then(|| check_value(&pass.logits)).flatten()),
            settings: self.hyperparameters.clone(),
        }
    }
}
