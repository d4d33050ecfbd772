//! Why a score is unconfirmed, and what confirms it.

use dawnwatch_core::config::format_epoch;
use dawnwatch_core::run::basis::Topic;
use dawnwatch_runs::resolve::spec::{Checks, Doubt};

use super::agreement::is_share_of;
use super::judge::{Cause, Subject};

/// A longer list is no longer something to paste.
const MOST_CLASSES_LISTED: usize = 200;
const IF_MEANT: &str = "If the difference is meant, add --eval_name NAME.";

/// `better_order` has the classes in the order that scores far better, if that is at hand.
pub fn of(cause: Cause, checks: &Checks, better_order: Option<&[String]>) -> String {
    match cause {
        Cause::Waiting => "it waits for the next checkpoints, since it may be right only by chance".to_owned(),
        Cause::Doubts { has_other_loss } => {
            let remark = "The trainer's loss differs from the cross-entropy here, so its accuracy is no proof. ";
            let request = "If that is what the trainer does, add these flags, and else its own values";
            format!("{}{}", if has_other_loss { remark } else { "" }, of_doubts(&checks.doubts, request))
        }
        Cause::Contradiction(subject) => format!("{} {}", difference(subject), of_contradiction(checks)),
        Cause::Inexact(subject) => {
            let has_loss = subject.check.trainer.is_some_and(|comparison| comparison.loss.is_some());
            let proof = if has_loss { "more epochs" } else { "more epochs, or a val_loss beside the accuracy," };
            let (difference, causes) = (difference(subject), of_contradiction(checks));
            format!("{difference} Validating in 16 bits may explain that, which {proof} would show. {causes}")
        }
        Cause::LabelOrder => of_label_order(better_order.unwrap_or_default()),
    }
}

/// The flags come last, where they are easy to copy.
fn of_doubts(doubts: &[Doubt], request: &str) -> String {
    let (mut sentences, mut topics, mut flags) = (Vec::new(), Vec::new(), Vec::new());
    for doubt in doubts {
        match doubt {
            Doubt::Other(sentence) => sentences.push(sentence.clone()),
            Doubt::Assumed(topic, flag) => {
                topics.push(format!("the {}", topic.name()));
                flags.push(&flag[..]);
            }
        }
    }
    if !topics.is_empty() {
        sentences.push(format!(
            "Nothing confirms what is assumed for {}. {request}: {}",
            listed(&topics),
            flags.join(" ")
        ));
    }
    sentences.join("\n")
}

fn difference(Subject { top1, trainer_top1, epoch, images, .. }: Subject) -> String {
    let at = epoch.map(|epoch| format!(" at epoch {}", format_epoch(epoch))).unwrap_or_default();
    let Some((top1, theirs)) = top1.zip(trainer_top1) else {
        return format!(
            "The mAP, binary cross-entropy and F1{at} agree with none of the trainer's own numbers. If it has another \
             loss, have it record its mAP too."
        );
    };
    let remark = match is_share_of(theirs, images) {
        true => String::new(),
        false => format!(", which is no share of {images} images, as if it were of others or a mean over batches"),
    };
    format!("Top-1 {top1:.2}%{at} differs from the trainer's own {theirs:.2}%{remark}.")
}

/// A flag is blamed only if the run records something else.
fn of_contradiction(checks: &Checks) -> String {
    let with_flags = |topics: &[Topic]| {
        listed(&Vec::from_iter(topics.iter().map(|topic| format!("the {} ({})", topic.name(), topic.flag()))))
    };
    if !checks.overridden.is_empty() {
        return format!(
            "A flag overrides what the run records for {}; leave it out. {IF_MEANT}",
            with_flags(&checks.overridden)
        );
    }
    let stated = match &checks.stated[..] {
        [] => String::new(),
        topics => format!(" Also compare {} with the trainer's.", with_flags(topics)),
    };
    if checks.doubts.is_empty() {
        return format!(
            "The trainer may validate on other images, prepare or label them in another way, or save its best \
             accuracy so far.{stated} {IF_MEANT}"
        );
    }
    let doubts = of_doubts(&checks.doubts, "Put the trainer's own values in these flags");
    format!("What is assumed is the likeliest cause.{stated}\n{doubts}")
}

fn of_label_order(order: &[String]) -> String {
    let cause =
        "The labels seem to be in another order than the network's outputs, since another pairing scores far better.";
    match shlex::try_join(order.iter().map(String::as_str)) {
        Ok(words) if (1..=MOST_CLASSES_LISTED).contains(&order.len()) => {
            format!(
                "{cause} List the classes in the trainer's order in a file, or as Run's `classes`. If it is this one, add: --classes <(printf '%s\\n' {words})"
            )
        }
        _ => format!("{cause} List the classes in the trainer's order, with --classes FILE."),
    }
}

/// As in `a, b and c`.
fn listed(items: &[String]) -> String {
    match items {
        [others @ .., last] if !others.is_empty() => format!("{} and {last}", others.join(", ")),
        _ => items.concat(),
    }
}
