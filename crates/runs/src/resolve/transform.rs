//! The size, the crop, the filter and the normalisation of a validation image. [`Part::settle`] has their precedence.

use anyhow::{Context, Error, Result};
use dawnwatch_core::config::{Framing, ImageSize, Normalization, Origin, Preprocessing, Sourced};
use dawnwatch_core::run::basis::Topic;
use dawnwatch_core::run::conditions::ScoredBy;

use super::inputs::Inputs;
use super::schedule::Schedule;
use super::spec::Transform;
use crate::evidence::stored::StoredRows;
use crate::flags::{PreprocessingFlags, Purpose};
use crate::trainers::interface::RecordedTransform;
use crate::trainers::timm;
use crate::trainers::unsupported::Setting;

/// The size that torchvision and TensorFlow score at.
pub const USUAL_IMAGE_SIZE: ImageSize = ImageSize::square(224);

/// What each source says of one part.
struct Part<T> {
    topic: Topic,
    flag: Option<T>,
    /// Marked as assumed where it is only the trainer's usual value.
    recorded: Option<Sourced<T>>,
    /// What the earlier rows have.
    earlier: Option<T>,
    /// What the checkpoint's framework does when nothing says otherwise.
    usual: T,
    /// What the images suggest in the place of an assumption.
    suggested: Option<T>,
}

impl<T: Copy + PartialEq> Part<T> {
    /// Its topic, if a flag sets it against the record.
    fn overridden(&self) -> Option<Topic> {
        let recorded = self.recorded.as_ref().filter(|recorded| recorded.origin != Origin::Assumed)?;
        (self.flag? != recorded.value).then_some(self.topic)
    }

    fn settle(self, inputs: &Inputs) -> Sourced<T> {
        let Self { topic, flag, earlier, usual, suggested, .. } = self;
        let mut recorded = self.recorded.unwrap_or(Sourced::assumed(usual));
        let is_export_assumption = assumed_by_export(inputs).contains(&topic);
        if is_export_assumption {
            recorded.origin = Origin::Assumed;
        }
        if let Some(value) = flag {
            // Scoring at another size is often meant, so that needs no warning.
            if let Origin::Recorded(place) = &recorded.origin
                && value != recorded.value
                && topic != Topic::Size
            {
                inputs.warn(format!("{} overrides the {} from {place}", topic.flag(), topic.name()));
            }
            return Sourced::flag(value);
        }
        // Rows without a basis do not say where a value came from, but a usual one needed no flag.
        let earlier_origin = inputs.precedent().and_then(|rows| match rows.basis {
            Some(_) => rows.origin(topic).cloned(),
            None => (earlier == Some(usual)).then_some(Origin::Assumed),
        });
        let assumption = suggested.filter(|_| !is_export_assumption).unwrap_or(recorded.value);
        match earlier.zip(earlier_origin) {
            Some((value, Origin::Matched)) if inputs.precedent().is_some_and(StoredRows::are_matched) => {
                Sourced { value, origin: Origin::Matched }
            }
            Some((value, Origin::Matched)) => Sourced::assumed(value),
            _ if recorded.origin != Origin::Assumed => recorded,
            Some((value, Origin::Assumed)) if value != assumption => {
                let name = topic.name();
                inputs.warn(format!("the {name} stays as it was for the earlier rows; --rescore assumes it afresh"));
                Sourced::assumed(value)
            }
            _ => Sourced::assumed(assumption),
        }
    }
}

/// Writing an assumption into an export does not make it a record.
fn assumed_by_export<'a>(inputs: &Inputs<'a>) -> &'a [Topic] {
    let records = inputs.records;
    if records.sidecar.run_id.is_some() && !records.is_native() {
        &records.sidecar.unstated
    } else {
        &records.run.assumed
    }
}

