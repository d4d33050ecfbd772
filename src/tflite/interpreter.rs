//! Running a graph on the CPU kernels. Quantised tensors are computed in floats and then rounded
//! onto their grids, which gives integer arithmetic's results but for rare ties.

use anyhow::{Context, Result, ensure};

use super::read::OTHER_MODELS;
use super::{Graph, Kind, Operator, Quantization, Tensor, Values};
use crate::compute::ops::{self, FrozenUnit};
use crate::compute::{Compute, ConvShape, Summary, UnitShape, Window, read_back};
use crate::config::Kernels;
use crate::model::{Padding, Sliding};

/// Images run at once.
const BATCH: usize = 8;
/// Floats in all the tensors of one image.
const MAX_ACTIVATIONS: usize = 1 << 30;
const MAX_WINDOW: usize = 15;

enum Work {
    Unit(Box<FrozenUnit>),
    Pool(Window),
    Add { relu: bool },
    Pad([usize; 2]),
    Summary(Summary),
    Copy,
}

struct Step {
    work: Work,
    inputs: Vec<usize>,
    output: usize,
    /// Of the first input and of the output, for one image.
    dims: [[usize; 4]; 2],
}

pub struct Interpreter {
    steps: Vec<Step>,
    grids: Vec<Option<Quantization>>,
    /// For each tensor, the last step that reads it.
    last_use: Vec<usize>,
    input: usize,
    output: usize,
    size: usize,
    classes: usize,
}

impl Tensor {
    /// A vector counts as a map of one pixel.
    fn dims(&self) -> Option<[usize; 4]> {
        match self.shape[..] {
            [a, b, c, d] => Some([a, b, c, d]),
            [a, d] => Some([a, 1, 1, d]),
            _ => None,
        }
    }

    fn len(&self) -> Option<usize> {
        self.shape.iter().try_fold(1usize, |len, &extent| len.checked_mul(extent)).filter(|&len| len > 0)
    }

    fn reals(&self) -> Option<Vec<f32>> {
        let len = self.len().filter(|&len| len == self.values.len())?;
        let (stored, Quantization { scales, zero }): (Vec<f32>, _) = match &self.values {
            Values::F32(values) => return Some(values.clone()),
            Values::I8(values) => (values.iter().map(|&value| value.into()).collect(), self.quantization.as_ref()?),
            Values::I32(values) => (values.iter().map(|&value| value as f32).collect(), self.quantization.as_ref()?),
        };
        let run = [1, *self.shape.first()?].contains(&scales.len()).then(|| len / scales.len())?;
        Some(stored.iter().enumerate().map(|(at, value)| (value - f32::from(*zero)) * scales[at / run]).collect())
    }
}

fn window(size: usize, stride: usize, same: bool, input: [usize; 4]) -> Option<Window> {
    let fits =
        [size, stride].iter().all(|side| (1..=MAX_WINDOW).contains(side)) && (same || size <= input[1].min(input[2]));
    fits.then(|| {
        Sliding { size, stride, padding: if same { Padding::Same } else { Padding::Explicit([(0, 0); 2]) } }.over(input)
    })
}

fn unit(
    [weights, bias]: [&Tensor; 2],
    input: [usize; 4],
    (stride, same, relu): (usize, bool, bool),
) -> Option<(Work, [usize; 4])> {
    let ([outputs, size, across, per_group], values, bias) = (weights.dims()?, weights.reals()?, bias.reals()?);
    let [_, height, width, inputs] = input;
    let groups =
        Some(inputs / per_group).filter(|&groups| groups * per_group == inputs && outputs.is_multiple_of(groups))?;
    let conv =
        ConvShape { batch: BATCH, height, width, inputs, outputs, groups, window: window(size, stride, same, input)? };
    (size == across && bias.len() == outputs).then(|| {
        let depth = values.len() / outputs;
        let kernel = (0..values.len()).map(|at| values[at % outputs * depth + at / outputs]).collect();
        let unit = FrozenUnit::new(
            &Compute::cpu(Kernels::Tuned),
            kernel,
            bias,
            UnitShape { conv, epsilon: 0.0, relu, pool: None },
        );
        (Work::Unit(Box::new(unit)), ConvShape { batch: 1, ..conv }.output_dims())
    })
}

/// `None` if the operands do not fit. `known` has the tensors computed so far.
fn plan(graph: &Graph, Operator { kind, inputs, output }: &Operator, known: &[Option<[usize; 4]>]) -> Option<Step> {
    let operands: Vec<_> = inputs.iter().map(|&index| graph.tensors.get(index)).collect::<Option<_>>()?;
    let from @ [_, height, width, channels] = known[*inputs.first()?]?;
    let (work, to) = match (*kind, &operands[1..]) {
        (Kind::Conv { stride, same, relu }, &[weights, bias]) => unit([weights, bias], from, (stride, same, relu))?,
        (Kind::Dense, &[weights, bias]) if height * width == 1 && weights.dims()?[3] == channels => {
            unit([weights, bias], from, (1, false, false))?
        }
        (Kind::MaxPool { size, stride, same }, []) => {
            let window = window(size, stride, same, from)?;
            let [height, width] = window.output([height, width]);
            (Work::Pool(window), [1, height, width, channels])
        }
        (Kind::Add { relu }, [_]) if known[inputs[1]] == Some(from) => (Work::Add { relu }, from),
        (Kind::Pad, [Tensor { values: Values::I32(values), .. }]) => {
            let [0, 0, top @ (0..), bottom @ (0..), left @ (0..), right @ (0..), 0, 0] = values[..] else {
                return None;
            };
            let [top, bottom, left, right] = [top, bottom, left, right].map(|pixels| pixels as usize);
            (Work::Pad([top, left]), [1, height + top + bottom, width + left + right, channels])
        }
        (Kind::Mean | Kind::Max, [axes]) if axes.values == Values::I32(vec![1, 2]) => {
            (Work::Summary(if *kind == Kind::Max { Summary::Max } else { Summary::Average }), [1, 1, 1, channels])
        }
        (Kind::Quantize | Kind::Dequantize, []) => (Work::Copy, from),
        _ => return None,
    };
    let inputs = inputs[..if let Work::Add { .. } = work { 2 } else { 1 }].to_vec();
    (graph.tensors.get(*output)?.dims() == Some(to) && known[*output].is_none()).then_some(Step {
        work,
        inputs,
        output: *output,
        dims: [from, to],
    })
}

