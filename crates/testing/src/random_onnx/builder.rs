//! Adding random constants and single operators to a model.

use dawnwatch_formats::onnx::{Attribute, Graph};
use rand::RngExt;
use rand_pcg::Pcg64Mcg;

/// A tensor of the model. Its shape leaves the batch out.
#[derive(Clone)]
pub struct Value {
    pub name: String,
    pub shape: Vec<usize>,
}

pub struct Builder {
    pub graph: Graph,
    pub random: Pcg64Mcg,
    pub names: usize,
}

impl Builder {
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        self.random.random_range(low..=high)
    }

    pub fn chance(&mut self) -> bool {
        self.random.random()
    }

    pub fn values(&mut self, len: usize, limit: f32) -> Vec<f32> {
        (0..len).map(|_| self.random.random_range(-limit..limit)).collect()
    }

    pub fn name(&mut self) -> String {
        self.names += 1;
        self.names.to_string()
    }

    pub fn constant(&mut self, shape: &[usize], values: &[f32]) -> String {
        let name = self.name();
        self.graph.add_constant(name, shape, values)
    }

    /// Scaled so that a sum of `terms` products keeps its size.
    pub fn weights(&mut self, shape: &[usize], terms: usize) -> String {
        let values = self.values(shape.iter().product(), (3.0 / terms as f32).sqrt());
        self.constant(shape, &values)
    }

    /// Around 1.
    pub fn factors(&mut self, shape: &[usize]) -> String {
        let values: Vec<f32> = self.values(shape.iter().product(), 0.5).iter().map(|value| 1.0 + value).collect();
        self.constant(shape, &values)
    }

    pub fn integers(&mut self, values: &[i64]) -> String {
        let name = self.name();
        self.graph.add_integers(name, values)
    }

    pub fn node(&mut self, operator: &str, inputs: &[&str], attributes: Vec<Attribute>, shape: &[usize]) -> Value {
        let name = self.name();
        let inputs = inputs.iter().map(|&input| input.into()).collect();
        Value { name: self.graph.add_node(operator, inputs, attributes, name), shape: shape.to_vec() }
    }

    /// An operator that keeps the shape of its first input.
    pub fn apply(&mut self, operator: &str, first: &Value, others: &[&str]) -> Value {
        self.node(operator, &[&[&*first.name], others].concat(), Vec::new(), &first.shape)
    }

    pub fn with_number(&mut self, operator: &str, input: &Value, number: f32) -> Value {
        let number = self.constant(&[], &[number]);
        self.apply(operator, input, &[&number])
    }

    pub fn reshape(&mut self, input: &Value, shape: &[usize]) -> Value {
        let extents: Vec<i64> = shape.iter().map(|&extent| extent as i64).collect();
        let extents = self.integers(&[&[-1], &extents[..]].concat());
        self.node("Reshape", &[&input.name, &extents], Vec::new(), shape)
    }

    /// The order leaves the batch out.
    pub fn transpose(&mut self, input: &Value, order: &[usize]) -> Value {
        let with_batch: Vec<usize> = [0].into_iter().chain(order.iter().map(|axis| axis + 1)).collect();
        let shape: Vec<usize> = order.iter().map(|&axis| input.shape[axis]).collect();
        self.node("Transpose", &[&input.name], vec![Attribute::ints("perm", &with_batch)], &shape)
    }

    /// Along the first axis after the batch.
    pub fn slice(&mut self, input: &Value, start: usize, end: usize) -> Value {
        let [starts, ends, axes] = [start, end, 1].map(|number| self.integers(&[number as i64]));
        let shape = [&[end - start], &input.shape[1..]].concat();
        self.node("Slice", &[&input.name, &starts, &ends, &axes], Vec::new(), &shape)
    }

    /// Likewise.
    pub fn concat(&mut self, first: &Value, second: &Value) -> Value {
        let shape = [&[first.shape[0] + second.shape[0]], &first.shape[1..]].concat();
        self.node("Concat", &[&first.name, &second.name], vec![Attribute::int("axis", 1)], &shape)
    }

    /// The axes count the batch.
    pub fn mean(&mut self, input: &Value, axes: &[i64]) -> Value {
        let shape: Vec<usize> =
            (1..).zip(&input.shape).map(|(axis, &extent)| if axes.contains(&axis) { 1 } else { extent }).collect();
        let axes = self.integers(axes);
        self.node("ReduceMean", &[&input.name, &axes], Vec::new(), &shape)
    }

    pub fn any_activation(&mut self, x: &Value) -> Value {
        let gate = match self.between(0, 9) {
            0 => return x.clone(),
            1 => return self.apply("Relu", x, &[]),
            2 => {
                let is_positive = self.with_number("Greater", x, 0.0);
                let slope = if self.chance() { 0.0 } else { 0.3 };
                let lowered = self.with_number("Mul", x, slope);
                return self.apply("Where", &is_positive, &[&x.name, &lowered.name]);
            }
            3 => {
                let operators = ["HardSwish", "HardSigmoid", "Tanh", "Sigmoid", "LeakyRelu", "Softplus", "Abs", "Erf"];
                let operator = operators[self.between(0, operators.len() - 1)];
                return self.apply(operator, x, &[]);
            }
            4 | 5 => self.apply("Sigmoid", x, &[]),
            6 | 7 => {
                // With any limit but 6, this must not be taken for hard-swish.
                let limit = if self.chance() { 6.0 } else { 4.0 };
                let [low, high] = [0.0, limit].map(|bound| self.constant(&[], &[bound]));
                let shifted = self.with_number("Add", x, 3.0);
                let clipped = self.apply("Clip", &shifted, &[&low, &high]);
                self.with_number("Div", &clipped, 6.0)
            }
            _ => {
                let scaled = self.with_number("Div", x, std::f32::consts::SQRT_2);
                let erf = self.apply("Erf", &scaled, &[]);
                let shifted = self.with_number("Add", &erf, 1.0);
                self.with_number("Mul", &shifted, 0.5)
            }
        };
        self.apply("Mul", x, &[&gate.name])
    }

    /// Over one axis, which counts the batch. Few values may be nearly equal, so epsilon is large.
    pub fn layer_norm(&mut self, x: &Value, axis: usize) -> Value {
        const EPSILON: f32 = 0.05;
        let shape = [&[x.shape[axis - 1]], &vec![1; x.shape.len() - axis][..]].concat();
        let [scale, bias] = [self.factors(&shape), self.weights(&shape, 30)];
        if axis == x.shape.len() && self.chance() {
            return self.node(
                "LayerNormalization",
                &[&x.name, &scale, &bias],
                vec![Attribute::number("epsilon", EPSILON)],
                &x.shape,
            );
        }
        let mean = self.mean(x, &[axis as i64]);
        let centred = self.apply("Sub", x, &[&mean.name]);
        let squares = self.with_number("Pow", &centred, 2.0);
        let variance = self.mean(&squares, &[axis as i64]);
        let variance = self.with_number("Add", &variance, EPSILON);
        let deviation = self.apply("Sqrt", &variance, &[]);
        let normalized = self.apply("Div", &centred, &[&deviation.name]);
        let scaled = self.apply("Mul", &normalized, &[&scale]);
        self.apply("Add", &scaled, &[&bias])
    }
}
