//! What stands between a score and its row: the assumptions that could change it, and what it is compared with.

use dawnwatch_core::config::{Framing, Normalization, Origin, Tta, name_of};
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_core::run::private::without_folders;
use dawnwatch_models::checkpoint::Kind;

use super::inputs::Inputs;
use super::spec::{Checks, Doubt, Transform};
use crate::evidence::images::ImageFacts;

/// `is_matched` says that the trainer's own numbers confirm all the `statements`.
pub fn resolve(inputs: &Inputs, transform: &Transform, statements: &[Statement], is_matched: bool) -> Checks {
    let Inputs { flags, evidence, .. } = *inputs;
    if !flags.purpose.needs_images() || inputs.own_run().is_some() {
        return Checks::default();
    }
    // The inputs and the labels are the trainer's own.
    if inputs.validation_set().is_some() {
        let is_comparable = !flags.is_named() && !is_other_method(inputs) && !inputs.takes_trainers_logits();
        return Checks { is_comparable, is_recorded: true, has_trainers_inputs: true, ..Checks::default() };
    }
    let deciding = || statements.iter().filter(|statement| statement.topic.affects_accuracy());
    let by_flags = deciding().filter(|statement| statement.origin == Origin::Flag).map(|statement| statement.topic);
    let is_comparable = !flags.is_named() && !is_other_method(inputs);
    let mut doubts = Vec::new();
    if !is_matched {
        let assumed = deciding().filter(|statement| statement.origin == Origin::Assumed);
        doubts.extend(assumed.filter_map(|statement| of_assumption(inputs, transform, statement.topic)));
        doubts.extend(transform.is_half_normalized.then(|| normalization_flags(transform)).flatten());
        doubts.extend(of_overrides(inputs, transform).filter(|_| is_comparable));
        doubts.extend(evidence.images.iter().flat_map(|images| of_images(inputs, images)));
    }
    let classes = statements.iter().find(|statement| statement.topic == Topic::Classes);
    let is_recorded = transform.statements().iter().all(|it| matches!(it.origin, Origin::Recorded(_)));
    Checks {
        doubts,
        is_comparable,
        is_recorded: is_matched || (is_recorded && !transform.may_be_overridden),
        has_trainers_inputs: false,
        label_order: classes
            .map(|it| it.origin.clone())
            .filter(|origin| !(flags.is_named() && *origin == Origin::Flag)),
        stated: by_flags.filter(|topic| !transform.overridden.contains(topic)).collect(),
        overridden: transform.overridden.clone(),
    }
}

/// Whether a flag asks for another score than the trainer's, on purpose.
fn is_other_method(inputs: &Inputs) -> bool {
    let flags = inputs.flags;
    flags.tta.unwrap_or_default() != Tta::None || flags.has_other_dtype || !inputs.scores_the_validated_weights()
}

/// `None` if it cannot change the score.
fn of_assumption(inputs: &Inputs, transform: &Transform, topic: Topic) -> Option<Doubt> {
    let (size, framing) = (transform.size.value, transform.framing.value);
    let flags = match topic {
        Topic::Network => "--network resnet".to_owned(),
        Topic::Weights => "--weights raw".to_owned(),
        Topic::Size if inputs.flags.has_command() && !inputs.flags.command_takes_size => return None,
        Topic::Size => format!("--image_size {size}"),
        Topic::Crop if framing == (Framing::Squash { crop_pct: 1.0 }) => "--crop_pct squash".to_owned(),
        Topic::Crop => format!("--crop_pct {}", framing.crop_pct(size)),
        Topic::Interpolation if !inputs.evidence.images.as_ref()?.sizes.are_resized(size, framing) => return None,
        Topic::Interpolation => format!("--interpolation {}", name_of(&transform.interpolation.value)),
        Topic::Normalization => return normalization_flags(transform),
        // Sorted names are taken as right, since labels in another order show themselves.
        Topic::Classes => {
            let class_map = inputs.records.run.class_map.as_ref()?;
            return Some(Doubt::Other(format!(
                "The run's class map, {class_map}, cannot be followed. List the classes in label order with --classes FILE."
            )));
        }
        Topic::Data | Topic::Epochs | Topic::Clock => return None,
    };
    Some(Doubt::Assumed(topic, flags))
}

fn normalization_flags(transform: &Transform) -> Option<Doubt> {
    let Normalization::Fixed { mean, std } = transform.normalization.value else { return None };
    let [mean, std] = [mean, std].map(|channels| match channels {
        [red, green, blue] if red == green && green == blue => red.to_string(),
        _ => channels.map(|channel| channel.to_string()).join(","),
    });
    Some(Doubt::Assumed(Topic::Normalization, format!("--mean {mean} --std {std}")))
}

/// A trainer's own arguments outweigh a flag. A published model's defaults do not, since no run is being repeated.
fn of_overrides(inputs: &Inputs, transform: &Transform) -> Option<Doubt> {
    let records = inputs.records;
    // TensorFlow's checkpoints hold no arguments, and ours have no validation of their own to repeat.
    let has_arguments =
        records.run.transform.framing.is_some() && records.kind != Kind::TensorFlow && !records.is_native();
    let is_firm = has_arguments && !transform.may_be_overridden;
    let topic = transform.overridden.first().filter(|_| is_firm)?;
    Some(Doubt::Other(format!(
        "{} records another {} than {} gives. Leave the flag out, or add --eval_name NAME if the difference is meant.",
        records.trainer.name(),
        topic.name(),
        topic.flag()
    )))
}

fn of_images(inputs: &Inputs, images: &ImageFacts) -> Vec<Doubt> {
    let Inputs { flags, records, .. } = *inputs;
    let is_trainers_own = records.run.names_validation_data && flags.data.source.is_none();
    let matched_rows = inputs.precedent().filter(|rows| rows.are_matched());
    let matched_data = matched_rows.and_then(|rows| rows.basis.as_ref()?.statement(Topic::Data));
    let is_as_matched = matched_data.is_some_and(|data| data.value == without_folders(&images.description));
    // A name that no other flag accounts for is there for these images.
    let is_chosen = flags.data.is_all_validation || (flags.is_named() && !is_other_method(inputs));
    let is_validation = images.is_called_validation || is_trainers_own || is_as_matched || is_chosen;
    let unsplit = (!is_validation).then(|| {
        format!(
            "Nothing calls {} validation, so it may hold the training images. Give --data_dir the validation images \
             alone. If that is what these are, add: --val_split 1",
            images.description
        )
    });
    let ambiguity = images.ambiguity.clone().filter(|_| !(is_as_matched || (flags.is_named() && is_chosen)));
    unsplit.into_iter().chain(ambiguity).map(Doubt::Other).collect()
}
