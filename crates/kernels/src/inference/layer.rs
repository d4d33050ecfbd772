//! What a layer is, and what it is given.

use super::function::Function;
use super::geometry::Convolution;

/// A convolution and its bias, and the function of their sum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layer {
    pub conv: Convolution,
    pub function: Function,
}

/// What a layer reads, for any number of images.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    pub input: &'a [f32],
    /// Squeeze-and-excitation: a factor for each input channel of each image.
    pub gate: Option<&'a [f32]>,
    /// Added before the function.
    pub residual: Option<&'a [f32]>,
}

/// Which of a layer's ends hold pairs of bf16 numbers. A layer in bf16 rounds its input anyway, so this changes no result.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rounded {
    pub input: bool,
    pub output: bool,
}
