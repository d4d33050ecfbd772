//! What timm's and Hugging Face's JSON files beside a checkpoint say about it.

use anyhow::{Context, Result, bail, ensure};
use dawnwatch_storage::Storage;
use serde_json::Value;

use super::naming::pytorch::Strides;
use crate::config::{Framing, Interpolation, Normalization, Preprocessing, parse_image_size, text};

pub const CONFIG: &str = "config.json";
pub const PREPROCESSOR: &str = "preprocessor_config.json";
const TRAINER_STATE: &str = "trainer_state.json";
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sidecar {
    /// With the name of the file that gave it.
    pub preprocessing: Option<(Preprocessing, &'static str)>,
    pub image_size: Option<usize>,
    pub classes: Option<Vec<String>>,
    /// If we exported it.
    pub run_id: Option<String>,
    pub strides: Strides,
    /// A way in which the network differs from a ResNet of the same tensors.
    pub peculiarity: Option<String>,
}

/// `Null` if the file is not there.
fn json(storage: &dyn Storage, name: &str) -> Result<Value> {
    let parse =
        |bytes: Vec<u8>| serde_json::from_str(&text::decode(&bytes).replace("NaN", "null").replace("Infinity", "0"));
    let parsed = storage.read(name, MAX_BYTES)?.map_or(Ok(Value::Null), parse);
    parsed.with_context(|| format!("{} is not valid JSON (repair it, or move it away)", storage.locate(name)))
}

/// The epochs done at a checkpoint of Hugging Face's `Trainer`. `folder` is empty or ends in `/`.
pub fn epoch(storage: &dyn Storage, folder: &str) -> Result<Option<f64>> {
    Ok(json(storage, &format!("{folder}{TRAINER_STATE}"))?["epoch"].as_f64().filter(|epoch| *epoch >= 0.0))
}

impl Sidecar {
    /// From `folder`, which is empty or ends in `/`, or else from the top of `storage`.
    pub fn read(storage: &dyn Storage, folder: &str, network_only: bool) -> Result<Self> {
        let nearest = |name: &str| match json(storage, &format!("{folder}{name}"))? {
            Value::Null if !folder.is_empty() => json(storage, name),
            found => Ok(found),
        };
        let config = nearest(CONFIG)?;
        if network_only {
            return Ok(Self::of_network(&config));
        }
        let parsed = Self::parse(&config, &nearest(PREPROCESSOR)?);
        parsed.with_context(|| format!("cannot follow the JSON configuration in {}", storage.locate(folder)))
    }

    /// What a checkpoint carries inside, or else what lies beside it.
    pub fn of(storage: &dyn Storage, name: &str, network_only: bool) -> Result<Self> {
        let Some(text) = super::embedded::config(storage, name)? else {
            return Self::read(storage, &name[..name.rfind('/').map_or(0, |slash| slash + 1)], network_only);
        };
        let parsed = serde_json::from_str(&text)
            .map_err(anyhow::Error::from)
            .and_then(|config| Self::parse(&config, &Value::Null));
        let mut sidecar =
            parsed.with_context(|| format!("cannot follow the configuration in {}", storage.locate(name)))?;
        sidecar.preprocessing = sidecar.preprocessing.map(|(preprocessing, _)| (preprocessing, "the model file"));
        Ok(sidecar)
    }

    fn parse(config: &Value, preprocessor: &Value) -> Result<Self> {
        if is_ours(config) {
            ensure!(config["format_version"] == 1, "it has a later format version; upgrade dawnwatch");
            let exact = serde_json::from_value(config["preprocessing"].clone()).ok().filter(Preprocessing::is_sound);
            let preprocessing =
                Some((exact.context("its `preprocessing` is not valid; export the model again")?, CONFIG));
            return Ok(Self { preprocessing, image_size: side(&config["image_size"])?, ..Self::of_network(config) });
        }
        let timm =
            [&preprocessor["data_config"], &config["pretrained_cfg"], config].into_iter().find(|keys| is_timms(keys));
        let (preprocessing, image_size) = match timm {
            _ if preprocessor.is_object() && preprocessor["data_config"].is_null() => {
                let (preprocessing, size) = hugging_face(preprocessor).context(PREPROCESSOR)?;
                (Some((preprocessing, PREPROCESSOR)), Some(size))
            }
            Some(keys) => {
                let file = if preprocessor["data_config"].is_null() { CONFIG } else { PREPROCESSOR };
                let size =
                    side(keys["input_size"].as_array().and_then(|shape| shape.last()).unwrap_or(&keys["input_size"]))?;
                (Some((from_timm(keys).context(file)?, file)), size)
            }
            None => (None, None),
        };
        Ok(Self { preprocessing, image_size, ..Self::of_network(config) })
    }

    fn of_network(config: &Value) -> Self {
        let labels = config["id2label"]
            .as_object()
            .map(|by_id| (0..by_id.len()).map(|id| &config["id2label"][id.to_string()]).collect());
        let labels: Option<Vec<&Value>> = labels.or_else(|| Some(config["label_names"].as_array()?.iter().collect()));
        let architecture = config["architecture"].as_str().unwrap_or_default();
        let peculiarity = match config["hidden_act"].as_str().or(config["model_args"]["act_layer"].as_str()) {
            Some(activation) if activation != "relu" => Some(format!("the activation {activation}")),
            _ if ["resnetblur", "resnetaa"].iter().any(|kind| architecture.starts_with(kind)) => {
                Some("antialiased strides".into())
            }
            _ if config["model_args"]["output_stride"].as_u64().is_some_and(|stride| stride != 32) => {
                Some("dilation".into())
            }
            _ => None,
        };
        Self {
            preprocessing: None,
            image_size: None,
            classes: labels.and_then(|labels| labels.iter().map(|label| Some(label.as_str()?.to_owned())).collect()),
            run_id: config["run_id"].as_str().filter(|_| is_ours(config)).map(String::from),
            strides: Strides {
                in_first_stage: config["downsample_in_first_stage"] == true,
                before_bottleneck: config["downsample_in_bottleneck"] == true,
            },
            peculiarity,
        }
    }
}

fn is_ours(config: &Value) -> bool {
    ["format_version", "run_id", "preprocessing"].iter().all(|key| !config[key].is_null())
}

fn is_timms(keys: &Value) -> bool {
    ["crop_pct", "interpolation", "mean", "std"].iter().any(|key| !keys[key].is_null())
}

fn side(value: &Value) -> Result<Option<usize>> {
    (!value.is_null()).then(|| parse_image_size(&value.to_string()).map_err(anyhow::Error::msg)).transpose()
}

fn crop_pct(keys: &Value) -> Result<Option<f64>> {
    let checked = |value: &Value| {
        value.as_f64().filter(|share| (0.1..=1.0).contains(share)).context("`crop_pct` must be from 0.1 to 1")
    };
    Some(&keys["crop_pct"]).filter(|value| !value.is_null()).map(checked).transpose()
}

/// What is left out is `default`'s.
fn normalization(keys: &Value, names: [&str; 2], default: [[f32; 3]; 2]) -> Result<Normalization> {
    let channels = |index: usize| match &keys[names[index]] {
        Value::Null => Ok(default[index]),
        value => (value.as_f64().map(|same| [same as f32; 3]))
            .or_else(|| serde_json::from_value(value.clone()).ok())
            .with_context(|| format!("`{}` must be three numbers", names[index])),
    };
    Normalization::checked(channels(0)?, channels(1)?).map_err(anyhow::Error::msg)
}

fn from_timm(keys: &Value) -> Result<Preprocessing> {
    let crop_pct = crop_pct(keys)?.unwrap_or(0.875);
    let framing = match keys["crop_mode"].as_str().unwrap_or("center") {
        "center" => Framing::Centre { crop_pct },
        "squash" => Framing::Squash { crop_pct },
        other => bail!("the crop mode `{other}` is not supported"),
    };
    let interpolation = keys["interpolation"].as_str().unwrap_or("bilinear");
    Ok(Preprocessing {
        framing,
        interpolation: (clap::ValueEnum::from_str(interpolation, true).ok())
            .with_context(|| format!("the interpolation `{interpolation}` is not supported"))?,
        normalization: normalization(keys, ["mean", "std"], Normalization::IMAGENET_MOMENTS)?,
        upright: false,
    })
}

fn hugging_face(keys: &Value) -> Result<(Preprocessing, usize)> {
    let square = |size: &Value| {
        ensure!(size["height"] == size["width"], "only square inputs are supported");
        side(if size.is_object() { size.get("shortest_edge").unwrap_or(&size["height"]) } else { size })
    };
    let resized = square(&keys["size"])?.context("it has no `size`")?;
    let cropped = square(&keys["crop_size"])?.filter(|_| keys["do_center_crop"] != false);
    let size = cropped.unwrap_or(resized);
    ensure!(size <= resized && keys["do_resize"] != false, "images must be resized, to no less than `crop_size`");
    let share = size as f64 / resized as f64;
    let framing = match crop_pct(keys)? {
        // ConvNeXt's processor, which ResNets use, stops cropping at this size.
        Some(_) if size >= 384 => Framing::Squash { crop_pct: 1.0 },
        Some(crop_pct) => Framing::CentreRoundedDown { crop_pct },
        None if keys["size"]["shortest_edge"].is_null() && (cropped.is_none() || keys["size"].is_object()) => {
            Framing::Squash { crop_pct: share }
        }
        None => Framing::CentreRoundedDown { crop_pct: share },
    };
    // Pillow's numbers for its filters.
    let interpolation = match keys["resample"].as_u64().unwrap_or(2) {
        0 => Interpolation::Nearest,
        1 => Interpolation::Lanczos,
        2 => Interpolation::Bilinear,
        3 => Interpolation::Bicubic,
        other => bail!("`resample` {other} is not supported"),
    };
    let factor = keys["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0);
    ensure!(keys["do_rescale"] != false && (factor * 255.0 - 1.0).abs() < 1e-6, "pixels must be rescaled by 1/255");
    let normalization = match keys["do_normalize"] == false {
        true => Normalization::Fixed { mean: [0.0; 3], std: [1.0; 3] },
        false => normalization(keys, ["image_mean", "image_std"], [[0.5; 3]; 2])?,
    };
    Ok((Preprocessing { framing, interpolation, normalization, upright: false }, size))
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;

    const TIMM: &str =
        r#"{"pretrained_cfg":{"input_size":[3,160,160],"crop_pct":0.95,"std":[1,1,1]},"label_names":["a"]}"#;

    #[test]
    fn each_processor_gets_its_own_framing() {
        for (keys, framing, size) in [
            (json!({"size": 224, "crop_pct": 0.875}), Framing::CentreRoundedDown { crop_pct: 0.875 }, 224),
            (json!({"size": {"shortest_edge": 384}, "crop_pct": 0.875}), Framing::Squash { crop_pct: 1.0 }, 384),
            (json!({"size": {"height": 64, "width": 64}}), Framing::Squash { crop_pct: 1.0 }, 64),
            (
                json!({"size": {"shortest_edge": 256}, "crop_size": 192}),
                Framing::CentreRoundedDown { crop_pct: 0.75 },
                192,
            ),
        ] {
            let sidecar = Sidecar::parse(&Value::Null, &keys).unwrap();
            assert_eq!((sidecar.preprocessing.unwrap().0.framing, sidecar.image_size), (framing, Some(size)));
        }
    }

    #[test]
    fn a_trainers_own_configuration_says_nothing() {
        assert_eq!(Sidecar::parse(&json!({"lr": 0.1, "input_size": "big"}), &Value::Null).unwrap(), Sidecar::default());
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_configuration_is_refused_or_usable(bytes in damaged(TIMM.into())) {
            let sidecar = serde_json::from_slice(&bytes).ok().and_then(|config| Sidecar::parse(&config, &Value::Null).ok());
            prop_assert!(sidecar.and_then(|sidecar| sidecar.image_size).is_none_or(|size| size >= 4));
        }
    }
}
