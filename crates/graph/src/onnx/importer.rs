//! The state of an import, and the few things that every operator is made from.

use std::collections::HashMap;
use std::rc::Rc;
use std::sync::Arc;

use dawnwatch_formats::onnx::{self, ExternalFiles, Model, Tensor, Values, element};
use dawnwatch_kernels::inference::{Convolution, Function};

use super::call::Call;
use super::input::{Channels, ImageInput};
use super::{ImportError, Imported, Result, operators, unsupported};
use crate::graph::{Graph, Id, Op, Shape, len_of};
use crate::plan::{TooLarge, Weight};
use crate::view::View;

/// Floats in one tensor: 4 GiB.
const MAX_LEN: usize = 1 << 30;
const MAX_AXES: usize = 12;
const MAX_NODES: usize = 200_000;
/// The numbers that are computed during the import, all together.
const MAX_KNOWN: usize = 1 << 26;

/// An ONNX tensor.
#[derive(Clone)]
pub struct Value {
    pub shape: Shape,
    pub content: Content,
}

#[derive(Clone)]
pub enum Content {
    /// Shapes, indices and small constants. Truth is 1, and falsehood 0.
    Known {
        numbers: Rc<[f64]>,
        is_float: bool,
    },
    Node(Id),
}

impl Value {
    pub fn count(&self) -> usize {
        len_of(&self.shape)
    }

    pub fn rank(&self) -> usize {
        self.shape.len()
    }

    /// The same values. The shape has as many.
    pub fn reshaped(&self, shape: Shape) -> Self {
        Self { shape, content: self.content.clone() }
    }

    pub fn numbers(&self) -> Option<&[f64]> {
        match &self.content {
            Content::Known { numbers, .. } => Some(numbers),
            Content::Node(_) => None,
        }
    }

    pub fn is_float(&self) -> bool {
        !matches!(self.content, Content::Known { is_float: false, .. })
    }

    pub fn scalar(number: f32) -> Self {
        Self { shape: Vec::new(), content: Content::Known { numbers: [number.into()].into(), is_float: true } }
    }
}

pub struct Importer<'a> {
    pub graph: Graph,
    pub operator_set: i64,
    /// The batch that the file fixes, while the import tries one image in its place.
    pub ignored_batch: Option<usize>,
    images: usize,
    files: &'a ExternalFiles,
    weights: Vec<Values>,
    /// Those that nothing has read yet.
    initializers: HashMap<&'a str, &'a Tensor>,
    values: HashMap<&'a str, Value>,
    /// The values that the graph cannot compute, and why. That only matters if the first output needs one.
    lacking: HashMap<&'a str, Rc<str>>,
    known_count: usize,
}

/// Refuses a shape before anything of that size is made.
pub fn check_shape(shape: &[usize]) -> Result<()> {
    let len = shape.iter().fold(1usize, |len, &extent| len.saturating_mul(extent.max(1)));
    if len > MAX_LEN || shape.len() > MAX_AXES {
        let shown = &shape[..shape.len().min(MAX_AXES + 1)];
        return Err(
            TooLarge(format!("a tensor of shape {shown:?} is over the limit of 4 GiB and {MAX_AXES} axes")).into()
        );
    }
    Ok(())
}

