//! The one input of an ONNX classifier.

use std::collections::HashSet;

use dawnwatch_formats::FormatError;
use dawnwatch_formats::onnx::{Model, ValueInfo, element};

/// An extent is `None` where the file leaves it dynamic.
#[derive(Clone)]
pub struct ImageInput {
    pub name: String,
    pub batch: Option<usize>,
    pub height: Option<usize>,
    pub width: Option<usize>,
    pub channels: Channels,
    /// Such a network scales and normalises the values itself.
    pub takes_bytes: bool,
}

#[derive(Clone, Copy)]
pub enum Channels {
    First(usize),
    Last(usize),
    /// A grey image without an axis for its channel.
    None,
}

impl Channels {
    pub fn count(self) -> usize {
        match self {
            Self::First(count) | Self::Last(count) => count,
            Self::None => 1,
        }
    }
}

impl ImageInput {
    /// Fails unless the model's only input is a batch of RGB or grey images, in floats or bytes.
    pub fn of(model: &Model) -> Result<Self, FormatError> {
        Self::taking(model, 3)
    }

    /// The same for a model that may also take images with this many channels, which then come first.
    pub fn taking(model: &Model, channels: usize) -> Result<Self, FormatError> {
        // Old exporters list the weights as inputs too.
        let weights: HashSet<&str> = model.graph.initializers.iter().map(|tensor| &*tensor.name).collect();
        let mut inputs = model.graph.inputs.iter().filter(|input| !weights.contains(&*input.name));
        let input = inputs.next().and_then(|input| Self::of_declared(input, channels));
        let other = inputs.next().map(|other| format!(", but it also has `{}`", other.name));
        input.filter(|_| other.is_none()).ok_or_else(|| {
            FormatError::Unsuitable(format!(
                "it must have one input, a batch of RGB or grey images in floats or bytes{}; export it again, or score \
                 it with --eval_command",
                other.unwrap_or_default()
            ))
        })
    }

    fn of_declared(input: &ValueInfo, given: usize) -> Option<Self> {
        let takes_bytes = match input.element() {
            Some(element::U8) => true,
            Some(other) if !element::is_float(other) => return None,
            _ => false,
        };
        let (batch, height, width, channels) = match input.shape().unwrap_or(vec![None; 4])[..] {
            [batch, Some(count), height, width] if count == given && given != 3 => {
                (batch, height, width, Channels::First(count))
            }
            [batch, height, width, Some(count @ (1 | 3))] => (batch, height, width, Channels::Last(count)),
            [batch, count @ (Some(1 | 3) | None), height, width] => {
                (batch, height, width, Channels::First(count.unwrap_or(3)))
            }
            // A first or last axis of three would be the channels of one image.
            [batch, height @ Some(_), width @ Some(4..)] if batch != Some(3) => (batch, height, width, Channels::None),
            _ => return None,
        };
        Some(Self { name: input.name.clone(), batch, height, width, channels, takes_bytes })
    }

    /// Its shape for these images.
    pub fn shape(&self, images: usize, [height, width]: [usize; 2]) -> Vec<usize> {
        match self.channels {
            Channels::First(count) => vec![images, count, height, width],
            Channels::Last(count) => vec![images, height, width, count],
            Channels::None => vec![images, height, width],
        }
    }
}
