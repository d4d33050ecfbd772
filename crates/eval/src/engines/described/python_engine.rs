//! Scoring in one long-lived Python process, which gets our weights and our batches and gives logits.

use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use dawnwatch_core::config::{FloatType, InputShape};
use dawnwatch_models::checkpoint::binding::Slot;
use dawnwatch_models::device::DeviceFailure;
use serde_json::{Value, json};

use super::worker::{Answer, Blueprint, Worker, WorkerError};
use crate::classifier::{Batching, Classifier, ComputedBy};
use crate::engines::batch_limit::{BatchLimit, Item};
use crate::engines::gpu_check::GpuCheck;
use crate::engines::output::{OutputForm, check_shape};
use crate::engines::trial::mixes_images;
use crate::settings::NetworkSettings;

/// How often one request is tried, each time in a new process.
const TRIES: usize = 3;
/// A batch has hung once it takes this long, and also this many times as long as the slowest before it.
const SHORTEST_HANG: Duration = Duration::from_secs(60);
const HANG_RATIO: u32 = 20;
/// A CPU gains nothing from more, and PyTorch keeps every image's activations at once.
const LARGEST_CPU_BATCH: usize = 16;
/// The images that `look` runs the network on.
const IMAGES_LOOKED_AT: usize = 2;

pub struct PythonEngine {
    blueprint: Blueprint,
    /// The order in which the weights are sent.
    slots: Vec<Slot>,
    settings: NetworkSettings,
    batch_limit: BatchLimit,
    gpu_check: GpuCheck,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    worker: Option<Worker>,
    /// PyTorch's name for it.
    device: String,
    /// The weights that the worker has.
    loaded: Weak<Vec<u8>>,
}

impl PythonEngine {
    pub fn new(blueprint: Blueprint, slots: Vec<Slot>, settings: NetworkSettings) -> Self {
        Self {
            blueprint,
            slots,
            settings,
            batch_limit: BatchLimit::default(),
            gpu_check: GpuCheck::default(),
            state: Mutex::default(),
        }
    }

    pub fn classifier(
        self: Arc<Self>,
        weights: Vec<u8>,
        shape: InputShape,
        largest_batch: usize,
    ) -> Result<PythonClassifier> {
        let weights = Arc::new(weights);
        let (Answer { fields, bytes }, _) =
            self.ask(&weights, &json!({"do": "look", "shape": shape.dims()}), &Arc::default(), self.settings.timeout)?;
        check_shape(&serde_json::from_value::<Vec<usize>>(fields["shape"].clone())?, IMAGES_LOOKED_AT)?;
        let ending = serde_json::from_value(fields["ending"].clone())?;
        let is_on_cpu = self.state.lock().unwrap_or_else(PoisonError::into_inner).device == "cpu";
        let images = if is_on_cpu { largest_batch.min(LARGEST_CPU_BATCH) } else { largest_batch };
        let network = LoadedNetwork { engine: self, weights, slowest_batch: Mutex::default() };
        let run = |pixels: Vec<f32>| network.run(&pixels, shape);
        ensure!(
            !mixes_images(shape, run)?,
            "an image's logits depend on the others in its batch, as with a batch norm that keeps no statistics, so no \
             score is the trainer's. Score it in the trainer's own batches with --eval_command"
        );
        let outputs = OutputForm::of(ending, &bytemuck::pod_collect_to_vec(&bytes), shape, run)?;
        // The first real batch may take far longer than these few images.
        Ok(PythonClassifier {
            network: LoadedNetwork { slowest_batch: Mutex::default(), ..network },
            outputs,
            images,
            is_on_cpu,
        })
    }

    /// Has the request answered with these weights. Also returns how long that took.
    fn ask(
        &self,
        weights: &Arc<Vec<u8>>,
        request: &Value,
        bytes: &Arc<Vec<u8>>,
        patience: Duration,
    ) -> Result<(Answer, Duration)> {
        let mut state = self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let mut tries = 0;
        loop {
            let mut worker = match state.worker.take() {
                Some(worker) => worker,
                None => self.start(&mut state)?,
            };
            let outcome = self.load(&mut worker, &mut state, weights).and_then(|()| {
                let began = Instant::now();
                worker.patience = patience;
                Ok((worker.ask(request.clone(), bytes.clone())?, began.elapsed()))
            });
            tries += 1;
            match outcome {
                Err(WorkerError::Lost(cause)) if tries < TRIES => log::warn!("{cause}; starting it again"),
                Err(WorkerError::Lost(cause)) => {
                    bail!("{cause}, {TRIES} times in a row; try a lower --eval_batch_size")
                }
                outcome => {
                    state.worker = Some(worker);
                    return outcome.map_err(|error| match error {
                        WorkerError::OutOfMemory(cause) => DeviceFailure(cause).into(),
                        other => other.into(),
                    });
                }
            }
        }
    }

