//! How a validation image is shown to the network, and where each part of that came from.

use anyhow::{Context, Error, Result};
use dawnwatch_core::config::{
    Crop, Framing, Interpolation, Normalization, Origin, Preprocessing, Sourced, parse_image_size,
};
use dawnwatch_core::run::basis::{Statement, Topic};
use dawnwatch_data::{Images, ReadError, evenly_spaced_indices};
use dawnwatch_runs::trainers::RecordedView;

use crate::open::USUAL_IMAGE_SIZE;
use crate::settings::PreprocessingFlags;

/// Nobody crops images of this size or less for validation.
const LARGEST_WHOLE_SIDE: usize = 64;
const IMAGES_MEASURED: usize = 64;

#[derive(Clone, PartialEq)]
pub struct View {
    pub size: Sourced<usize>,
    pub framing: Sourced<Framing>,
    pub interpolation: Sourced<Interpolation>,
    pub normalization: Sourced<Normalization>,
    pub exif_transpose: bool,
    blue_first: bool,
    /// Whether the trainer may have done otherwise than it recorded.
    is_only_likely: bool,
    /// Whether each checkpoint holds its size itself.
    pub has_own_size: bool,
}

/// What a sample of the validation images has in common.
#[derive(Clone, Copy)]
pub struct ImageSizes {
    /// If all are squares of one size.
    pub common_side: Option<usize>,
    /// The largest of their shorter sides, if all are small.
    small_side: Option<usize>,
}

impl ImageSizes {
    pub fn measure(images: &dyn Images) -> Result<Self> {
        let mut sizes = Vec::new();
        for index in evenly_spaced_indices(images.len(), IMAGES_MEASURED) {
            let (width, height) = match images.read(index, false) {
                Ok(example) => (example.image.width() as usize, example.image.height() as usize),
                Err(ReadError::BadImage { .. }) => continue,
                Err(ReadError::Failed(error)) => return Err(error),
            };
            if width.max(height) > LARGEST_WHOLE_SIDE
                && (width != height || sizes.iter().any(|&size| size != [width; 2]))
            {
                return Ok(Self { common_side: None, small_side: None });
            }
            sizes.push([width, height]);
        }
        let first_side = sizes.first().map(|&[width, _]| width);
        let are_small = sizes.as_flattened().iter().all(|&side| side <= LARGEST_WHOLE_SIDE);
        let is_usable = |side: &usize| parse_image_size(&side.to_string()).is_ok();
        Ok(Self {
            common_side: first_side.filter(|&side| sizes.iter().all(|&size| size == [side; 2])).filter(is_usable),
            small_side: sizes
                .iter()
                .map(|&[width, height]| width.min(height))
                .max()
                .filter(|_| are_small)
                .filter(is_usable),
        })
    }
}

/// Puts a flag's value in place, and says so if the run has recorded another.
fn set_by_flag<T: PartialEq>(part: &mut Sourced<T>, value: Option<T>, topic: Topic) {
    let Some(value) = value else { return };
    if let Origin::Recorded(place) = &part.origin
        && part.value != value
    {
        log::warn!("{} overrides the {} from {place}", topic.flag(), topic.name());
    }
    *part = Sourced::flag(value);
}

impl View {
    /// `usual` is what the checkpoint's framework does when nothing says otherwise.
    pub fn new(recorded: RecordedView, usual: Preprocessing) -> Self {
        Self {
            size: recorded.size.unwrap_or(Sourced::assumed(USUAL_IMAGE_SIZE)),
            framing: recorded.framing.unwrap_or(Sourced::assumed(usual.framing)),
            interpolation: recorded.interpolation.unwrap_or(Sourced::assumed(usual.interpolation)),
            normalization: recorded.normalization.unwrap_or(Sourced::assumed(usual.normalization)),
            exif_transpose: recorded.exif_transpose,
            blue_first: recorded.blue_first,
            is_only_likely: recorded.is_only_likely,
            has_own_size: false,
        }
    }

    pub fn with_flags(mut self, flags: &PreprocessingFlags) -> Result<Self> {
        let framing = flags.crop_pct.map(|crop| match crop {
            Crop::Share(share) => self.framing.value.with_crop_pct(share),
            Crop::Squash => Framing::Squash { crop_pct: 1.0 },
        });
        set_by_flag(&mut self.framing, framing, Topic::Crop);
        set_by_flag(&mut self.interpolation, flags.interpolation, Topic::Interpolation);
        if flags.mean.is_some() || flags.std.is_some() {
            let normalization = self.normalization.value.with_moments(flags.mean, flags.std);
            let normalization = normalization.map_err(Error::msg).context("--mean and --std")?;
            set_by_flag(&mut self.normalization, Some(normalization), Topic::Normalization);
        }
        Ok(self)
    }

    /// `own` is the size that the checkpoint itself holds.
    pub fn set_size(&mut self, by_flags: Option<usize>, own: Option<usize>) {
        self.has_own_size = own.is_some();
        if let Some(size) = own {
            self.size = Sourced::recorded(size, "the checkpoint");
        }
        // Scoring at another size is often meant, so it needs no warning.
        if let Some(size) = by_flags {
            self.size = Sourced::flag(size);
        }
    }

    /// For a network that takes bytes, and so normalises them itself.
    pub fn leave_bytes(&mut self) {
        if self.normalization.origin == Origin::Flag {
            log::warn!("--mean and --std are unused: the network takes bytes");
        }
        self.normalization = Sourced::recorded(Normalization::BYTES, "the network's input, which takes bytes");
    }

    /// Whether the trainer may have done otherwise in this part.
    pub fn is_open<T>(&self, part: &Sourced<T>) -> bool {
        part.origin == Origin::Assumed || (self.is_only_likely && matches!(part.origin, Origin::Recorded(_)))
    }

    pub fn has_open_part(&self) -> bool {
        self.size.origin == Origin::Assumed
            || self.is_open(&self.framing)
            || self.is_open(&self.interpolation)
            || self.is_open(&self.normalization)
    }

    /// Images that are small, or have the network's size already, are used whole.
    pub fn assume_from(&mut self, sizes: ImageSizes) {
        if let (Origin::Assumed, Some(side)) = (&self.size.origin, sizes.small_side) {
            self.size.value = side;
        }
        let are_used_whole = sizes.small_side.is_some() || sizes.common_side == Some(self.size.value);
        // tensorflow/tpu's script crops whatever it is given.
        if self.framing.origin == Origin::Assumed && self.framing.value != Framing::Tpu && are_used_whole {
            self.framing.value = self.framing.value.with_crop_pct(1.0);
        }
    }

    pub fn preprocessing(&self) -> Preprocessing {
        Preprocessing {
            framing: self.framing.value,
            interpolation: self.interpolation.value,
            normalization: self.normalization.value,
            exif_transpose: self.exif_transpose,
            blue_first: self.blue_first,
        }
    }

    pub fn statements(&self) -> [Statement; 4] {
        [
            Statement::new(Topic::Size, self.size.clone().map(|pixels| format!("{pixels} pixels"))),
            Statement::new(Topic::Crop, self.framing.clone()),
            Statement::new(Topic::Interpolation, self.interpolation.clone().map(Interpolation::in_words)),
            Statement::new(Topic::Normalization, self.normalization.clone()),
        ]
    }
}
