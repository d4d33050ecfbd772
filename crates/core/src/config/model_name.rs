//! The networks that the trainer can build.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const CIFAR_DEPTHS: [usize; 5] = [20, 32, 44, 56, 110];
const IMAGENET_DEPTHS: [usize; 6] = [18, 34, 50, 101, 152, 200];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Without shortcuts.
    Plain,
    SpeedRun,
    Cifar,
    ImageNet,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ModelName {
    depth: usize,
}

impl ModelName {
    pub const CONVNET8: Self = Self { depth: 8 };
    pub const RESNET9: Self = Self { depth: 9 };
    pub const RESNET18: Self = Self { depth: 18 };
    pub const RESNET20: Self = Self { depth: 20 };
    pub const RESNET50: Self = Self { depth: 50 };
    pub const RESNET56: Self = Self { depth: 56 };

    pub fn imagenet_family() -> impl Iterator<Item = Self> {
        IMAGENET_DEPTHS.into_iter().map(|depth| Self { depth })
    }

    pub fn depth(self) -> usize {
        self.depth
    }

    pub fn family(self) -> Family {
        match self.depth {
            8 => Family::Plain,
            9 => Family::SpeedRun,
            depth if CIFAR_DEPTHS.contains(&depth) => Family::Cifar,
            _ => Family::ImageNet,
        }
    }
}

impl FromStr for ModelName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_lowercase();
        if lower.replace(['-', '_'], "") == Self::CONVNET8.to_string() {
            return Ok(Self::CONVNET8);
        }
        let digits = lower.trim_start_matches("resnet").trim_start_matches(['-', '_']);
        match digits.parse() {
            Ok(depth) if depth == 9 || CIFAR_DEPTHS.contains(&depth) || IMAGENET_DEPTHS.contains(&depth) => {
                Ok(Self { depth })
            }
            _ => Err("the models are convnet8, resnet9, and resnet20, 32, 44, 56 and 110 for small images, and \
                      resnet18, 34, 50, 101, 152 and 200 for large ones"
                .into()),
        }
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let kind = if self.family() == Family::Plain { "convnet" } else { "resnet" };
        write!(f, "{kind}{}", self.depth)
    }
}

impl TryFrom<String> for ModelName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<ModelName> for String {
    fn from(name: ModelName) -> Self {
        name.to_string()
    }
}