impl<'a> Importer<'a> {
    pub fn new(
        model: &'a Model,
        files: &'a ExternalFiles,
        input: &'a ImageInput,
        images: usize,
        [height, width, channels]: [usize; 3],
        luma: [f32; 3],
    ) -> Result<Self> {
        let (shape, taken) = (vec![images, height, width, channels], input.channels.count());
        require!(taken == channels || (taken, channels) == (1, 3), "it takes {taken} channels, and not {channels}");
        check_shape(&shape)?;
        let mut importer = Self {
            graph: Graph::new(len_of(&shape)),
            operator_set: model.operator_set(),
            ignored_batch: input.batch.filter(|&batch| batch != images),
            images,
            files,
            weights: Vec::new(),
            initializers: HashMap::new(),
            values: HashMap::new(),
            lacking: HashMap::new(),
            known_count: 0,
        };
        let graph = &mut importer.graph;
        let mut pixels = Graph::INPUT;
        if taken != channels {
            let inputs = [pixels, graph.add(Op::Literal(luma.into()), &[]), graph.filled(0.0, 1)];
            let conv = Convolution::linear(images * height * width, 3, 1);
            pixels = graph.add(Op::layer(conv), &inputs);
        }
        if input.takes_bytes {
            pixels = graph.add(Op::Map(Function::Quantize { scale: 1.0, low: 0.0, high: 255.0 }), &[pixels]);
        }
        if let Channels::First(2..) = input.channels {
            pixels = graph.view(pixels, View::transposition(&shape, &[0, 3, 1, 2]));
        }
        importer
            .values
            .insert(&input.name, Value { shape: input.shape(images, [height, width]), content: Content::Node(pixels) });
        Ok(importer)
    }

    pub fn finish(mut self, source: &'a onnx::Graph) -> Result<Imported> {
        self.run(source)?;
        let output = self.named(&source.outputs.first().ok_or_else(|| unsupported("a graph with no output"))?.name)?;
        self.graph.output = self.node(&output)?;
        require!(!self.graph[self.graph.output].is_constant, "an output that does not depend on the image");
        let weights = self.weights.into_iter().map(|values| Arc::new(values) as Arc<dyn Weight>).collect();
        Ok(Imported { graph: self.graph, weights, images: self.images, output_shape: output.shape })
    }

    /// Adds the nodes of the main graph or of a branch.
    pub fn run(&mut self, source: &'a onnx::Graph) -> Result<()> {
        self.initializers.extend(source.initializers.iter().map(|tensor| (&*tensor.name, tensor)));
        for node in &source.nodes {
            let mut cause = node.inputs.iter().find_map(|input| self.lacking.get(&**input)).cloned();
            if cause.is_none() {
                match self.run_node(node) {
                    Err(ImportError::Unsupported(own)) => {
                        cause = Some(format!("the operator {} ({own})", node.operator).into())
                    }
                    outcome => outcome?,
                }
            }
            if let Some(cause) = cause {
                let outputs = node.outputs.iter().filter(|output| !output.is_empty());
                self.lacking.extend(outputs.map(|output| (&**output, cause.clone())));
            }
            if self.graph.nodes().len() > MAX_NODES {
                return Err(TooLarge(format!("it is over the limit of {MAX_NODES} operations")).into());
            }
        }
        Ok(())
    }

    fn run_node(&mut self, node: &'a onnx::Node) -> Result<()> {
        let outputs = operators::import(&mut Call { importer: self, source: node })?;
        for (name, value) in node.outputs.iter().zip(outputs) {
            check_shape(&value.shape)?;
            self.values.insert(name, value);
        }
        Ok(())
    }

    pub fn named(&mut self, name: &'a str) -> Result<Value> {
        if let Some(cause) = self.lacking.get(name) {
            return Err(unsupported(&**cause));
        }
        if let Some(tensor) = self.initializers.remove(name) {
            // What may change from one checkpoint to the next is a weight, so that the graph stays the same.
            let most_known = if tensor.is_external() { 0 } else { 1 };
            let value = self.stored(tensor, most_known)?;
            self.values.insert(name, value);
        }
        self.values.get(name).cloned().ok_or_else(|| unsupported(format!("the value `{name}`, which nothing gives")))
    }

