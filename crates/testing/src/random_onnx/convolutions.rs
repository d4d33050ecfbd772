//! The blocks of convolutional networks. Their values are `[channels, height, width]`.

use dawnwatch_formats::onnx::Attribute;

use super::builder::{Builder, Value};

/// Each field is for the height and then the width.
#[derive(Clone, Copy)]
struct Window {
    size: [usize; 2],
    stride: [usize; 2],
    dilation: [usize; 2],
    before: [usize; 2],
    after: [usize; 2],
}

impl Window {
    fn centred(size: usize, stride: usize) -> Self {
        Self { size: [size; 2], stride: [stride; 2], dilation: [1; 2], before: [size / 2; 2], after: [size / 2; 2] }
    }

    fn output(&self, channels: usize, input: &Value) -> [usize; 3] {
        let along = |axis: usize| {
            let padded = self.before[axis] + input.shape[axis + 1] + self.after[axis];
            (padded - (self.size[axis] - 1) * self.dilation[axis] - 1) / self.stride[axis] + 1
        };
        [channels, along(0), along(1)]
    }

    fn attributes(&self) -> Vec<Attribute> {
        vec![
            Attribute::ints("kernel_shape", &self.size),
            Attribute::ints("strides", &self.stride),
            Attribute::ints("pads", &[self.before, self.after].concat()),
        ]
    }
}

impl Builder {
    pub(super) fn any_block(&mut self, x: &Value) -> Value {
        match self.between(0, 9) {
            0 | 1 => self.any_convolution(x),
            2..=4 => self.inverted_residual(x),
            5 => self.residual(x),
            6 => self.any_pool(x),
            7 => self.shuffled(x),
            8 => self.layer_norm(x, 1),
            _ => self.resized(x),
        }
    }

    pub(super) fn any_convolution(&mut self, x: &Value) -> Value {
        let size = [self.between(1, 4), self.between(1, 4)];
        let dilation = [self.between(1, 2), self.between(1, 2)];
        // Enough for the window to fit any map.
        let spans = [0, 1].map(|axis| (size[axis] - 1) * dilation[axis]);
        let before = spans.map(|span| self.between(0, span));
        let after = [0, 1].map(|axis| spans[axis] - before[axis]);
        let window = Window { size, stride: [self.between(1, 2), self.between(1, 2)], dilation, before, after };
        let groups = (1..=self.between(1, 4)).rev().find(|&groups| x.shape[0].is_multiple_of(groups)).unwrap_or(1);
        let outputs = groups * self.between(1, 12);
        let convolved = self.convolution(x, outputs, groups, window);
        self.any_activation(&convolved)
    }

    /// Perhaps after a `Pad` of its own, and perhaps with a bias or a batch norm.
    fn convolution(&mut self, x: &Value, outputs: usize, groups: usize, mut window: Window) -> Value {
        let shape = window.output(outputs, x);
        let mut inputs = vec![x.name.clone()];
        if self.between(0, 3) == 0 {
            let amounts: Vec<i64> =
                [[0; 2], window.before, [0; 2], window.after].concat().iter().map(|&amount| amount as i64).collect();
            let amounts = self.integers(&amounts);
            inputs[0] = self.apply("Pad", x, &[&amounts]).name;
            window = Window { before: [0; 2], after: [0; 2], ..window };
        }
        let kernel = [outputs, x.shape[0] / groups, window.size[0], window.size[1]];
        inputs.push(self.weights(&kernel, kernel[1..].iter().product()));
        if self.chance() {
            inputs.push(self.weights(&[outputs], 30));
        }
        let mut attributes = window.attributes();
        attributes.extend([Attribute::ints("dilations", &window.dilation), Attribute::int("group", groups as i64)]);
        let convolved = self.node("Conv", &inputs.iter().map(String::as_str).collect::<Vec<_>>(), attributes, &shape);
        if self.chance() {
            return convolved;
        }
        let [gamma, variance] = [(); 2].map(|()| self.factors(&[outputs]));
        let [beta, mean] = [(); 2].map(|()| self.weights(&[outputs], 30));
        self.apply("BatchNormalization", &convolved, &[&gamma, &beta, &mean, &variance])
    }

    fn pointwise(&mut self, x: &Value, outputs: usize) -> Value {
        self.convolution(x, outputs, 1, Window::centred(1, 1))
    }

    fn inverted_residual(&mut self, x: &Value) -> Value {
        let channels = self.between(2, 70);
        let expanded = self.pointwise(x, channels);
        let expanded = self.any_activation(&expanded);
        let window = Window::centred(2 * self.between(1, 4) + 1, self.between(1, 2));
        let filtered = self.convolution(&expanded, channels, channels, window);
        let mut filtered = self.any_activation(&filtered);
        if self.chance() {
            let squeezed = self.mean(&filtered, &[2, 3]);
            let hidden = self.pointwise(&squeezed, 4);
            let excited = self.pointwise(&hidden, channels);
            let gate = self.apply("Sigmoid", &excited, &[]);
            filtered = self.apply("Mul", &filtered, &[&gate.name]);
        }
        let projected = self.pointwise(&filtered, x.shape[0]);
        if projected.shape == x.shape { self.apply("Add", &projected, &[&x.name]) } else { projected }
    }

    /// Wide enough for Winograd's algorithm.
    fn residual(&mut self, x: &Value) -> Value {
        let widened = self.pointwise(x, 16);
        let groups = if self.chance() { 1 } else { 16 };
        let convolved = self.convolution(&widened, 16, groups, Window::centred(3, 1));
        let sum = self.apply("Add", &widened, &[&convolved.name]);
        self.any_activation(&sum)
    }

    fn any_pool(&mut self, x: &Value) -> Value {
        let window = Window::centred(3, self.between(1, 2));
        let mut attributes = window.attributes();
        let operator = if self.chance() { "MaxPool" } else { "AveragePool" };
        if operator == "AveragePool" {
            attributes.push(Attribute::int("count_include_pad", self.chance().into()));
        }
        self.node(operator, &[&x.name], attributes, &window.output(x.shape[0], x))
    }

    /// ShuffleNet's: half the channels pass a layer, and the halves are then interleaved.
    fn shuffled(&mut self, x: &Value) -> Value {
        let half = self.between(1, 9);
        let even = self.pointwise(x, 2 * half);
        let [kept, other] = [0, half].map(|start| self.slice(&even, start, start + half));
        let other = self.any_activation(&other);
        let other = self.pointwise(&other, half);
        let joined = self.concat(&kept, &other);
        let halves = self.reshape(&joined, &[2, half, x.shape[1], x.shape[2]]);
        let interleaved = self.transpose(&halves, &[1, 0, 2, 3]);
        self.reshape(&interleaved, &joined.shape)
    }

    fn resized(&mut self, x: &Value) -> Value {
        let scales = self.constant(&[4], &[1.0, 1.0, 2.0, 2.0]);
        let mode = Attribute::string("mode", if self.chance() { "nearest" } else { "linear" });
        self.node("Resize", &[&x.name, "", &scales], vec![mode], &[x.shape[0], 2 * x.shape[1], 2 * x.shape[2]])
    }

    /// One value for each channel.
    pub(super) fn pooled(&mut self, x: &Value) -> Value {
        let operator = if self.chance() { "GlobalAveragePool" } else { "GlobalMaxPool" };
        let pooled = self.apply(operator, x, &[]);
        self.node("Flatten", &[&pooled.name], Vec::new(), &x.shape[..1])
    }
}
