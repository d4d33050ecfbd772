//! What every way of scoring is given.

use dawnwatch_core::config::ImageSize;
use dawnwatch_core::progress::OnProgress;
use dawnwatch_core::units::Step;

pub struct ScoreRequest<'a> {
    /// The checkpoint's path or address.
    pub path: &'a str,
    /// `None` for `--checkpoint`.
    pub step: Option<Step>,
    pub image_size: ImageSize,
    pub on_progress: OnProgress<'a>,
}
