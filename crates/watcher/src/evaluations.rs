//! Which table a pass belongs to. A script may validate several models on several loaders, and make any of them anew.

use std::collections::HashSet;

use dawnwatch_core::config::ImageSize;
use dawnwatch_core::progress::counted;
use dawnwatch_core::units::Step;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::joining::Pass;
use crate::messages::{Position, Role, Sample};

pub const MAX_EVALUATIONS: usize = 12;

/// One model on one set of images. The serialised names are a stored format.
#[derive(Serialize, Deserialize)]
pub struct Evaluation {
    /// Empty for `results.tsv`.
    pub name: String,
    /// The id of its first pass's images.
    pub set: String,
    is_trained: bool,
    signature: String,
    views: usize,
    /// This and the rest are of its latest pass.
    inputs: u64,
    size: ImageSize,
    pub position: Option<Position>,
    /// `None` if an earlier process made that pass.
    #[serde(skip)]
    objects: Option<Objects>,
    /// The weights that it has had, and has since left behind.
    #[serde(skip)]
    outgrown: HashSet<u64>,
}

struct Objects {
    model: u64,
    loader: u64,
    weights: u64,
}

pub fn fingerprint(weights: &[Sample]) -> u64 {
    let values: Vec<f32> = weights.iter().flat_map(|(_, values)| values).copied().collect();
    xxh3_64(bytemuck::cast_slice(&values))
}

pub enum Placement {
    In(usize),
    New,
    /// The same weights on the same inputs, again.
    Repeat,
}

impl Evaluation {
    pub fn new(name: String, pass: &Pass) -> Self {
        let model = &pass.first.model;
        Self {
            name,
            set: pass.set.clone(),
            is_trained: model.is_trained,
            signature: model.signature.clone(),
            views: model.views,
            inputs: pass.inputs,
            size: pass.first.shape.input().size,
            position: None,
            objects: Some(Objects::of(pass)),
            outgrown: HashSet::new(),
        }
    }

    pub fn add(&mut self, pass: &Pass) {
        self.inputs = pass.inputs;
        self.size = pass.first.shape.input().size;
        let has_row = self.position.replace(pass.first.mark.position).is_some();
        let before = self.objects.replace(Objects::of(pass)).filter(|_| has_row).map(|it| it.weights);
        self.outgrown.extend(before.filter(|&weights| weights != fingerprint(&pass.first.model.sample)));
    }

    pub fn has_row_at(&self, step: Step) -> bool {
        self.position.is_some_and(|position| position.step >= step)
    }

    /// Whether the pass has its inputs, its model and its loader. `None` if it cannot be one of this evaluation's.
    fn likeness(&self, pass: &Pass) -> Option<[bool; 3]> {
        let (model, loader) = (&pass.first.model, &pass.first.loader);
        let objects = self.objects.as_ref();
        let has_inputs = self.inputs == pass.inputs;
        let has_loader = objects.is_some_and(|it| it.loader == loader.serial);
        let is_replaced = objects.is_none_or(|it| !loader.living.contains(&it.loader));
        let is_resized = self.size != pass.first.shape.input().size;
        // A trained model may gain tensors.
        let fits_model = self.is_trained == model.is_trained && (self.is_trained || self.signature == model.signature);
        let fits_images = has_loader || (self.set == pass.set && (has_inputs || is_resized || is_replaced));
        (fits_model && fits_images && self.views == model.views)
            .then(|| [has_inputs, objects.is_some_and(|it| it.model == model.serial), has_loader])
    }
}

impl Objects {
    fn of(pass: &Pass) -> Self {
        let (model, loader) = (&pass.first.model, &pass.first.loader);
        Self { model: model.serial, loader: loader.serial, weights: fingerprint(&model.sample) }
    }
}

