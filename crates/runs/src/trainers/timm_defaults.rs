//! The preprocessing that timm 1.0 gives each plain ResNet, where the run's arguments leave it unset.

use dawnwatch_core::config::{Framing, Interpolation, Normalization, Preprocessing};
use dawnwatch_models::checkpoint::architecture::ArchitectureName;

/// The tag that timm takes when a name has none.
fn default_tag(network: &str) -> &'static str {
    match network {
        "resnet18" | "resnet34" | "resnet50" => "a1_in1k",
        "resnet101" | "resnet152" | "resnext50_32x4d" => "a1h_in1k",
        "resnext101_64x4d" => "c1_in1k",
        "resnet26" | "resnet200" | "wide_resnet50_2" => "untrained",
        _ => "tv_in1k",
    }
}

/// The preprocessing and the image size. `None` for another network, or a tag from a later timm.
pub fn of(name: &ArchitectureName) -> Option<(Preprocessing, usize)> {
    use Interpolation::{Bicubic, Bilinear};

    if !name.is_plain_resnet() {
        return None;
    }
    let recipe = name.tag.unwrap_or(default_tag(name.network)).split('_').next()?;
    let (size, crop_pct, interpolation) = match recipe {
        "a1h" if name.network == "resnet50" => (176, 0.9, Bicubic),
        "a1" | "a1h" | "a2" | "b1k" | "b2k" | "c1" | "c2" | "d" => (224, 0.95, Bicubic),
        "a3" => (160, 0.95, Bicubic),
        "am" | "bt" | "gluon" | "ra" | "racm" | "ram" | "untrained" => (224, 0.875, Bicubic),
        "bamboo" => (224, 1.0, Bicubic),
        "fb" | "tv" => (224, 0.875, Bilinear),
        "ra4" => (224, 0.9, Bicubic),
        "tv2" => (176, 0.875, Bilinear),
        _ => return None,
    };
    let halves = Normalization::Fixed { mean: [0.5; 3], std: [0.5; 3] };
    let normalization = if recipe == "ra4" { halves } else { Normalization::IMAGENET };
    let framing = Framing::Centre { crop_pct };
    Some((Preprocessing { framing, interpolation, normalization, ..Preprocessing::TORCHVISION }, size))
}
