//! The one input of an ONNX classifier, and RGB pixels in the form that it takes.

use anyhow::Result;
use rten::{DataType, Dimension, Value, ValueType};

use crate::config::LUMA;

/// An extent is `None` where the file leaves it dynamic.
pub struct Input {
    pub batch: Option<usize>,
    pub height: Option<usize>,
    pub width: Option<usize>,
    channels: Channels,
    /// Such a network scales and normalises the values itself.
    pub takes_bytes: bool,
}

#[derive(Clone, Copy)]
enum Channels {
    First(usize),
    Last(usize),
    /// A grey image without an axis for its channel.
    None,
}

impl Input {
    /// `None` unless the model's only input is a batch of RGB or grey images, in floats or bytes.
    pub fn of(model: &rten::Model) -> Option<Self> {
        let &[input] = model.input_ids() else { return None };
        let takes_bytes = match model.node_info(input)?.dtype() {
            None | Some(ValueType::Tensor(DataType::Float)) => false,
            Some(ValueType::Tensor(DataType::UInt8)) => true,
            Some(_) => return None,
        };
        let fixed_extent = |dimension: &Dimension| match *dimension {
            Dimension::Fixed(extent @ 1..) => Some(extent),
            _ => None,
        };
        let shape = model.input_shape(0).map_or(vec![None; 4], |shape| shape.iter().map(fixed_extent).collect());
        let (batch, height, width, channels) = match shape[..] {
            [batch, height, width, Some(count @ (1 | 3))] => (batch, height, width, Channels::Last(count)),
            [batch, count @ (Some(1 | 3) | None), height, width] => {
                (batch, height, width, Channels::First(count.unwrap_or(3)))
            }
            [batch, height, width] if height == width && height.is_some() && batch != Some(3) => {
                (batch, height, width, Channels::None)
            }
            _ => return None,
        };
        Some(Self { batch, height, width, channels, takes_bytes })
    }

    /// `pixels` are `[images, size, size, 3]`.
    pub fn value(&self, pixels: Vec<f32>, images: usize, size: usize) -> Result<Value> {
        let grey = |pixel: &[f32]| pixel.iter().zip(LUMA).map(|(value, share)| value * share).sum();
        let values = match self.channels {
            Channels::Last(3) => pixels,
            Channels::First(3) => {
                let images = pixels.chunks(3 * size * size);
                images
                    .flat_map(|image| (0..3).flat_map(|channel| image[channel..].iter().step_by(3)))
                    .copied()
                    .collect()
            }
            _ => pixels.chunks(3).map(grey).collect(),
        };
        let shape = match self.channels {
            Channels::First(count) => vec![images, count, size, size],
            Channels::Last(count) => vec![images, size, size, count],
            Channels::None => vec![images, size, size],
        };
        Ok(match self.takes_bytes {
            true => Value::from_shape(&shape[..], values.into_iter().map(|value| value.round() as u8).collect())?,
            false => Value::from_shape(&shape[..], values)?,
        })
    }
}
