//! How Python is to build a network that we have no code for.

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use serde::Serialize;
use serde_json::{Map, Value};

use super::architecture::ArchitectureName;

/// Only `--network` gives [`Self::PlainResnet`] and [`Self::Code`]. [`Self::Pickled`] is the user's own too.
/// The others are data for a library that the user has installed.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum NetworkRecipe {
    /// The ResNet that the tensors show, with torchvision's strides and activations. It never reaches Python.
    PlainResnet,
    /// `options` are keyword arguments of its `create_model`.
    Timm {
        name: String,
        options: Map<String, Value>,
        /// The height and width that `train.py` was given. Its later versions build some networks for that size.
        #[serde(skip_serializing_if = "Option::is_none")]
        trained_size: Option<[usize; 2]>,
    },
    Torchvision {
        name: String,
        /// Whether the training began from published weights, if that is known. Two networks then scale their input.
        is_fine_tuned: Option<bool>,
    },
    /// As torchvision's `train_quantization.py` prepares it for that backend.
    FakeQuantized {
        name: String,
        is_fine_tuned: Option<bool>,
        backend: String,
    },
    HuggingFace {
        config: Value,
    },
    /// A model of transformers', with the configuration of an adapter of peft's.
    Adapted {
        config: Value,
        adapter: Value,
    },
    Keras {
        config: Value,
    },
    Code {
        file: PathBuf,
        function: String,
    },
    /// A model that the user's own training has left in their cache, without its weights.
    Pickled {
        file: PathBuf,
        name: String,
    },
}

impl NetworkRecipe {
    /// `None` for a name that would have timm fetch a model from elsewhere.
    pub fn timm<'a>(name: &str, options: impl IntoIterator<Item = (&'a str, &'a Value)>) -> Option<Self> {
        let ArchitectureName { network, tag } = ArchitectureName::parse(name)?;
        let name = tag.map_or_else(|| network.to_owned(), |tag| format!("{network}.{tag}"));
        let set = options.into_iter().filter(|(_, value)| !value.is_null());
        let options = set.map(|(key, value)| (key.to_owned(), value.clone())).collect();
        Some(Self::Timm { name, options, trained_size: None })
    }

    /// Whether the tensors may be those of a ResNet that we run ourselves.
    pub fn may_be_plain_resnet(&self) -> bool {
        match self {
            Self::PlainResnet => true,
            Self::Timm { name, .. } | Self::Torchvision { name, .. } => {
                ArchitectureName::parse(name).is_some_and(|name| name.is_plain_resnet())
            }
            // People's own configurations have a `model_type` too.
            Self::HuggingFace { .. } => true,
            Self::FakeQuantized { .. }
            | Self::Adapted { .. }
            | Self::Keras { .. }
            | Self::Code { .. }
            | Self::Pickled { .. } => false,
        }
    }

    /// Whether it runs the user's code. Any other is a library's.
    pub fn is_the_users(&self) -> bool {
        matches!(self, Self::Code { .. } | Self::Pickled { .. })
    }

    /// What has to be installed to build it, as pip takes it.
    pub fn packages(&self) -> &'static str {
        match self {
            Self::Timm { .. } => "torch onnx onnxscript timm",
            Self::Torchvision { .. } | Self::FakeQuantized { .. } => "torch onnx onnxscript torchvision",
            Self::HuggingFace { .. } => "torch onnx onnxscript transformers",
            Self::Adapted { .. } => "torch onnx onnxscript transformers peft",
            Self::Keras { .. } => "torch onnx onnxscript keras",
            Self::PlainResnet | Self::Code { .. } | Self::Pickled { .. } => "torch onnx onnxscript",
        }
    }
}

/// The entries of a JSON object.
pub fn entries(object: &Value) -> impl Iterator<Item = (&str, &Value)> {
    object.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}

impl FromStr for NetworkRecipe {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const FORMS: &str =
            "write resnet, timm:NAME, torchvision:NAME, or FILE.py:FUNCTION for a function that returns the model";
        if text == "resnet" {
            return Ok(Self::PlainResnet);
        }
        match text.rsplit_once(':').filter(|(_, name)| !name.is_empty()).ok_or(FORMS)? {
            ("timm", name) => Self::timm(name, []).ok_or(FORMS),
            ("torchvision", name) => Ok(Self::Torchvision { name: name.into(), is_fine_tuned: None }),
            (file, function) if file.ends_with(".py") => {
                Ok(Self::Code { file: file.into(), function: function.trim_end_matches("()").into() })
            }
            _ => Err(FORMS),
        }
    }
}

/// Scores store this for a network that `--network` names, so it must not change.
impl fmt::Display for NetworkRecipe {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::PlainResnet => f.write_str("resnet"),
            Self::Timm { name, .. } => write!(f, "timm:{name}"),
            Self::Torchvision { name, .. } => write!(f, "torchvision:{name}"),
            Self::HuggingFace { config } => {
                write!(f, "transformers' {}", config["model_type"].as_str().unwrap_or("model"))
            }
            Self::FakeQuantized { name, backend, .. } => write!(f, "torchvision:{name}, quantised for {backend}"),
            Self::Adapted { config, .. } => {
                write!(f, "transformers' {} with an adapter", config["model_type"].as_str().unwrap_or("model"))
            }
            Self::Keras { config } => write!(f, "Keras's {}", config["class_name"].as_str().unwrap_or("model")),
            Self::Pickled { name, .. } => f.write_str(name),
            Self::Code { file, function } => write!(f, "{}:{function}", file.file_name().unwrap_or_default().display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flag_takes_four_forms() {
        for (text, shown) in [
            ("resnet", "resnet"),
            ("timm:vit_tiny_patch16_224.augreg_in21k", "timm:vit_tiny_patch16_224.augreg_in21k"),
            ("torchvision:densenet121", "torchvision:densenet121"),
            ("C:/models/nets.py:build()", "nets.py:build"),
        ] {
            assert_eq!(text.parse::<NetworkRecipe>().unwrap().to_string(), shown);
        }
        for text in ["densenet121", "nets.py", "nets.py:", "nets:build", "timm:hf-hub:someone/model"] {
            assert!(text.parse::<NetworkRecipe>().is_err(), "{text}");
        }
    }
}
