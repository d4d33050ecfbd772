//! Named sets of defaults.

use serde::{Deserialize, Serialize};

use super::choice::name_of;
use super::data_source::Noise;
use super::layout::ModelSpec;
use super::model_name::ModelName;
use super::phases::PhaseList;
use super::preprocessing::{Augmentation, Normalization, Preprocessing, Tta};
use super::rate::RateSchedule;

/// The longest side of images that get the `small` recipe.
const SMALL_IMAGE: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum RecipeName {
    Demo,
    Small,
    Photos,
    Cifar10Fast,
    #[value(name = "cifar10-94")]
    Cifar10To94,
    Cifar10Resnet56,
    ImagenetResnet50,
    ImagenetResnet50Fast,
}

impl RecipeName {
    /// What stands in for its data under `--use_synthetic_data`.
    pub fn noise(self) -> Noise {
        match self {
            Self::Demo | Self::Small | Self::Cifar10Fast | Self::Cifar10To94 | Self::Cifar10Resnet56 => {
                Noise { images: 50_000, size: 32, classes: 10 }
            }
            Self::Photos | Self::ImagenetResnet50 | Self::ImagenetResnet50Fast => {
                Noise { images: 1_281_167, size: 256, classes: 1000 }
            }
        }
    }

    /// The recipe for images of this typical width and height.
    pub fn for_images(dimensions: [usize; 2], in_records: bool) -> Self {
        if dimensions.iter().all(|&side| side <= SMALL_IMAGE) {
            Self::Small
        } else if in_records {
            // As tensorflow/tpu's script would, whose format they are in.
            Self::ImagenetResnet50
        } else {
            Self::Photos
        }
    }
}

impl std::fmt::Display for RecipeName {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&name_of(self))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
pub enum Optimizer {
    Sgd,
    // SGD that moves a kernel as far, for its norm, as it would move one whose filters have a norm of one.
    RelativeSgd,
    Muon,
}

/// When sizes and rates change.
#[derive(Clone, Copy)]
enum Timing {
    /// Spread over however many epochs the run has, ending at the images' own size.
    Scaled {
        largest: usize,
        multiple: usize,
    },
    /// At the images' own size within these limits. The rates are as for `Scaled`, or else as for `Triangle`.
    OneSize {
        smallest: usize,
        largest: usize,
        triangle_warmup: Option<f64>,
    },
    /// Sizes by their first share of the run, and a rate that rises for `warmup` of it and then falls to zero.
    Triangle {
        phases: &'static [(f64, usize)],
        warmup: f64,
    },
    Fixed {
        phases: &'static [(f64, usize)],
        levels: &'static [(f64, f64)],
    },
}

#[derive(Clone)]
pub struct Recipe {
    pub name: RecipeName,
    pub model: ModelSpec,
    /// What identifies the weights to start from, if not random ones.
    pub init: Option<String>,
    pub epochs: f64,
    /// Whether `--train_steps` can only shorten the run.
    pub steps_only_cap: bool,
    pub batch_size: usize,
    /// The peak rate at `reference_batch`; it scales with the batch.
    pub base_learning_rate: f64,
    pub reference_batch: usize,
    pub optimizer: Optimizer,
    pub momentum: f64,
    pub nesterov: bool,
    pub weight_decay: f64,
    pub label_smoothing: f64,
    pub batch_norm_decay: f64,
    pub augmentation: Augmentation,
    pub preprocessing: Preprocessing,
    pub tta: Tta,
    /// Whether it has been shown to reach its accuracy in bf16 too.
    pub allows_bf16: bool,
    timing: Timing,
}

impl Recipe {
    pub fn named(name: RecipeName) -> Self {
        let recipe = match name {
            RecipeName::Demo => Self { epochs: 6.0, batch_size: 64, ..Self::small() },
            RecipeName::Small => Self::small(),
            RecipeName::Photos => Self::photos(),
            RecipeName::Cifar10Fast => Self::cifar10_fast(),
            RecipeName::Cifar10To94 => Self::cifar10_to_94(),
            RecipeName::Cifar10Resnet56 => Self::cifar10_resnet56(),
            RecipeName::ImagenetResnet50 => Self::imagenet_resnet50(),
            RecipeName::ImagenetResnet50Fast => Self::imagenet_resnet50_fast(),
        };
        Self { name, ..recipe }
    }

