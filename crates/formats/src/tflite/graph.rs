//! A TFLite model as plain types.

use crate::error::FormatError;

/// The error for a whole model that uses more of the format than our exports do. Any other error means damage.
pub fn unsupported(cause: impl std::fmt::Display) -> FormatError {
    FormatError::Unsuitable(format!("{cause}. Score it with LiteRT through --eval_command"))
}

/// An index into [`Graph::tensors`].
pub type TensorId = usize;

#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    F32(Vec<f32>),
    I8(Vec<i8>),
    I32(Vec<i32>),
}

/// `real = scale · (stored − zero_point)`, with one scale or one for each index of the first axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub zero_point: i8,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    /// An activation's shape is that of a batch of one image.
    pub shape: Vec<usize>,
    /// An activation has no values, but the variant still gives its type.
    pub values: Values,
    pub quantization: Option<Quantization>,
}

/// `same` stands for TensorFlow's `SAME` padding; without it there is no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OperatorKind {
    /// Takes `[outputs, size, size, inputs / groups]` weights and a bias.
    Conv {
        stride: usize,
        same: bool,
        relu: bool,
    },
    MaxPool {
        size: usize,
        stride: usize,
        same: bool,
    },
    Add {
        relu: bool,
    },
    Gelu,
    /// Takes each axis's padding before and after.
    Pad,
    /// Takes the axes to reduce.
    Mean,
    /// Takes the axes to reduce.
    Max,
    /// Takes `[outputs, inputs]` weights and a bias.
    Dense,
    Quantize,
    Dequantize,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Operator {
    pub kind: OperatorKind,
    /// The activation first, then whatever else the kind takes.
    pub inputs: Vec<TensorId>,
    pub output: TensorId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub tensors: Vec<Tensor>,
    /// In the order in which they run.
    pub operators: Vec<Operator>,
    pub input: TensorId,
    pub output: TensorId,
    /// The export's `config.json`.
    pub config: Option<String>,
}

impl Values {
    pub fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::I8(values) => values.len(),
            Self::I32(values) => values.len(),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl Tensor {
    pub fn is_constant(&self) -> bool {
        !self.values.is_empty()
    }

    /// The number of elements that the shape gives. `None` if that is zero or overflows.
    pub fn element_count(&self) -> Option<usize> {
        let count = self.shape.iter().try_fold(1usize, |count, &extent| count.checked_mul(extent))?;
        (count > 0).then_some(count)
    }

    /// A constant's values as floats. `None` if its values, shape and scales do not fit together.
    pub fn dequantized(&self) -> Option<Vec<f32>> {
        let count = self.element_count().filter(|&count| count == self.values.len())?;
        let stored: Vec<f32> = match &self.values {
            Values::F32(values) => return Some(values.clone()),
            Values::I8(values) => values.iter().map(|&value| value.into()).collect(),
            Values::I32(values) => values.iter().map(|&value| value as f32).collect(),
        };
        let Quantization { scales, zero_point } = self.quantization.as_ref()?;
        let channels = *self.shape.first()?;
        if scales.len() != 1 && scales.len() != channels {
            return None;
        }
        let values_per_scale = count / scales.len();
        let zero_point = f32::from(*zero_point);
        Some(
            stored.iter().enumerate().map(|(at, value)| (value - zero_point) * scales[at / values_per_scale]).collect(),
        )
    }
}

impl Graph {
    pub fn add_tensor(&mut self, name: String, shape: &[usize], values: Values) -> TensorId {
        self.tensors.push(Tensor { name, shape: shape.to_vec(), values, quantization: None });
        self.tensors.len() - 1
    }

    /// Returns its output, a new tensor of floats with this `name` and `shape`.
    pub fn add_operator(&mut self, kind: OperatorKind, inputs: &[TensorId], name: String, shape: &[usize]) -> TensorId {
        let output = self.add_tensor(name, shape, Values::F32(Vec::new()));
        self.operators.push(Operator { kind, inputs: inputs.to_vec(), output });
        output
    }
}
