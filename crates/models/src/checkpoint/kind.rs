//! What kind of file a checkpoint is, by its name.

use dawnwatch_core::config::Preprocessing;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    TensorFlow,
    Onnx,
    Tflite,
    Keras,
    /// safetensors, or a file from `torch.save`.
    Tensors,
}

impl Kind {
    pub fn of(name: &str) -> Self {
        match name.rsplit('.').next().map(str::to_lowercase).as_deref() {
            Some("index") => Self::TensorFlow,
            Some("onnx") => Self::Onnx,
            Some("tflite") => Self::Tflite,
            Some("keras" | "h5") => Self::Keras,
            _ => Self::Tensors,
        }
    }

    /// Whether it holds a graph, which can be run but not trained or exported.
    pub fn is_graph(self) -> bool {
        matches!(self, Self::Onnx | Self::Tflite)
    }

    /// What its framework does when nothing says otherwise.
    pub fn usual_preprocessing(self) -> Preprocessing {
        match self {
            Self::TensorFlow => Preprocessing::TPU,
            Self::Keras => Preprocessing::KERAS,
            Self::Onnx | Self::Tflite | Self::Tensors => Preprocessing::TORCHVISION,
        }
    }
}