    fn cifar10_resnet56() -> Self {
        Self {
            name: RecipeName::Cifar10Resnet56,
            model: ModelSpec::Named(ModelName::RESNET56),
            init: None,
            epochs: 182.0,
            steps_only_cap: false,
            batch_size: 128,
            base_learning_rate: 0.1,
            reference_batch: 128,
            optimizer: Optimizer::Sgd,
            momentum: 0.9,
            nesterov: false,
            // The gradient of a penalty of 2e-4 · Σw².
            weight_decay: 4e-4,
            label_smoothing: 0.0,
            batch_norm_decay: 0.997,
            augmentation: Augmentation::ShiftFlip,
            preprocessing: Preprocessing::SMALL_IMAGES,
            tta: Tta::None,
            allows_bf16: false,
            timing: Timing::Fixed { phases: &[(0.0, 32)], levels: &[(1.0, 0.0), (0.1, 91.0), (0.01, 136.0)] },
        }
    }

    fn cifar10_fast() -> Self {
        Self {
            model: ModelSpec::Named(ModelName::RESNET9),
            epochs: 16.0,
            batch_size: 500,
            base_learning_rate: 0.05,
            reference_batch: 500,
            optimizer: Optimizer::Muon,
            momentum: 0.8,
            nesterov: true,
            weight_decay: 0.0,
            label_smoothing: 0.2,
            batch_norm_decay: 0.8,
            augmentation: Augmentation::NudgeAlternate,
            preprocessing: Preprocessing { normalization: Normalization::IMAGENET, ..Preprocessing::SMALL_IMAGES },
            timing: Timing::Triangle { phases: &[(0.0, 16), (0.25, 24), (0.625, 32)], warmup: 0.05 },
            ..Self::cifar10_resnet56()
        }
    }

    fn cifar10_to_94() -> Self {
        Self {
            model: ModelSpec::Named(ModelName::CONVNET8),
            epochs: 12.0,
            base_learning_rate: 0.06,
            // Under Muon it reaches only the classifier.
            weight_decay: 0.2,
            tta: Tta::Selective,
            allows_bf16: true,
            timing: Timing::Triangle { phases: &[(0.0, 16), (1.0 / 12.0, 24), (5.0 / 12.0, 32)], warmup: 0.02 },
            ..Self::cifar10_fast()
        }
    }

    fn small() -> Self {
        Self {
            model: ModelSpec::Named(ModelName::RESNET20),
            epochs: 30.0,
            batch_norm_decay: 0.9,
            timing: Timing::Scaled { largest: SMALL_IMAGE, multiple: 4 },
            ..Self::cifar10_resnet56()
        }
    }

    fn photos() -> Self {
        Self {
            model: ModelSpec::Named(ModelName::RESNET18),
            batch_size: 64,
            augmentation: Augmentation::MildCropFlip,
            preprocessing: Preprocessing { exif_transpose: true, ..Preprocessing::TORCHVISION },
            timing: Timing::Scaled { largest: 224, multiple: 16 },
            ..Self::small()
        }
    }

    fn imagenet_resnet50() -> Self {
        Self {
            model: ModelSpec::Named(ModelName::RESNET50),
            epochs: 90.0,
            batch_size: 1024,
            reference_batch: 256,
            nesterov: true,
            weight_decay: 1e-4,
            augmentation: Augmentation::CropFlip,
            preprocessing: Preprocessing::TPU,
            timing: Timing::Fixed {
                phases: &[(0.0, 224)],
                levels: &[(1.0, 5.0), (0.1, 30.0), (0.01, 60.0), (0.001, 80.0)],
            },
            ..Self::small()
        }
    }

    fn imagenet_resnet50_fast() -> Self {
        Self {
            epochs: 50.0,
            steps_only_cap: true,
            timing: Timing::Fixed {
                phases: &[(0.0, 128), (18.0, 224), (41.0, 288)],
                levels: &[(1.0, 4.0), (0.1, 21.0), (0.01, 35.0), (0.001, 43.0)],
            },
            ..Self::imagenet_resnet50()
        }
    }

