//! What every way of scoring is given.

use dawnwatch_core::config::ImageSize;
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::run::validation_set::ValidationSet;
use dawnwatch_core::units::Step;

pub struct ScoreRequest<'a> {
    /// The checkpoint's path or address.
    pub path: &'a str,
    /// `None` for `--checkpoint`.
    pub step: Option<Step>,
    pub image_size: ImageSize,
    /// If the checkpoint names the trainer's own.
    pub validation_set: Option<&'a ValidationSet>,
    pub on_progress: OnProgress<'a>,
}