pub fn place(evaluations: &[Evaluation], pass: &Pass) -> Placement {
    let step = pass.first.mark.position.step;
    let alike = || evaluations.iter().enumerate().filter_map(|(index, it)| Some((index, it, it.likeness(pass)?)));
    let weights = fingerprint(&pass.first.model.sample);
    let is_latest =
        |it: &Evaluation| it.has_row_at(step) && it.objects.as_ref().is_some_and(|it| it.weights == weights);
    // A script often ends by loading its best weights.
    let has_weights = |it: &Evaluation| is_latest(it) || it.outgrown.contains(&weights);
    if alike().any(|(_, it, [inputs, model, _])| inputs && model && has_weights(it)) {
        return Placement::Repeat;
    }
    let open = alike().filter(|(_, it, _)| !it.has_row_at(step));
    open.rev().max_by_key(|&(_, _, likeness)| likeness).map_or(Placement::New, |(index, ..)| Placement::In(index))
}

/// Whether no later pass could have a better claim to `results.tsv`.
pub fn is_plainly_the_main_one(pass: &Pass) -> bool {
    pass.first.model.is_trained && pass.first.loader.role <= Role::Unknown
}

/// Of the passes between two steps, the one that `results.tsv` follows.
pub fn main_one<'a>(passes: impl Iterator<Item = &'a Pass>) -> Option<&'a Pass> {
    let candidates = passes.filter(|pass| pass.first.loader.role != Role::Training);
    candidates.min_by_key(|pass| (pass.first.loader.role, !pass.first.model.is_trained))
}

/// For the log, as in `the trained ResNet on 100 test images`.
pub fn in_words(pass: &Pass) -> String {
    let model = &pass.first.model;
    let which = match &model.hint {
        _ if model.is_trained => format!("the trained {}", model.name),
        Some(hint) => format!("the {hint} model ({})", model.name),
        None => format!("another {}", model.name),
    };
    let kind = match pass.first.loader.role {
        Role::Validation => "validation image",
        Role::Test => "test image",
        Role::Training => "training image",
        Role::Unknown | Role::MaybeTraining => "image",
    };
    let views = if model.views > 1 { format!(", over {} views", model.views) } else { String::new() };
    format!("{which} on {}{views}", counted(pass.logits.labels.len(), kind))
}

/// Why [`main_one`] has chosen it.
pub fn reason(pass: &Pass) -> &'static str {
    match (pass.first.model.is_trained, pass.first.loader.role) {
        (false, _) => "the script does not validate the trained model itself there",
        (true, Role::Validation) => "the script calls those validation",
        (true, Role::Unknown) => "that is the first validation after training began",
        (true, _) => "the script has validated on nothing more suitable",
    }
}

/// By how it differs from the main one.
pub fn name(evaluations: &[Evaluation], pass: &Pass) -> String {
    let (model, loader) = (&pass.first.model, &pass.first.loader);
    let main = evaluations.iter().find(|evaluation| evaluation.name.is_empty());
    let has_main_model = main.map_or(model.is_trained, |main| {
        main.objects.as_ref().map_or(main.is_trained == model.is_trained, |it| it.model == model.serial)
    });
    let of_model = match &model.hint {
        _ if has_main_model => None,
        _ if model.is_trained => Some("raw"),
        hint => Some(hint.as_deref().unwrap_or("other")),
    };
    let has_main_images = main.is_some_and(|main| {
        main.inputs == pass.inputs || main.objects.as_ref().is_some_and(|it| it.loader == loader.serial)
    });
    let of_images = match loader.role {
        _ if has_main_images => None,
        Role::Validation => Some("val"),
        Role::Test => Some("test"),
        Role::Training => Some("train"),
        Role::Unknown | Role::MaybeTraining => Some("second"),
    };
    let of_views =
        main.filter(|main| main.views != model.views).map(|_| if model.views > 1 { "views" } else { "plain" });
    let words: Vec<_> = [of_model, of_images, of_views].into_iter().flatten().collect();
    let stem = if words.is_empty() { "extra".to_owned() } else { words.join("_") };
    let numbered = (1..).map(|number| if number == 1 { stem.clone() } else { format!("{stem}{number}") });
    numbered.into_iter().find(|name| evaluations.iter().all(|it| it.name != *name)).unwrap_or_default()
}