    /// This recipe for starting from trained weights: their network and pixel values, one size, and a tenth of the rate.
    pub fn for_fine_tuning(
        self,
        model: ModelSpec,
        init: String,
        trained_with: &Preprocessing,
        trained_size: Option<usize>,
    ) -> Self {
        let largest = trained_size.unwrap_or(224);
        let timing = match self.timing {
            Timing::Scaled { .. } => {
                Timing::OneSize { smallest: SMALL_IMAGE.min(largest), largest, triangle_warmup: None }
            }
            fixed => fixed,
        };
        let Preprocessing { interpolation, normalization, .. } = *trained_with;
        let preprocessing = Preprocessing { interpolation, normalization, ..self.preprocessing };
        Self {
            model,
            init: Some(init),
            base_learning_rate: self.base_learning_rate / 10.0,
            preprocessing,
            timing,
            ..self
        }
    }

    /// This fine-tuning recipe with a rate that suits weights from any source. Their kernels' norms differ tenfold, and
    /// plain SGD would need a rate for each.
    pub fn with_relative_rate(mut self) -> Self {
        if let Timing::OneSize { triangle_warmup, .. } = &mut self.timing {
            *triangle_warmup = Some(0.1);
        }
        if self.augmentation == Augmentation::ShiftFlip {
            self.augmentation = Augmentation::NudgeAlternate;
        }
        Self {
            optimizer: Optimizer::RelativeSgd,
            base_learning_rate: 2.5 * self.base_learning_rate,
            momentum: 0.8,
            nesterov: true,
            ..self
        }
    }

    /// `None` if they depend on the data.
    pub fn fixed_phases(&self) -> Option<PhaseList> {
        if let Timing::Fixed { phases, .. } = self.timing { Some(PhaseList(phases.to_vec())) } else { None }
    }

    /// The phases of a run of `epochs` on images whose shorter side is `image_size`.
    pub fn phases(&self, epochs: f64, image_size: usize) -> PhaseList {
        match self.timing {
            Timing::Fixed { phases, .. } => PhaseList(phases.to_vec()),
            Timing::Triangle { phases, .. } => {
                PhaseList(phases.iter().map(|&(share, size)| (share * epochs, size)).collect())
            }
            Timing::OneSize { smallest, largest, .. } => PhaseList(vec![(0.0, image_size.clamp(smallest, largest))]),
            Timing::Scaled { largest, multiple } => {
                let full = image_size.clamp(8, largest);
                let size = |quarters: usize| (full * quarters / 4).next_multiple_of(multiple).max(8).min(full);
                // Whole epochs where there are enough, so that phases add no rows to the results.
                let start = |thirds: f64| {
                    let epoch = epochs * thirds / 3.0;
                    if epochs >= 3.0 { epoch.floor() } else { epoch }
                };
                let mut phases = vec![(0.0, size(2)), (start(1.0), size(3)), (start(2.0), full)];
                phases.dedup_by_key(|phase| phase.1);
                PhaseList(phases)
            }
        }
    }

    pub fn rate_schedule(&self, epochs: f64) -> RateSchedule {
        match self.timing {
            Timing::Triangle { warmup, .. } | Timing::OneSize { triangle_warmup: Some(warmup), .. } => {
                RateSchedule::Linear { warmup_epochs: warmup * epochs }
            }
            Timing::Fixed { levels, .. } => RateSchedule::Stepped(levels.to_vec()),
            Timing::Scaled { .. } | Timing::OneSize { .. } => {
                let warmup_epochs = (epochs / 6.0).min(5.0);
                RateSchedule::Stepped(vec![(1.0, warmup_epochs), (0.1, epochs * 0.8), (0.01, epochs * 0.95)])
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scaled_phases_end_at_the_images_own_size() {
        let phases = |name, epochs, size| Recipe::named(name).phases(epochs, size).0;
        assert_eq!(phases(RecipeName::Small, 6.0, 32), [(0.0, 16), (2.0, 24), (4.0, 32)]);
        assert_eq!(phases(RecipeName::Small, 10.0, 28), [(0.0, 16), (3.0, 24), (6.0, 28)]);
        assert_eq!(phases(RecipeName::Small, 6.0, 8), [(0.0, 8)]);
        assert_eq!(phases(RecipeName::Photos, 1.5, 375), [(0.0, 112), (0.5, 176), (1.0, 224)]);
    }
}