    /// Floats are taken as a weight, unless there are at most `most_known` of them.
    pub fn stored(&mut self, tensor: &Tensor, most_known: usize) -> Result<Value> {
        let values = tensor.values(self.files).map_err(|error| unsupported(error.to_string()))?;
        let values = values.ok_or_else(|| unsupported(format!("the tensor `{}` is of a rare type", tensor.name)))?;
        let shape = values.shape.clone();
        check_shape(&shape)?;
        let is_float = element::is_float(values.element);
        if !is_float || values.count() <= most_known {
            return self.known(shape, is_float, || values.numbers());
        }
        let id = self.graph.add(Op::Weight { index: self.weights.len(), len: values.count() }, &[]);
        self.weights.push(values);
        Ok(Value { shape, content: Content::Node(id) })
    }

    /// `numbers` is only called if there is room for them.
    pub fn known(&mut self, shape: Shape, is_float: bool, numbers: impl FnOnce() -> Vec<f64>) -> Result<Value> {
        self.reserve(&shape)?;
        let in_type = |number: f64| if is_float { f64::from(number as f32) } else { number.trunc() };
        let numbers: Rc<[f64]> = numbers().into_iter().map(in_type).collect();
        assert_eq!(numbers.len(), len_of(&shape), "the numbers do not fit their shape");
        Ok(Value { shape, content: Content::Known { numbers, is_float } })
    }

    /// Counts numbers that the import is about to compute or copy.
    pub fn reserve(&mut self, shape: &[usize]) -> Result<()> {
        check_shape(shape)?;
        self.known_count += len_of(shape);
        require!(self.known_count <= MAX_KNOWN, "the shapes and constants so far have over {MAX_KNOWN} numbers");
        Ok(())
    }

    /// The numbers of an operand that decides what an operator does. A weight's are then part of the graph.
    pub fn numbers(&mut self, value: &Value) -> Result<Rc<[f64]>> {
        self.reserve(&value.shape)?;
        match value.content {
            Content::Known { ref numbers, .. } => Ok(numbers.clone()),
            Content::Node(id) => match self.graph[id].op {
                Op::Weight { index, .. } => Ok(self.weights[index].numbers().into()),
                _ => Err(unsupported("an operand is computed, where only a constant is supported")),
            },
        }
    }

    pub fn node(&mut self, value: &Value) -> Result<Id> {
        match &value.content {
            Content::Node(id) => Ok(*id),
            Content::Known { numbers, is_float } => {
                require!(*is_float && !numbers.is_empty(), "it computes with whole numbers, or with an empty tensor");
                self.reserve(&value.shape)?;
                Ok(self.graph.add(Op::Literal(numbers.iter().map(|&number| number as f32).collect()), &[]))
            }
        }
    }

    pub fn is_constant(&self, value: &Value) -> bool {
        !matches!(value.content, Content::Node(id) if !self.graph[id].is_constant)
    }

    /// The caller has checked that the inputs suit the operation, and that it gives `shape`.
    pub fn add(&mut self, op: Op, inputs: &[&Value], shape: Shape) -> Result<Value> {
        check_shape(&shape)?;
        let inputs: Vec<Id> = inputs.iter().map(|input| self.node(input)).collect::<Result<_>>()?;
        Ok(Value { shape, content: Content::Node(self.graph.add(op, &inputs)) })
    }

    /// `view` is only called if `shape` is neither empty nor too large.
    pub fn view(&mut self, input: &Value, shape: Shape, view: impl FnOnce() -> View) -> Result<Value> {
        /// A constant that grows past this is left to the graph, which has more room.
        const MOST_COPIES: usize = 1 << 16;
        check_shape(&shape)?;
        if len_of(&shape) == 0 {
            return self.known(shape, input.is_float(), Vec::new);
        }
        let is_small = len_of(&shape) <= input.count().max(MOST_COPIES);
        if let Some(numbers) = input.numbers().filter(|_| is_small || !input.is_float()) {
            return self.known(shape, input.is_float(), || view().offsets().map(|offset| numbers[offset]).collect());
        }
        let input = self.node(input)?;
        Ok(Value { shape, content: Content::Node(self.graph.view(input, view())) })
    }
}
