//! An export's `config.json`: our exact preprocessing, and the nearest that timm's keys can express.

use dawnwatch_core::config::{Fit, Interpolation, Normalization, Preprocessing};
use serde_json::{Value, json};

use super::model::{About, Described, Export, Network};
use crate::checkpoint::NetworkRecipe;
use crate::checkpoint::sidecar::BUILT_BY;

impl Export {
    pub fn config(&self) -> String {
        let about = &self.about;
        let mut config = match &self.network {
            Network::Builtin { spec, .. } => with_timms_keys(json!({"architecture": spec.to_string()}), about),
            Network::Described(described) => library_config(described, about),
        };
        if matches!(self.network, Network::Builtin { .. }) {
            config["pretrained_cfg"]["first_conv"] = "conv1".into();
            config["pretrained_cfg"]["classifier"] = "fc".into();
        }
        let mut preprocessing = json!(about.preprocessing);
        if let Some(known) = about.preprocessing {
            set_mean_and_std(&mut preprocessing["normalization"], known.normalization);
        }
        for (key, value) in [
            ("format_version", json!(1)),
            ("run_id", json!(about.run_id)),
            ("step", json!(about.step)),
            ("epoch", json!(about.epoch)),
            ("image_size", json!(about.image_size)),
            ("preprocessing", preprocessing),
            ("classes", json!(about.classes)),
        ] {
            config[key] = value;
        }
        if !about.assumed.is_empty() {
            config["assumed"] = json!(about.assumed);
        }
        if !about.mean_of.is_empty() {
            config["mean_of"] = json!(about.mean_of);
        }
        if let Some(transform) = &about.transform {
            config["transform"] = json!(transform);
        }
        format!("{config:#}\n")
    }
}

/// What lets the network's own library load the folder.
fn library_config(described: &Described, about: &About) -> Value {
    match &described.recipe {
        Some(NetworkRecipe::Timm { name, options, trained_size }) => {
            let mut options = options.clone();
            options.remove("num_classes");
            // Only a network that is built for one size takes that argument.
            if described.is_built_for_a_size && trained_size.is_some() {
                options.entry("img_size").or_insert(json!(trained_size));
            }
            with_timms_keys(json!({BUILT_BY: "timm", "architecture": name, "model_args": options}), about)
        }
        Some(NetworkRecipe::HuggingFace { config }) => {
            let mut config = config.clone();
            // These may be paths.
            config.as_object_mut().into_iter().for_each(|keys| keys.retain(|key, _| !key.starts_with('_')));
            config[BUILT_BY] = "transformers".into();
            config
        }
        _ => json!({"network": described.name, "label_names": about.classes}),
    }
}

fn with_timms_keys(mut config: Value, about: &About) -> Value {
    config["num_classes"] = json!(about.classes.len());
    config["label_names"] = json!(about.classes);
    let of_input = about.preprocessing.map(|preprocessing| timm_config(about, preprocessing));
    config["pretrained_cfg"] = of_input.unwrap_or_else(|| json!({"num_classes": about.classes.len()}));
    config
}

fn timm_config(About { image_size, classes, .. }: &About, preprocessing: Preprocessing) -> Value {
    let interpolation = match preprocessing.interpolation {
        Interpolation::TfBicubic => Interpolation::Bicubic,
        Interpolation::TfBilinear | Interpolation::OpencvLinear => Interpolation::Bilinear,
        other => other,
    };
    let crop_mode = match preprocessing.framing.resizing(*image_size).map(|resizing| resizing.fit) {
        Some(Fit::Squash) => "squash",
        Some(Fit::Inside) => "border",
        Some(Fit::ShorterSide | Fit::Cover) | None => "center",
    };
    let mut config = json!({
        "input_size": [3, image_size.height, image_size.width],
        "interpolation": interpolation,
        "crop_pct": preprocessing.framing.crop_pct(*image_size),
        "crop_mode": crop_mode,
        "num_classes": classes.len(),
    });
    set_mean_and_std(&mut config, preprocessing.normalization);
    config
}

fn set_mean_and_std(object: &mut Value, normalization: Normalization) {
    if let Normalization::Fixed { mean, std } = normalization {
        object["mean"] = json!(mean.map(shortest_decimal));
        object["std"] = json!(std.map(shortest_decimal));
    }
}

/// 0.485, and not the 0.48500001430511475 that a plain conversion gives.
fn shortest_decimal(value: f32) -> f64 {
    value.to_string().parse().unwrap_or(value.into())
}
