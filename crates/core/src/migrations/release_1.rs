//! Reads the conditions of release 1's scores, which stored them only as English text.
//!
//! The phrases here are that release's stored format. They must stay as they are when a message is reworded.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::config::{FloatType, Framing, Interpolation, Normalization, PhaseBoundary, Preprocessing, Tta};
use crate::run::conditions::{DataId, HoursFrom, Method, ScoredBy, SizeRule};

static DESCRIPTION: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = concat!(
        r"(?s)^(?:(?<steps_per_epoch>\d+) steps an epoch, )?",
        r"(?:(?<pixels>\d+) pixels|(?<as_trained>the size trained at)|phases (?<phases>[\d.:,-]+)",
        r"|the model's own size or else 224 pixels)",
        r"(?<next_phase> \(at a phase's end, the next one's size\))?, ",
        r"(?:by the command `(?<command>.*)`|",
        r"(?<squashed>squashed square, )?centre crop of (?:(?<crop_pct>[\d.]+)|size/\(size\+32\))",
        r"(?<rounded_down> rounded as Hugging Face does)?, (?<filter>[^,]+) resize, ",
        r"(?:each image standardised|mean (?<mean>\[[^\]]*\]), std (?<std>\[[^\]]*\])), ",
        r"EXIF rotation (?:(?<upright>applied)|ignored)",
        r"(?<flip>, averaged with the mirror image \(--tta flip\))?",
        r"(?:, computed in (?<dtype>fp16|bf16))?)",
        r"(?:, hours from (?<hours_from>START|the run's first trace|-?[\d.]+))?",
        r"(?<ema>, EMA weights)?$",
    );
    Regex::new(pattern).expect("a valid pattern")
});

/// From a score's `data`.
pub fn parse_data(text: &str) -> DataId {
    if let Some(data_dir) = text.strip_prefix("the command's own, at `").and_then(|rest| rest.strip_suffix('`')) {
        return DataId::Command { data_dir: data_dir.to_owned() };
    }
    match text.split_once(", small copies ") {
        Some((full, small)) => {
            DataId::Images { fingerprint: full.to_owned(), small_copies: Some(small.to_owned()), checksum: None }
        }
        None => DataId::Images { fingerprint: text.to_owned(), small_copies: None, checksum: None },
    }
}

/// From a score's `preprocessing`. `None` if release 1 cannot have written the text.
pub fn parse_method(text: &str) -> Option<Method> {
    let parts = Parts(DESCRIPTION.captures(text)?);
    let steps_per_epoch = parts.text("steps_per_epoch").map(str::parse).transpose().ok()?;
    let hours_from = match parts.text("hours_from") {
        None => None,
        Some("START") => Some(HoursFrom::StartFile),
        Some("the run's first trace") => Some(HoursFrom::FirstTrace),
        Some(time) => Some(HoursFrom::Given(time.parse().ok()?)),
    };
    Some(Method {
        image_size: parts.size_rule()?,
        scored_by: parts.scored_by()?,
        steps_per_epoch,
        hours_from,
        ema_weights: parts.has("ema"),
        network: None,
    })
}

/// The named groups of [`DESCRIPTION`].
struct Parts<'a>(Captures<'a>);

impl Parts<'_> {
    fn text(&self, group: &str) -> Option<&str> {
        self.0.name(group).map(|found| found.as_str())
    }

    fn has(&self, group: &str) -> bool {
        self.text(group).is_some()
    }

    fn size_rule(&self) -> Option<SizeRule> {
        let boundary = if self.has("next_phase") { PhaseBoundary::Next } else { PhaseBoundary::Own };
        if let Some(pixels) = self.text("pixels") {
            return Some(SizeRule::Fixed { pixels: pixels.parse().ok()? });
        }
        if let Some(list) = self.text("phases") {
            let mut phases = Vec::new();
            for pair in list.split(',') {
                let (epoch, size) = pair.split_once(':')?;
                phases.push((epoch.parse().ok()?, size.parse().ok()?));
            }
            return Some(SizeRule::Phases { phases, boundary });
        }
        Some(if self.has("as_trained") { SizeRule::AsTrained { boundary } } else { SizeRule::FromCheckpoint })
    }

    fn scored_by(&self) -> Option<ScoredBy> {
        if let Some(command) = self.text("command") {
            return Some(ScoredBy::Command { command: command.to_owned() });
        }
        let preprocessing = Preprocessing {
            framing: self.framing()?,
            interpolation: self.interpolation()?,
            normalization: self.normalization()?,
            exif_transpose: self.has("upright"),
            blue_first: false,
        };
        let tta = if self.has("flip") { Tta::Flip } else { Tta::None };
        let dtype = match self.text("dtype") {
            Some("fp16") => FloatType::Fp16,
            Some(_) => FloatType::Bf16,
            None => FloatType::Fp32,
        };
        Some(ScoredBy::BuiltIn { preprocessing, tta, dtype })
    }

    fn framing(&self) -> Option<Framing> {
        let Some(crop_pct) = self.text("crop_pct") else { return Some(Framing::Tpu) };
        let crop_pct = crop_pct.parse().ok()?;
        Some(if self.has("squashed") {
            Framing::Squash { crop_pct }
        } else if self.has("rounded_down") {
            Framing::CentreRoundedDown { crop_pct }
        } else {
            Framing::Centre { crop_pct }
        })
    }

    fn interpolation(&self) -> Option<Interpolation> {
        match self.text("filter")? {
            "nearest-neighbour" => Some(Interpolation::Nearest),
            "bilinear" => Some(Interpolation::Bilinear),
            "bicubic" => Some(Interpolation::Bicubic),
            "Lanczos" => Some(Interpolation::Lanczos),
            "TensorFlow 1 bicubic" => Some(Interpolation::TfBicubic),
            _ => None,
        }
    }

    fn normalization(&self) -> Option<Normalization> {
        let (Some(mean), Some(std)) = (self.text("mean"), self.text("std")) else {
            return Some(Normalization::PerImage);
        };
        Some(Normalization::Fixed { mean: serde_json::from_str(mean).ok()?, std: serde_json::from_str(std).ok()? })
    }
}

