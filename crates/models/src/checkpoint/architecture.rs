//! Whether a named network is one that we run. Tensors do not show strides, pooling or activations, so names must.

use serde_json::Value;

/// The networks that timm 1.0 and torchvision build from nothing but what our ResNets have.
const PLAIN_RESNETS: [&str; 16] = [
    "resnet18",
    "resnet26",
    "resnet34",
    "resnet50",
    "resnet101",
    "resnet152",
    "resnet200",
    "resnext50_32x4d",
    "resnext101_32x4d",
    "resnext101_32x8d",
    "resnext101_32x16d",
    "resnext101_32x32d",
    "resnext101_32x48d",
    "resnext101_64x4d",
    "wide_resnet50_2",
    "wide_resnet101_2",
];
/// Before timm 0.9 a name began with the source of its weights. These are the tags that replaced those prefixes.
const OLD_PREFIXES: [(&str, &str); 5] = [
    ("tv_", "tv_in1k"),
    ("gluon_", "gluon_in1k"),
    ("ig_", "fb_wsl_ig1b_ft_in1k"),
    ("ssl_", "fb_ssl_yfcc100m_ft_in1k"),
    ("swsl_", "fb_swsl_ig1b_ft_in1k"),
];
/// timm's names for ResNets with a plain one's tensors and other strides.
const LOOK_ALIKES: [&str; 2] = ["resnetblur", "resnetaa"];

/// A name as timm takes it, such as `resnet50.a1_in1k`.
pub struct ArchitectureName<'a> {
    pub network: &'a str,
    /// Which pretrained weights, and so which preprocessing.
    pub tag: Option<&'a str>,
}

impl<'a> ArchitectureName<'a> {
    /// `None` for a folder or another owner's hub model, whose name need not be its network's.
    pub fn parse(name: &'a str) -> Option<Self> {
        let name = name.split_once(":timm/").map_or(name, |(_hub, name)| name);
        if name.contains(':') {
            return None;
        }
        if let Some((network, tag)) = name.split_once('.') {
            return Some(Self { network, tag: Some(tag) });
        }
        let old = OLD_PREFIXES.iter().find_map(|&(prefix, tag)| Some((name.strip_prefix(prefix)?, tag)));
        Some(match old {
            Some((network, tag)) => Self { network: network.trim_end_matches("_v1b"), tag: Some(tag) },
            None => Self { network: name, tag: None },
        })
    }

    pub fn is_plain_resnet(&self) -> bool {
        PLAIN_RESNETS.contains(&self.network)
    }
}

/// For a name that a library has built the network from. Returns what we cannot run, if anything.
pub fn unsupported_name(name: &str) -> Option<String> {
    let is_other = ArchitectureName::parse(name).is_some_and(|name| !name.is_plain_resnet());
    is_other.then(|| format!("the architecture {name}"))
}

/// For a name of the user's choosing, which tells something only if it is one of timm's.
pub fn unsupported_free_name(name: &str) -> Option<String> {
    unsupported_name(name).filter(|_| LOOK_ALIKES.iter().any(|start| name.starts_with(start)))
}

/// For the keyword arguments of timm's `create_model`.
pub fn unsupported_option(options: &Value) -> Option<String> {
    let harmless = |key: &str, value: &Value| match key {
        _ if value.is_null() => true,
        "global_pool" | "gp" => ["avg", "fast", "fastavg", "fast_avg"].iter().any(|average| value == average),
        "act_layer" => value == "relu" || value == "ReLU",
        "norm_layer" => value.as_str().is_some_and(|name| name.to_lowercase().starts_with("batchnorm")),
        "output_stride" => value == 32,
        "bn_eps" => value == 1e-5,
        "block_args" | "pretrained_cfg" | "pretrained_cfg_overlay" => false,
        "aa_layer" | "replace_stem_pool" => value == false,
        _ => true,
    };
    let (key, value) = options.as_object()?.iter().find(|(key, value)| !harmless(key, value))?;
    Some(format!("{key} {value}"))
}