impl Step {
    fn run(&self, values: &[Vec<f32>], images: usize) -> Result<Vec<f32>> {
        let ([[_, height, width, channels], to], input) = (self.dims, values[self.inputs[0]].clone());
        let tensor = |input| Compute::cpu(Kernels::Tuned).tensor(input, [images, height, width, channels]);
        match &self.work {
            Work::Unit(unit) => read_back(unit.apply(tensor(input), None)),
            Work::Pool(window) => read_back(ops::max_pool(tensor(input), *window)),
            Work::Summary(summary) => read_back(ops::summarise(Kernels::Tuned, tensor(input), *summary)),
            Work::Add { relu } => {
                let sums = input.iter().zip(&values[self.inputs[1]]).map(|(a, b)| a + b);
                Ok(sums.map(|sum| if *relu && sum < 0.0 { 0.0 } else { sum }).collect())
            }
            Work::Pad([top, left]) => {
                let mut padded = vec![0.0; images * to.iter().product::<usize>()];
                for (index, row) in input.chunks(width * channels).enumerate() {
                    let y = index / height * to[1] + index % height + top;
                    padded[(y * to[2] + left) * channels..][..row.len()].copy_from_slice(row);
                }
                Ok(padded)
            }
            Work::Copy => Ok(input),
        }
    }
}

fn round_onto(values: &mut [f32], Quantization { scales, zero }: &Quantization) {
    let (scale, [low, high]) = (scales[0], [i8::MIN, i8::MAX].map(|end| f32::from(end) - f32::from(*zero)));
    pulp::Arch::new().dispatch(
        #[inline(always)]
        || values.iter_mut().for_each(|value| *value = (*value / scale).round_ties_even().clamp(low, high) * scale),
    );
}

impl Interpreter {
    pub fn new(graph: Graph) -> Result<Self> {
        let mut activations = graph.tensors.iter().filter(|tensor| !tensor.is_constant());
        let floats = activations.try_fold(0usize, |total, tensor| total.checked_add(tensor.len()?));
        ensure!(
            floats.is_some_and(|floats| floats <= MAX_ACTIVATIONS),
            "its tensors are empty, or over the limit of 4 GiB an image"
        );
        let Some(dims @ [1, size, _, 3]) =
            graph.tensors.get(graph.input).and_then(Tensor::dims).filter(|dims| dims[1] == dims[2])
        else {
            anyhow::bail!("its input must be one square RGB image, channels last. {OTHER_MODELS}");
        };
        let (mut known, mut last_use, mut steps) =
            (vec![None; graph.tensors.len()], vec![0; graph.tensors.len()], Vec::new());
        known[graph.input] = Some(dims);
        for (index, operator) in graph.operators.iter().enumerate() {
            let step = plan(&graph, operator, &known).filter(|step| !graph.tensors[step.output].is_constant());
            let step = step.with_context(|| {
                format!(
                    "its operator {index} ({:?}) has operands that our exports do not. {OTHER_MODELS}",
                    operator.kind
                )
            })?;
            known[step.output] = Some(step.dims[1]);
            step.inputs.iter().for_each(|&input| last_use[input] = index);
            steps.push(step);
        }
        let Some(&Some([1, 1, 1, classes])) = known.get(graph.output) else {
            anyhow::bail!("its output must be logits. {OTHER_MODELS}")
        };
        last_use[graph.output] = usize::MAX;
        let grids = graph
            .tensors
            .into_iter()
            .map(|tensor| tensor.quantization.filter(|_| matches!(tensor.values, Values::I8(_))))
            .collect();
        Ok(Self { steps, grids, last_use, input: graph.input, output: graph.output, size, classes })
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn classes(&self) -> usize {
        self.classes
    }

    /// The logits of whole images. `observe` is shown each tensor by its index.
    pub fn run(&self, pixels: Vec<f32>, observe: &mut dyn FnMut(usize, &[f32])) -> Result<Vec<f32>> {
        let (images, mut values) = (pixels.len() / (3 * self.size * self.size), vec![Vec::new(); self.grids.len()]);
        let mut finished = |index: usize, mut values: Vec<f32>| {
            self.grids[index].iter().for_each(|grid| round_onto(&mut values, grid));
            observe(index, &values);
            values
        };
        values[self.input] = finished(self.input, pixels);
        for (index, step) in self.steps.iter().enumerate() {
            values[step.output] = finished(step.output, step.run(&values, images)?);
            step.inputs
                .iter()
                .filter(|&&input| self.last_use[input] == index)
                .for_each(|&input| values[input] = Vec::new());
        }
        Ok(std::mem::take(&mut values[self.output]))
    }
}
