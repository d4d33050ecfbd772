//! The stage that compares each score with the accuracy that the trainer itself measured.

use dawnwatch_core::config::{Origin, format_epoch};
use dawnwatch_core::run::basis::{Basis, Topic};
use dawnwatch_core::run::score::Score;

#[derive(Default)]
pub struct CrossCheck {
    has_explained: bool,
}

impl CrossCheck {
    /// Each row's own line in the log shows both numbers, so only the first difference is explained.
    pub fn check(&mut self, score: &Score) {
        let (Some(theirs), Some(basis)) = (score.trainer_top1, &score.basis) else { return };
        if self.has_explained || !score.covers_all_images() || score.tally.agrees_with(theirs) {
            return;
        }
        self.has_explained = true;
        let [ours, _] = score.tally.accuracies();
        log::warn!(
            "epoch {}: top-1 {ours:.2}% differs from the trainer's own {theirs:.2}%. {}",
            format_epoch(score.epoch),
            likely_cause(basis)
        );
    }
}

fn likely_cause(basis: &Basis) -> String {
    let flags_with = |origin: Origin| {
        let statements = basis.statements.iter().filter(|statement| statement.origin == origin);
        let topics = statements.map(|statement| statement.topic);
        // Most runs need `--data_dir`, so having it is no sign of a mistake.
        let suspects = topics.filter(|&topic| topic.affects_accuracy() && topic != Topic::Data);
        let named: Vec<_> = suspects.map(|topic| format!("the {} ({})", topic.name(), topic.flag())).collect();
        (!named.is_empty()).then(|| named.join(", "))
    };
    if let Some(given) = flags_with(Origin::Flag) {
        format!("The likely cause is what a flag has set: {given}. Correct it or leave it out, and add --rescore")
    } else if let Some(assumed) = flags_with(Origin::Assumed) {
        format!("The likely cause is what is assumed: {assumed}. Give the trainer's values, and add --rescore")
    } else if flags_with(Origin::Matched).is_some() {
        "The preprocessing may have matched an earlier checkpoint by chance; --rescore matches it on more of them"
            .into()
    } else {
        "The likely cause is other validation images (--data_dir), or code of the trainer's that does otherwise than \
         the run records. Give its preprocessing as flags, and add --rescore"
            .into()
    }
}
