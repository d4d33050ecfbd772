//! TFLite models, as far as our exports use the format: a graph that can be written, read, run and quantised.

mod interpreter;
mod quantize;
mod read;
mod schema;
mod write;

pub use interpreter::Interpreter;
pub use quantize::quantize;

#[derive(Clone, Debug, PartialEq)]
pub enum Values {
    F32(Vec<f32>),
    I8(Vec<i8>),
    I32(Vec<i32>),
}

/// `real = scale · (stored − zero)`, with one scale or one for each index of the first axis.
#[derive(Clone, Debug, PartialEq)]
pub struct Quantization {
    pub scales: Vec<f32>,
    pub zero: i8,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub name: String,
    /// Of one image, unless it is a constant.
    pub shape: Vec<usize>,
    /// Empty unless it is a constant, but of the tensor's type.
    pub values: Values,
    pub quantization: Option<Quantization>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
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
    /// Takes each axis's padding before and after.
    Pad,
    /// These two take the axes to reduce.
    Mean,
    Max,
    /// Takes `[outputs, inputs]` weights and a bias.
    Dense,
    Quantize,
    Dequantize,
}

/// Its operands are indices into [`Graph::tensors`].
#[derive(Clone, Debug, PartialEq)]
pub struct Operator {
    pub kind: Kind,
    pub inputs: Vec<usize>,
    pub output: usize,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Graph {
    pub tensors: Vec<Tensor>,
    pub operators: Vec<Operator>,
    pub input: usize,
    pub output: usize,
    /// The export's `config.json`.
    pub config: Option<String>,
}

impl Values {
    fn len(&self) -> usize {
        match self {
            Self::F32(values) => values.len(),
            Self::I8(values) => values.len(),
            Self::I32(values) => values.len(),
        }
    }
}

impl Tensor {
    fn is_constant(&self) -> bool {
        self.values.len() > 0
    }
}

impl Graph {
    pub fn add_tensor(&mut self, name: String, shape: &[usize], values: Values) -> usize {
        self.tensors.push(Tensor { name, shape: shape.to_vec(), values, quantization: None });
        self.tensors.len() - 1
    }

    /// Returns its output, a new tensor of floats.
    pub fn add_operator(&mut self, kind: Kind, inputs: &[usize], name: String, shape: &[usize]) -> usize {
        let output = self.add_tensor(name, shape, Values::F32(Vec::new()));
        self.operators.push(Operator { kind, inputs: inputs.to_vec(), output });
        output
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;

    fn graph() -> Graph {
        let mut graph = Graph { config: Some("{}".into()), ..Graph::default() };
        let mut tensor = |shape: &[usize], values| graph.add_tensor("t".into(), shape, values);
        let floats = |len: usize| Values::F32((0..len).map(|at| (at as f32).sin()).collect());
        let (input, padding) =
            (tensor(&[1, 4, 4, 3], floats(0)), tensor(&[4, 2], Values::I32(vec![0, 0, 1, 1, 1, 1, 0, 0])));
        let (kernel, bias, axes) =
            (tensor(&[3, 3, 3, 3], floats(81)), tensor(&[3], floats(3)), tensor(&[2], Values::I32(vec![1, 2])));
        let (weights, offsets) = (tensor(&[2, 3], floats(6)), tensor(&[2], floats(2)));
        let mut add = |kind, inputs: &[usize], shape: &[usize]| graph.add_operator(kind, inputs, "o".into(), shape);
        let padded = add(Kind::Pad, &[input, padding], &[1, 6, 6, 3]);
        let convolved = add(Kind::Conv { stride: 1, same: false, relu: false }, &[padded, kernel, bias], &[1, 4, 4, 3]);
        let joined = add(Kind::Add { relu: true }, &[convolved, input], &[1, 4, 4, 3]);
        let pooled = add(Kind::MaxPool { size: 3, stride: 2, same: true }, &[joined], &[1, 2, 2, 3]);
        let features = add(Kind::Mean, &[pooled, axes], &[1, 3]);
        graph.output = add(Kind::Dense, &[features, weights, offsets], &[1, 2]);
        graph
    }

    fn image() -> Vec<f32> {
        (0..48u8).map(|at| f32::from(at).cos()).collect()
    }

    fn quantized() -> Graph {
        quantize(graph(), &[image()]).unwrap()
    }

    #[test]
    fn what_is_written_is_read() {
        for graph in [graph(), quantized()] {
            assert_eq!(Graph::read(&graph.to_bytes()).unwrap(), graph);
        }
    }

    proptest! {
        #![proptest_config(seeded(3000))]

        #[test]
        fn a_damaged_file_is_refused_or_runs(bytes in damaged(quantized().to_bytes())) {
            if let Some(interpreter) = Graph::read(&bytes).and_then(Interpreter::new).ok().filter(|found| found.size() == 4) {
                prop_assert_eq!(interpreter.run(image(), &mut |_, _| {}).unwrap().len(), interpreter.classes());
            }
        }
    }
}