#[cfg(test)]
mod tests {
    use dawnwatch_testing::{damaged, seeded};
    use proptest::prelude::*;

    use super::*;
    use crate::config::ImageSize;
    use crate::units::WallTime;

    const OWN_RUN: &str =
        "the size trained at, centre crop of 1, bilinear resize, each image standardised, EXIF rotation applied";

    fn built_in(preprocessing: Preprocessing) -> ScoredBy {
        ScoredBy::BuiltIn { preprocessing, tta: Tta::None, dtype: FloatType::Fp32 }
    }

    fn own_run() -> Method {
        Method {
            image_size: SizeRule::AsTrained { boundary: PhaseBoundary::Own },
            scored_by: built_in(Preprocessing::SMALL_IMAGES),
            steps_per_epoch: None,
            hours_from: None,
            ema_weights: false,
            network: None,
        }
    }

    #[test]
    fn our_own_runs_are_read() {
        assert_eq!(parse_method(OWN_RUN), Some(own_run()));

        let text = "the size trained at (at a phase's end, the next one's size), centre crop of 1, bilinear resize, \
                    each image standardised, EXIF rotation applied, averaged with the mirror image (--tta flip), \
                    computed in bf16";
        let scored_by =
            ScoredBy::BuiltIn { preprocessing: Preprocessing::SMALL_IMAGES, tta: Tta::Flip, dtype: FloatType::Bf16 };
        let image_size = SizeRule::AsTrained { boundary: PhaseBoundary::Next };
        assert_eq!(parse_method(text), Some(Method { image_size, scored_by, ..own_run() }));
    }

    #[test]
    fn other_trainers_runs_are_read() {
        let text = "1251 steps an epoch, phases 0:128,17.5:224, centre crop of size/(size+32), TensorFlow 1 bicubic \
                    resize, mean [0.485, 0.456, 0.406], std [0.229, 0.224, 0.225], EXIF rotation ignored, hours from \
                    1538000000.25, EMA weights";
        let expected = Method {
            image_size: SizeRule::Phases {
                phases: vec![(0.0, ImageSize::square(128)), (17.5, ImageSize::square(224))],
                boundary: PhaseBoundary::Own,
            },
            scored_by: built_in(Preprocessing::TPU),
            steps_per_epoch: Some(1251),
            hours_from: Some(HoursFrom::Given(WallTime::from_unix_seconds(1_538_000_000.25))),
            ema_weights: true,
            network: None,
        };
        assert_eq!(parse_method(text), Some(expected));

        let text = "the model's own size or else 224 pixels, by the command `sh -c `x`, hours from START`, hours from \
                    the run's first trace";
        let expected = Method {
            image_size: SizeRule::FromCheckpoint,
            scored_by: ScoredBy::Command { command: "sh -c `x`, hours from START".into() },
            hours_from: Some(HoursFrom::FirstTrace),
            ..own_run()
        };
        assert_eq!(parse_method(text), Some(expected));
    }

    #[test]
    fn every_framing_and_filter_is_read() {
        let normalization = Normalization::Fixed { mean: [0.0, 1e-5, 1.0], std: [0.5; 3] };
        for (words, framing, interpolation) in [
            (
                "squashed square, centre crop of 0.95, Lanczos",
                Framing::Squash { crop_pct: 0.95 },
                Interpolation::Lanczos,
            ),
            (
                "centre crop of 0.875 rounded as Hugging Face does, bicubic",
                Framing::CentreRoundedDown { crop_pct: 0.875 },
                Interpolation::Bicubic,
            ),
            ("centre crop of 1, nearest-neighbour", Framing::Centre { crop_pct: 1.0 }, Interpolation::Nearest),
        ] {
            let text =
                format!("24 pixels, {words} resize, mean [0.0, 1e-5, 1.0], std [0.5, 0.5, 0.5], EXIF rotation ignored");
            let scored_by =
                built_in(Preprocessing { framing, interpolation, normalization, ..Preprocessing::TORCHVISION });
            let expected =
                Method { image_size: SizeRule::Fixed { pixels: ImageSize::square(24) }, scored_by, ..own_run() };
            assert_eq!(parse_method(&text), Some(expected), "{text}");
        }
    }

    #[test]
    fn every_kind_of_data_is_read() {
        let images = |small: Option<&str>| DataId::Images {
            fingerprint: "ab".into(),
            small_copies: small.map(Into::into),
            checksum: None,
        };
        assert_eq!(parse_data("ab"), images(None));
        assert_eq!(parse_data("ab, small copies cd"), images(Some("cd")));
        assert_eq!(parse_data("the command's own, at `/a`b`"), DataId::Command { data_dir: "/a`b".into() });
    }

    proptest! {
        #![proptest_config(seeded(1000))]

        #[test]
        fn a_damaged_description_never_passes_for_the_whole_one(bytes in damaged(OWN_RUN.into())) {
            let is_recognised = parse_method(&String::from_utf8_lossy(&bytes)) == Some(own_run());
            prop_assert_eq!(is_recognised, bytes == OWN_RUN.as_bytes());
        }
    }
}