pub fn resolve(inputs: &Inputs, schedule: Option<&Schedule>) -> Result<Transform> {
    let Inputs { evidence, records, .. } = *inputs;
    // `run.json` makes them needless.
    let flags = if inputs.is_own_run() { PreprocessingFlags::default() } else { inputs.flags.preprocessing };
    let recorded = if flags.ignore_saved { RecordedTransform::default() } else { recorded(inputs) };
    let network = evidence.network.as_ref();
    let usual = records.kind.usual_preprocessing();
    let sizes = evidence.images.as_ref().map(|images| images.sizes).unwrap_or_default();
    let (earlier, earlier_size) = earlier(inputs).unzip();

    let size = Part {
        topic: Topic::Size,
        flag: match schedule.zip(evidence.directory()) {
            Some((schedule, directory)) => schedule.first_image_size(directory),
            None => inputs.flags.image_size,
        },
        recorded: own_size(inputs)
            .map(|size| Sourced::recorded(size, "the checkpoint"))
            .or(recorded.size)
            .or(network.and_then(|it| it.described_size).map(|size| Sourced::recorded(size, "the network's input"))),
        earlier: earlier_size,
        usual: USUAL_IMAGE_SIZE,
        suggested: sizes.small_side.map(ImageSize::square),
    };
    let overridden_size = size.overridden();
    let size = size.settle(inputs);

    let way = recorded.framing.as_ref().map_or(usual.framing, |framing| framing.value);
    // Images that are small, or have the network's size already, are used whole, unless the way has no share of its own.
    let are_used_whole = (sizes.small_side.is_some() || sizes.common_size == Some(size.value)) && way != Framing::Tpu;
    let framing = Part {
        topic: Topic::Crop,
        flag: flags.crop_pct.map(|crop| way.with_crop(crop)),
        recorded: recorded.framing,
        earlier: earlier.map(|earlier| earlier.framing),
        usual: usual.framing,
        suggested: are_used_whole.then(|| way.with_crop_pct(1.0)),
    };
    let interpolation = Part {
        topic: Topic::Interpolation,
        flag: flags.interpolation,
        recorded: recorded.interpolation,
        earlier: earlier.map(|earlier| earlier.interpolation),
        usual: usual.interpolation,
        suggested: None,
    };
    // A flag for the mean alone keeps the recorded deviation.
    let moments = recorded.normalization.as_ref().map_or(usual.normalization, |recorded| recorded.value);
    let by_flags = flags.mean.or(flags.std).map(|_| moments.with_moments(flags.mean, flags.std));
    let are_moments_recorded = recorded.normalization.as_ref().is_some_and(|it| it.origin != Origin::Assumed);
    let normalization = Part {
        topic: Topic::Normalization,
        flag: by_flags.transpose().map_err(Error::msg).context("--mean and --std")?,
        recorded: recorded.normalization,
        earlier: earlier.map(|earlier| earlier.normalization),
        usual: usual.normalization,
        suggested: None,
    };
    let takes_bytes = network.is_some_and(|network| network.takes_bytes);
    if takes_bytes && normalization.flag.is_some() {
        inputs.warn("--mean and --std are unused: the network takes bytes");
    }
    let settled = earlier.filter(|_| inputs.precedent().is_some_and(|rows| rows.basis.is_some()));
    let overridden_normalization = normalization.overridden().filter(|_| !takes_bytes);
    let overridden = [overridden_size, framing.overridden(), interpolation.overridden(), overridden_normalization];
    Ok(Transform {
        overridden: overridden.into_iter().flatten().collect(),
        is_half_normalized: flags.mean.is_some() != flags.std.is_some() && !are_moments_recorded && !takes_bytes,
        size,
        framing: framing.settle(inputs),
        interpolation: interpolation.settle(inputs),
        normalization: match takes_bytes {
            true => Sourced::recorded(Normalization::BYTES, "the network's input, which takes bytes"),
            false => normalization.settle(inputs),
        },
        exif_transpose: settled.map_or(recorded.exif_transpose, |earlier| earlier.exif_transpose),
        blue_first: recorded.blue_first,
        may_be_overridden: recorded.may_be_overridden,
    })
}

/// The size that the checkpoint itself holds.
pub fn own_size(inputs: &Inputs) -> Option<ImageSize> {
    inputs.evidence.network.as_ref().and_then(|network| network.own_size).or(inputs.records.own_size)
}

/// The trainer's record, and for what that lacks, the JSON files beside the checkpoint. A network's own defaults then
/// take the place of what was only assumed.
fn recorded(inputs: &Inputs) -> RecordedTransform {
    let Inputs { records, evidence, .. } = *inputs;
    let recorded = records.run.transform.clone().or(|| of_sidecar(inputs));
    let network = evidence.network.as_ref();
    let completed = network.and_then(|it| timm::with_network_defaults(&recorded, &it.timm_defaults, it.name.as_ref()?));
    let mut recorded = completed.unwrap_or(recorded);
    // Only a default stands where the record cannot be followed, so the flag that must replace it contradicts nothing.
    for setting in records.run.unsupported.0.iter().flat_map(|obstacle| &obstacle.settings) {
        match setting {
            Setting::Size => recorded.size = None,
            Setting::Crop => recorded.framing = recorded.framing.map(|it| Sourced::assumed(it.value)),
            Setting::Interpolation => recorded.interpolation = None,
            Setting::Normalization => recorded.normalization = None,
            Setting::Classes | Setting::Weights | Setting::Tta => {}
        }
    }
    recorded
}

fn of_sidecar(inputs: &Inputs) -> RecordedTransform {
    let sidecar = &inputs.records.sidecar;
    let Some((preprocessing, file)) = sidecar.preprocessing else {
        // Our export of a script's network knows only its size.
        let size = sidecar.image_size.map(|size| Sourced::recorded(size, "the export"));
        return RecordedTransform { size, exif_transpose: sidecar.is_of_transformers, ..RecordedTransform::default() };
    };
    let is_unknown = sidecar.is_known_processor == Some(false);
    if is_unknown {
        inputs.warn(format!(
            "{file} is of a type that dawnwatch does not know, so its keys are taken at their usual meaning"
        ));
    }
    let origin = |topic| match is_unknown || sidecar.unstated.contains(&topic) {
        true => Origin::Assumed,
        false => Origin::Recorded(file.into()),
    };
    RecordedTransform {
        size: sidecar.image_size.map(|size| Sourced::recorded(size, file)),
        framing: Some(Sourced { value: preprocessing.framing, origin: origin(Topic::Crop) }),
        interpolation: Some(Sourced { value: preprocessing.interpolation, origin: origin(Topic::Interpolation) }),
        normalization: Some(Sourced { value: preprocessing.normalization, origin: origin(Topic::Normalization) }),
        exif_transpose: preprocessing.exif_transpose || sidecar.is_of_transformers,
        blue_first: preprocessing.blue_first,
        // Many training scripts save a processor, but validate with transforms of their own.
        may_be_overridden: sidecar.is_known_processor.is_some(),
        ..RecordedTransform::default()
    }
}

/// The preprocessing and the size of the rows that set the precedent.
fn earlier(inputs: &Inputs) -> Option<(Preprocessing, ImageSize)> {
    let rows = inputs.precedent().filter(|_| inputs.flags.purpose == Purpose::Scoring)?;
    match rows.conditions.method.as_ref()?.scored_by {
        ScoredBy::BuiltIn { preprocessing, .. } => Some((preprocessing, rows.image_size)),
        ScoredBy::Command { .. } | ScoredBy::Snapshot { .. } | ScoredBy::Trainer => None,
    }
}
