//! What Python sends: a line of JSON, and then as many bytes as its `bytes` says. Both sides are of one release.

use std::io::{BufRead, Read, Write};
use std::path::PathBuf;

use anyhow::{Result, ensure};
use dawnwatch_core::config::{ImageSize, InputShape};
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_metrics::Label;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const MAX_LINE_BYTES: u64 = 1 << 30;
const MAX_PAYLOAD_BYTES: usize = 2 << 30;

/// A process's first line.
#[derive(Deserialize)]
pub struct Hello {
    pub token: String,
    pub pid: u32,
    /// The same for the ranks of one training.
    pub job: String,
    pub rank: usize,
    pub world: usize,
}

#[derive(Deserialize)]
#[serde(tag = "is", rename_all = "snake_case")]
pub enum Message {
    /// Images that entered the model, as floats.
    Pixels {
        pass: u64,
        shape: Shape,
        model_bytes: u64,
    },
    /// The pass will not be finished.
    Forget {
        pass: u64,
    },
    /// Answered with an `id` or an `error`.
    Pickle {
        python: String,
    },
    /// From `dawnwatch.Run`: makes a snapshot of the pass's images, in their order. Answered with a `set` or an `error`.
    Snapshot {
        pass: u64,
        labels: Vec<Label>,
        names: Option<Vec<String>>,
    },
    /// Answered with a `path` to save weights at, or an `error`.
    Place {
        model_bytes: u64,
    },
    /// With the logits, as floats.
    Validated(Box<Share>),
    /// Why a pass gets no row. One that was only broken off is not worth a word while others get rows.
    Unpaired {
        cause: String,
        is_broken_off: bool,
    },
    Note {
        text: String,
    },
    /// Sent before the first step, the first of each epoch, and the first after a validation. Answered with a [`Verdict`].
    Training(Progress),
    /// The script is saving, and may later resume from there.
    Saving(Mark),
    /// Sent before each pass: which runs of MLflow and W&B the script writes to, and the Python that has their clients.
    Trackers {
        runs: serde_json::Map<String, Value>,
        python: PathBuf,
    },
    /// Sent before each pass by a script that may come to write a `metrics.tsv`.
    OwnMetricsTable {},
    /// How to reach the training images.
    TrainingData {
        record: Value,
    },
}

/// Channels, height and width.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub struct Shape(pub usize, pub usize, pub usize);

impl Shape {
    pub fn input(self) -> InputShape {
        InputShape { size: ImageSize { height: self.1, width: self.2 }, channels: self.0 }
    }
}

/// A few values of one tensor, after the number of all its values.
pub type Sample = (u64, Vec<f32>);

/// How far a training has come. The serialised names of this and of [`Mark`] are a stored format.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// The backward passes so far.
    pub step: Step,
    pub epoch: Option<f64>,
    /// The batches in an epoch.
    pub epoch_length: Option<u64>,
}

/// A position, and the weights that show it.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Mark {
    #[serde(flatten)]
    pub position: Position,
    pub weights: Vec<Sample>,
}

#[derive(Deserialize)]
pub struct Progress {
    /// This process's backward passes so far. Unlike the step, it is the same on all ranks.
    pub clock: u64,
    pub mark: Mark,
    /// If it is the first step of this process, or of another model.
    pub beginning: Option<Beginning>,
}

#[derive(Deserialize)]
pub struct Beginning {
    pub at: WallTime,
    /// Its file's name, without the extension.
    pub script: String,
    /// A script that trains several models in turn comes back to each.
    pub serial: u64,
    pub training_images: Option<u64>,
}

#[derive(Default, Serialize)]
pub struct Verdict {
    pub stops: bool,
    /// Where a beginning goes on from.
    pub resumes: Option<Position>,
}

/// One rank's part of one model's pass over one loader.
#[derive(Clone, Deserialize)]
pub struct Share {
    /// The pass whose pixels these are, if they were sent.
    pub pixels: Option<u64>,
    pub no_snapshot_because: Option<String>,
    pub clock: u64,
    /// With the weights that are trained.
    pub mark: Mark,
    pub saved_at: WallTime,
    pub shape: Shape,
    pub labels: Vec<Label>,
    /// With several labels for an image: the probability from which the script was seen to predict a class.
    pub threshold: Option<f64>,
    /// In the data set, where that can be indexed.
    pub indices: Option<Vec<u64>>,
    pub fingerprints: Vec<u64>,
    pub names: Option<Vec<String>>,
    pub classes: Option<Vec<String>>,
    pub model: Model,
    pub loader: Loader,
}

#[derive(Clone, Default, Deserialize)]
pub struct Model {
    /// Tells the process's models apart.
    pub serial: u64,
    /// Of its tensors' names and shapes.
    pub signature: String,
    pub name: String,
    /// What the script calls it, such as `ema`.
    pub hint: Option<String>,
    pub is_trained: bool,
    /// How often it was called for these logits.
    pub views: usize,
    /// Whether the script was not seen to choose its classes, as when it does so in NumPy.
    pub is_ranked_unseen: bool,
    /// Of the tensors that are, or are like, the trained ones.
    pub sample: Vec<Sample>,
    pub weights: Option<PathBuf>,
    pub pickled: Option<String>,
    pub undescribed: Option<String>,
    pub unscorable: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
pub struct Loader {
    pub serial: u64,
    /// The serials of the loaders that the script still has.
    pub living: Vec<u64>,
    pub role: Role,
    /// Whether its sampler gives each rank a part.
    pub is_sharded: bool,
}

/// What a loader's images are for. The first is the likeliest to be what the script selects on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Validation,
    #[default]
    Unknown,
    Test,
    /// They are called so, or are as many.
    MaybeTraining,
    Training,
}

/// `None` at the end. A process that is killed may leave half a message, which counts as none.
pub fn receive<T: DeserializeOwned>(input: &mut impl BufRead) -> Result<Option<(T, Vec<u8>)>> {
    #[derive(Deserialize)]
    struct Envelope {
        bytes: usize,
    }
    let mut line = Vec::new();
    if input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_err() || !line.ends_with(b"\n") {
        return Ok(None);
    }
    let Envelope { bytes } = serde_json::from_slice(&line)?;
    ensure!(bytes <= MAX_PAYLOAD_BYTES, "a message has {bytes} bytes, and the limit is {MAX_PAYLOAD_BYTES}");
    let mut payload = vec![0; bytes];
    if input.read_exact(&mut payload).is_err() {
        return Ok(None);
    }
    Ok(Some((serde_json::from_slice(&line)?, payload)))
}

/// If the process has gone, the next [`receive`] says so.
pub fn answer(output: &mut impl Write, fields: &Value) {
    let _may_have_gone = output.write_all(format!("{fields}\n").as_bytes()).and_then(|()| output.flush());
}

/// A value under this key, or else the `error`.
pub fn outcome(key: &str, result: Result<impl Serialize>) -> Value {
    match result {
        Ok(value) => serde_json::json!({ key: value }),
        Err(error) => serde_json::json!({ "error": format!("{error:#}") }),
    }
}