    fn start(&self, state: &mut State) -> Result<Worker> {
        let (worker, built) = Worker::build(&self.blueprint, &self.settings, &self.settings.device)?;
        ensure!(
            built.contents.slots.slots == self.slots,
            "{} now has other tensors than when it was described, or has them in another order; add --rescore",
            self.blueprint.recipe
        );
        log::info!("PyTorch scores {} on the device `{}`", self.blueprint.recipe, built.device);
        *state = State { device: built.device, ..State::default() };
        Ok(worker)
    }

    fn load(&self, worker: &mut Worker, state: &mut State, weights: &Arc<Vec<u8>>) -> Result<(), WorkerError> {
        if !state.loaded.ptr_eq(&Arc::downgrade(weights)) {
            state.loaded = Weak::new();
            worker.patience = self.settings.timeout;
            worker.ask(json!({"do": "load"}), weights.clone())?;
            state.loaded = Arc::downgrade(weights);
        }
        Ok(())
    }
}

struct LoadedNetwork {
    engine: Arc<PythonEngine>,
    weights: Arc<Vec<u8>>,
    slowest_batch: Mutex<Option<Duration>>,
}

pub struct PythonClassifier {
    network: LoadedNetwork,
    outputs: OutputForm,
    images: usize,
    is_on_cpu: bool,
}

impl LoadedNetwork {
    fn run(&self, pixels: &[f32], shape: InputShape) -> Result<Vec<f32>> {
        let pixels = Arc::new(bytemuck::cast_slice(pixels).to_vec());
        let mut slowest = self.slowest_batch.lock().unwrap_or_else(PoisonError::into_inner);
        let longest = self.engine.settings.timeout;
        let patience = slowest.map_or(longest, |slowest| (HANG_RATIO * slowest).max(SHORTEST_HANG).min(longest));
        let (answer, took) =
            self.engine.ask(&self.weights, &json!({"do": "run", "shape": shape.dims()}), &pixels, patience)?;
        *slowest = slowest.max(Some(took));
        Ok(bytemuck::pod_collect_to_vec(&answer.bytes))
    }

    /// The same in a process of its own that has no GPU.
    fn run_on_cpu(&self, pixels: &[f32], shape: InputShape, largest_batch: usize) -> Result<Vec<f32>> {
        let PythonEngine { blueprint, slots, settings, .. } = &*self.engine;
        let settings = NetworkSettings { device: "cpu".into(), ..settings.clone() };
        let engine = Arc::new(PythonEngine::new(blueprint.clone(), slots.clone(), settings));
        let on_cpu = engine.classifier(self.weights.to_vec(), shape, largest_batch)?;
        let parts = pixels.chunks(on_cpu.images * shape.len()).map(|part| on_cpu.network.run(part, shape));
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }
}

impl Classifier for PythonClassifier {
    fn computed_by(&self) -> ComputedBy {
        ComputedBy { engine: "pytorch", dtype: FloatType::Fp32, has_tf32: false }
    }

    fn classes(&self) -> usize {
        self.outputs.classes()
    }

    /// One batch is prepared while the other is computed.
    fn batching(&self) -> Batching {
        Batching { images: self.images, workers: 2 }
    }

    fn logits(&self, pixels: Vec<f32>, dims @ [images, ..]: [usize; 4]) -> Result<Vec<f32>> {
        let shape = InputShape::of_batch(dims);
        let item = Item { images: 1, floats: shape.len() };
        let outputs = self.network.engine.batch_limit.run(&pixels, item, |part| self.network.run(part, shape))?;
        if !self.is_on_cpu {
            let on_cpu = || self.network.run_on_cpu(&pixels, shape, self.images);
            self.network.engine.gpu_check.check(&pixels, &outputs, self.computed_by(), on_cpu)?;
        }
        self.outputs.logits(outputs, images)
    }
}
