//! Settling how a run is scored. This is where every number's meaning is decided, and it does no I/O.
//!
//! As a rule a flag comes first, then what was matched to the trainer's accuracy, then what the run records, then what
//! was assumed for its earlier rows, and last a fresh assumption. `tests.rs` has each row of that order.
//!
//! | Module | Decides |
//! |---|---|
//! | `unsupported` | whether the run records what we cannot follow |
//! | `network` | the network, and which of its weights |
//! | `data` | the images, and their labels |
//! | `transform` | the size, the crop, the filter and the normalisation |
//! | `matching` | what to try where the run leaves those open |
//! | `checks` | what a score has to pass to get a row |
//! | [`schedule`] | steps, epochs, phases and the run's end |
//! | `clock` | what hours count from |
//! | `table` | what the scores store of all that |

#![expect(clippy::result_large_err, reason = "a run is resolved only a few times")]

mod checks;
mod clock;
mod data;
mod inputs;
mod matching;
mod network;
pub mod schedule;
pub mod spec;
mod table;
#[cfg(test)]
mod tests;
mod transform;
mod unsupported;

use dawnwatch_core::config::{Origin, Tta};
use dawnwatch_core::run::basis::{Statement, Topic};

use crate::evidence::stored::StoredScores;
use crate::evidence::{Evidence, Subject};
use crate::flags::Flags;
use inputs::Inputs;
pub use inputs::{Need, NetworkSource, Unresolved};
use spec::RunSpec;

/// Some evidence is costly, and which of it is needed depends on what is decided first. So this may answer with a
/// [`Need`]. The caller then adds that to the evidence, and asks again.
pub fn resolve(flags: &Flags, evidence: &Evidence, stored: &StoredScores) -> Result<RunSpec, Unresolved> {
    let inputs = &Inputs::new(flags, evidence, stored);
    unsupported::refuse(inputs)?;
    let network = network::resolve(inputs);
    // Python takes long over a network, so a mistake in the data is named first.
    if matches!(network, Err(Unresolved::Needs(Need::Network(NetworkSource::Recipe { .. })))) {
        data::resolve(inputs, None)?;
    }
    let network = network?;
    let weights = network::weights(inputs);
    let schedule = evidence.directory().map(|directory| schedule::of_directory(inputs, directory)).transpose()?;
    let (data, of_data) = data::resolve(inputs, schedule.as_ref())?;
    let unmatched = transform::resolve(inputs, schedule.as_ref())?;
    let transform = evidence.matched.map_or_else(|| unmatched.clone(), |found| matching::with_match(&unmatched, found));

    let mut statements = vec![Statement::new(Topic::Network, network.name)];
    statements.extend(weights.clone().map(|set| Statement::new(Topic::Weights, set)));
    statements.extend(of_data);
    // The trainer's accuracy also confirms the network and the labels.
    let is_matched_now = evidence.matched.is_some_and(|found| found.is_sure);
    let matched_rows = inputs.precedent().filter(|rows| rows.are_matched());
    for statement in statements.iter_mut().filter(|statement| statement.origin == Origin::Assumed) {
        if is_matched_now || matched_rows.and_then(|rows| rows.origin(statement.topic)) == Some(&Origin::Matched) {
            statement.origin = Origin::Matched;
        }
    }
    // A command is told the size, and sees to the rest itself. A trainer's own images are prepared already.
    let is_prepared_here = !flags.has_command() && inputs.validation_set().is_none();
    statements.extend(transform.statements().into_iter().filter(|it| is_prepared_here || it.topic == Topic::Size));
    let is_matched = is_matched_now || (matched_rows.is_some() && stored.own.is_some() && !flags.rescore);
    let checks = checks::resolve(inputs, &transform, &statements, is_matched);
    let candidates = matching::candidates(inputs, &transform, !checks.doubts.is_empty());

    let tta = flags.tta.or(inputs.own_run().map(|run| run.config.tta)).unwrap_or(Tta::None);
    let (table, timeline) = match (&evidence.subject, schedule) {
        (Subject::OwnRun(run), _) => (Some(table::of_own_run(inputs, run)), None),
        (Subject::OtherRun(directory), Some(schedule)) => {
            let timeline = clock::timeline(inputs, directory, schedule);
            (
                Some(table::of_other_run(inputs, directory, &timeline, &transform, &statements, is_matched)),
                Some(timeline),
            )
        }
        _ => (None, None),
    };
    Ok(RunSpec {
        fp32_because: network.fp32_because,
        classes: inputs.own_classes().map(<[String]>::to_vec),
        transform,
        tta,
        threshold: data::threshold(inputs),
        data,
        statements,
        checks,
        candidates,
        table,
        timeline,
        warnings: inputs.warnings.take(),
    })
}
