//! The precedence, as tables. Each row begins with the one before it, and adds a source that must then win.

mod case;

use std::time::UNIX_EPOCH;

use dawnwatch_core::config::{
    Crop, DataRecord, DataSource, ImageSize, Interpolation, Preprocessing, Recipe, RecipeName, RunConfig, WeightSet,
};
use dawnwatch_core::run::run_file::RunFile;
use dawnwatch_core::units::{Step, WallTime};
use dawnwatch_data::{ClassList, Format, LabelKind};
use dawnwatch_models::checkpoint::sidecar::{CONFIG, PREPROCESSOR, Sidecar};
use dawnwatch_models::checkpoint::{Kind, NetworkRecipe};
use serde_json::json;

use self::case::{Case, centre, names};
use super::spec::{DataSpec, Doubt};
use super::*;
use crate::evidence::network::{NamedBy, NetworkFacts, StoredNetwork};
use crate::evidence::records::Records;
use crate::flags::Purpose;
use crate::trainers::interface::Epoch;
use crate::watch::markers::StartFile;

/// What is added, and what must then be said.
type Row = (fn(&mut Case), &'static str);

fn at(seconds: u64) -> WallTime {
    WallTime::from_unix_seconds(seconds as f64)
}

fn recipe(name: &str) -> NetworkRecipe {
    name.parse().unwrap()
}

#[track_caller]
fn check(look: impl Fn(RunSpec) -> String, rows: &[Row]) {
    let mut case = Case::new();
    for (index, (add, expected)) in rows.iter().enumerate() {
        add(&mut case);
        assert_eq!(case.answer(&look), *expected, "in row {index}");
    }
}

/// The statement on a topic, as the log has it.
fn said(topic: Topic) -> impl Fn(RunSpec) -> String {
    move |spec| {
        let statements = spec.table.and_then(|table| table.basis).map_or(spec.statements, |basis| basis.statements);
        statements.iter().find(|statement| statement.topic == topic).map(Statement::explained).unwrap_or_default()
    }
}

fn warnings(spec: RunSpec) -> String {
    spec.warnings.join("\n")
}

#[test]
#[rustfmt::skip]
fn the_crop() {
    check(said(Topic::Crop), &[
        (|_| {}, "centre crop of 0.875 (assumed; set it with --crop_pct)"),
        (|case| case.images().sizes.common_size = Some(ImageSize::square(224)), "centre crop of 1 (assumed; set it with --crop_pct)"),
        // What was assumed for the earlier rows, though the images no longer suggest it.
        (|case| { case.store_rows(); case.images().sizes.common_size = None }, "centre crop of 1 (assumed; set it with --crop_pct)"),
        (|case| case.is_timm(json!({"model": "vit_tiny"})), "centre crop of 1 (assumed; set it with --crop_pct)"),
        (|case| { case.network().name = Some("a ViT".into()); case.network().timm_defaults = json!({"crop_pct": 0.9}) },
            "centre crop of 0.9 (from the defaults for a ViT)"),
        (|case| case.is_timm(json!({"model": "resnet18"})), "centre crop of 0.95 (from timm's defaults for resnet18)"),
        (|case| case.is_timm(json!({"model": "resnet18", "crop_pct": 0.8})), "centre crop of 0.8 (from the checkpoint's args)"),
        (Case::is_native, "centre crop of 0.6 (from ours)"),
        (|case| case.flags.preprocessing.crop_pct = Some(Crop::Share(0.5)), "centre crop of 0.5 (from --crop_pct)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn a_match() {
    check(said(Topic::Crop), &[
        (|case| case.matches(1.0, false), "centre crop of 1 (assumed; set it with --crop_pct)"),
        (|case| case.matches(1.0, true), "centre crop of 1 (reproduces the trainer's accuracy)"),
        // A record that the user's code may override yields to it, and one that it confirms keeps its origin.
        (|case| case.has_pickle(json!({"pytorch-lightning_version": "2", "hyper_parameters": {"crop_pct": 0.9}})),
            "centre crop of 1 (reproduces the trainer's accuracy)"),
        (|case| case.matches(0.9, true), "centre crop of 0.9 (from the hyperparameters)"),
        // Once it is stored, it is not looked for again, not even by another evaluation of the run.
        (|case| { case.matches(1.0, true); case.store_rows(); },
            "centre crop of 1 (reproduces the trainer's accuracy)"),
        (|case| case.stored.of_default_name = case.stored.own.take(), "centre crop of 1 (reproduces the trainer's accuracy)"),
        (|case| case.flags.preprocessing.crop_pct = Some(Crop::Share(0.5)), "centre crop of 0.5 (from --crop_pct)"),
        (|case| { case.stored.own = case.stored.of_default_name.take(); case.flags.rescore = true }, "centre crop of 0.5 (from --crop_pct)"),
    ]);
    // What release 2 matched may have been chance.
    check(said(Topic::Crop), &[(|case| { case.matches(1.0, true); case.store_rows().basis.as_mut().unwrap().is_matched = false },
        "centre crop of 1 (assumed; set it with --crop_pct)")]);
}

#[test]
#[rustfmt::skip]
fn the_candidates() {
    check(|spec| spec.candidates.len().to_string(), &[
        (|_| {}, "81"),
        (|case| case.flags.image_size = Some(ImageSize::square(64)), "27"),
        // A table goes on as it began, but the trainer's numbers may still confirm that.
        (|case| _ = case.store_rows(), "1"),
        (|case| { case.flags.rescore = true; case.matches(1.0, true); case.store_rows(); }, "27"),
        (|case| case.flags.rescore = false, "0"),
        (|case| { case.stored.own = None; case.is_timm(json!({"model": "resnet18", "img_size": 64})) }, "0"),
    ]);
}

/// The flags to paste, and the first words of each other doubt.
fn doubts(spec: RunSpec) -> String {
    let brief = |doubt| match doubt {
        Doubt::Assumed(_, flags) => flags,
        Doubt::Other(text) => text.split(' ').take(4).collect::<Vec<_>>().join(" "),
    };
    spec.checks.doubts.into_iter().map(brief).collect::<Vec<_>>().join(" ")
}

#[test]
#[rustfmt::skip]
fn what_is_in_doubt() {
    check(doubts, &[
        (|_| {}, "--network resnet --image_size 224 --crop_pct 0.875 --interpolation bilinear --mean 0.485,0.456,0.406 --std 0.229,0.224,0.225"),
        (|case| { case.flags.network = Some(recipe("resnet")); case.flags.preprocessing.mean = Some([0.5; 3]) },
            "--image_size 224 --crop_pct 0.875 --interpolation bilinear --mean 0.5 --std 0.229,0.224,0.225"),
        // No filter is applied to images that have the size.
        (|case| { case.flags.preprocessing.std = Some([0.5; 3]); case.images().sizes.common_size = Some(ImageSize::square(224)) },
            "--image_size 224 --crop_pct 1"),
        (|case| case.matches(1.0, true), ""),
    ]);
    check(doubts, &[
        (Case::is_tpu_script, ""),
        (|case| case.flags.schedule.phases = Some("0:128,5:288".parse().unwrap()), ""),
    ]);
    check(doubts, &[
        (|case| case.is_timm(json!({"model": "resnet18", "data_dir": "data"})), ""),
        (|case| case.flags.image_size = Some(ImageSize::square(288)), "timm records another size"),
        (|case| case.flags.eval_name = "second".into(), ""),
        (|case| case.evidence.records.run.class_map = Some("map.txt".into()), "The run's class map,"),
    ]);
    check(doubts, &[
        (|case| { case.is_timm(json!({"model": "resnet18", "data_dir": "data"})); case.images().is_called_validation = false }, "Nothing calls the photos"),
        (|case| case.flags.eval_name = "second".into(), ""),
        (|case| case.flags.tta = Some(Tta::Flip), "Nothing calls the photos"),
        (|case| case.flags.data.is_all_validation = true, ""),
        // timm validates on all of a folder that it finds no split in.
        (|case| case.flags.data = Default::default(), ""),
    ]);
    check(doubts, &[
        (|case| case.flags.purpose = Purpose::Command, ""),
        (|case| case.flags.command_takes_size = true, "--image_size 224"),
    ]);
}

#[test]
#[rustfmt::skip]
fn what_makes_a_difference_deliberate() {
    let flags: [fn(&mut Flags); 4] = [
        |flags| flags.eval_name = "second".into(),
        |flags| flags.tta = Some(Tta::Flip),
        |flags| flags.weight_set = Some(WeightSet::Ema),
        |flags| flags.has_other_dtype = true,
    ];
    for give in flags {
        let mut case = Case::new();
        assert!(case.spec().checks.is_comparable);
        give(&mut case.flags);
        let checks = case.spec().checks;
        assert!(!checks.is_comparable && !checks.doubts.is_empty());
    }
}

#[test]
#[rustfmt::skip]
fn a_match_confirms_the_other_assumptions() {
    check(said(Topic::Classes), &[
        (|case| case.matches(1.0, true), "2, in the order cat, dog (reproduces the trainer's accuracy)"),
        (|case| _ = case.store_rows(), "2, in the order cat, dog (reproduces the trainer's accuracy)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn what_sets_a_recorded_or_an_earlier_crop_aside() {
    check(said(Topic::Crop), &[
        (|case| case.is_timm(json!({"model": "resnet18"})), "centre crop of 0.95 (from timm's defaults for resnet18)"),
        (|case| case.flags.preprocessing.ignore_saved = true, "centre crop of 0.875 (assumed; set it with --crop_pct)"),
        (|case| { case.store_rows(); case.images().sizes.small_side = Some(32) }, "centre crop of 0.875 (assumed; set it with --crop_pct)"),
        // Rows without a basis keep a usual value, which needed no flag.
        (|case| case.stored.own.as_mut().unwrap().basis = None, "centre crop of 0.875 (assumed; set it with --crop_pct)"),
        (|case| case.flags.rescore = true, "centre crop of 1 (assumed; set it with --crop_pct)"),
        (|case| { case.store_rows().basis = None; case.flags.rescore = false; case.images().sizes.small_side = None },
            "centre crop of 0.875 (assumed; set it with --crop_pct)"),
    ]);
    check(said(Topic::Crop), &[
        (Case::is_tpu_script, "centre crop of size/(size+32) (from tensorflow/tpu's script)"),
        (|case| { case.flags.preprocessing.ignore_saved = true; case.images().sizes.small_side = Some(32) },
            "centre crop of size/(size+32) (assumed; set it with --crop_pct)"),
    ]);
    check(said(Topic::Crop), &[(|case| {
        case.evidence.records.sidecar = Sidecar { preprocessing: Some((centre(0.7), PREPROCESSOR)), is_known_processor: Some(false), ..Sidecar::default() }
    }, "centre crop of 0.7 (assumed; set it with --crop_pct)")]);
}

#[test]
#[rustfmt::skip]
fn a_trainers_record_comes_before_the_json_files() {
    fn has_hyperparameters(case: &mut Case, values: serde_json::Value) {
        case.has_pickle(json!({"pytorch-lightning_version": "2", "hyper_parameters": values}));
    }
    check(said(Topic::Crop), &[
        (|case| case.evidence.records.sidecar = Sidecar { preprocessing: Some((centre(0.7), CONFIG)), unstated: vec![Topic::Crop], ..Sidecar::default() },
            "centre crop of 0.7 (assumed; set it with --crop_pct)"),
        (|case| case.evidence.records.sidecar.unstated.clear(), "centre crop of 0.7 (from config.json)"),
        (|case| has_hyperparameters(case, json!({"image_size": 64})), "centre crop of 0.7 (from config.json)"),
        (|case| has_hyperparameters(case, json!({"crop_pct": 0.9})), "centre crop of 0.9 (from the hyperparameters)"),
        (|case| case.is_timm(json!({"model": "resnet18"})), "centre crop of 0.95 (from timm's defaults for resnet18)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_size() {
    check(said(Topic::Size), &[
        (|_| {}, "224 pixels (assumed; set it with --image_size or --phases)"),
        (|case| case.images().sizes.small_side = Some(32), "32 pixels (assumed; set it with --image_size or --phases)"),
        (|case| { case.store_rows(); case.images().sizes.small_side = Some(28) }, "32 pixels (assumed; set it with --image_size or --phases)"),
        (|case| case.network().described_size = Some(ImageSize::square(40)), "40 pixels (from the network's input)"),
        (|case| case.evidence.records.sidecar = Sidecar { preprocessing: Some((centre(0.7), CONFIG)), image_size: Some(ImageSize::square(56)), ..Sidecar::default() },
            "56 pixels (from config.json)"),
        (|case| case.is_timm(json!({"model": "resnet18", "img_size": 48})), "48 pixels (from the checkpoint's args)"),
        (|case| case.is_timm(json!({"model": "resnet18", "input_size": [3, 32, 64]})), "32x64 pixels (from the checkpoint's args)"),
        (|case| case.evidence.records.own_size = Some(ImageSize::square(64)), "64 pixels (from the checkpoint)"),
        (|case| case.network().own_size = Some(ImageSize::square(72)), "72 pixels (from the checkpoint)"),
        (|case| case.flags.schedule.phases = Some("0:80,5:88".parse().unwrap()), "phases 0:80,5:88 (from --image_size or --phases)"),
        (|case| case.flags.image_size = Some(ImageSize::square(96)), "96 pixels (from --image_size or --phases)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_filter_and_the_normalisation() {
    check(said(Topic::Interpolation), &[
        (|_| {}, "bilinear (assumed; set it with --interpolation)"),
        (|case| case.evidence.records.kind = Kind::Keras, "TensorFlow bilinear (assumed; set it with --interpolation)"),
        (|case| case.is_timm(json!({"model": "resnet18", "interpolation": "bicubic"})), "bicubic (from the checkpoint's args)"),
        (|case| case.flags.preprocessing.interpolation = Some(Interpolation::Lanczos), "Lanczos (from --interpolation)"),
    ]);
    check(said(Topic::Normalization), &[
        (|_| {}, "mean [0.485, 0.456, 0.406], std [0.229, 0.224, 0.225] (assumed; set it with --mean or --std)"),
        (|case| case.is_timm(json!({"model": "resnet18", "mean": [0.5], "std": [0.25]})),
            "mean [0.5, 0.5, 0.5], std [0.25, 0.25, 0.25] (from the checkpoint's args)"),
        (|case| case.flags.preprocessing.mean = Some([0.1; 3]), "mean [0.1, 0.1, 0.1], std [0.25, 0.25, 0.25] (from --mean or --std)"),
        (|case| case.network().takes_bytes = true,
            "mean [0.0, 0.0, 0.0], std [0.003921569, 0.003921569, 0.003921569] (from the network's input, which takes bytes)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_exif_rotation() {
    fn saves_a_processor(case: &mut Case) {
        let preprocessing = Preprocessing { exif_transpose: true, ..centre(0.7) };
        case.evidence.records.sidecar.preprocessing = Some((preprocessing, PREPROCESSOR));
    }
    check(|spec| spec.transform.exif_transpose.to_string(), &[
        (|_| {}, "false"),
        (saves_a_processor, "true"),
        (|case| { case.store_rows(); case.evidence.records.sidecar = Sidecar::default() }, "true"),
    ]);
}

#[test]
#[rustfmt::skip]
fn overriding_the_run_is_warned_of() {
    check(warnings, &[
        (|case| { case.is_timm(json!({"model": "resnet18", "crop_pct": 0.8})); case.flags.image_size = Some(ImageSize::square(96)) }, ""),
        (|case| case.flags.preprocessing.crop_pct = Some(Crop::Share(0.8)), ""),
        (|case| case.flags.preprocessing.crop_pct = Some(Crop::Squash), "--crop_pct overrides the crop from the checkpoint's args"),
    ]);
}

#[test]
#[rustfmt::skip]
fn what_builds_the_network() {
    fn stored(case: &mut Case, named_by: NamedBy, overrides: Option<&str>) {
        case.evidence.stored_network = Some(StoredNetwork { named_by, overrides: overrides.map(String::from), folder: "eval/network".into() });
    }
    check(said(Topic::Network), &[
        (|case| (case.evidence.network, case.evidence.fits_resnet) = (None, None), "Network(BuiltIn)"),
        (|case| case.flags.wants_pytorch = true, "Network(Unnamed)"),
        (|case| { case.flags.wants_pytorch = false; case.evidence.records.sidecar.recipe = Some(recipe("timm:resnet18")) }, "FitsResnet"),
        (|case| case.evidence.fits_resnet = Some(true), "Network(BuiltIn)"),
        (|case| { case.evidence.fits_resnet = Some(false); case.flags.data.source = None },
            "refused: this trainer's checkpoints do not name their data; give --data_dir"),
        (|case| case.flags.data = Case::new().flags.data, "build timm:resnet18 for Run, over None"),
        (|case| case.is_timm(json!({"model": "vit_tiny"})), "build timm:vit_tiny for Run, over None"),
        // A stored description counts only if the user gave it, in spite of this very record, or `dawnwatch.Run` did.
        (|case| stored(case, NamedBy::Run, None), "build timm:vit_tiny for Run, over None"),
        (|case| stored(case, NamedBy::Flag, Some("timm:other")), "build timm:vit_tiny for Run, over None"),
        (|case| stored(case, NamedBy::Flag, Some("timm:vit_tiny")), "Network(Stored)"),
        (|case| case.flags.rescore = true, "build timm:vit_tiny for Run, over None"),
        (|case| stored(case, NamedBy::Python, None), "build timm:vit_tiny for Run, over None"),
        (|case| case.evidence.records.run.is_described = true, "Network(Stored)"),
        (|case| case.flags.network = Some(recipe("resnet")),
         "refused: run/first is not a plain ResNet, as --network resnet says it is; give --network timm:NAME, torchvision:NAME or FILE.py:FUNCTION"),
        (|case| case.evidence.fits_resnet = Some(true), "Network(BuiltIn)"),
        (|case| case.flags.wants_pytorch = true,
         "refused: PyTorch cannot build --network resnet; leave out --engine, or give --network timm:NAME, torchvision:NAME or FILE.py:FUNCTION"),
        (|case| case.flags.network = Some(recipe("nets.py:build")), r#"build nets.py:build for Flag, over Some("timm:vit_tiny")"#),
        (|case| case.evidence.records.kind = Kind::Onnx, "refused: run/first is not PyTorch's or Keras's; leave out --network and --engine"),
        (|case| (case.flags.network, case.flags.wants_pytorch) = (None, false), "Network(Graph)"),
        (|case| case.flags.purpose = Purpose::Command, "Network(Command)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_networks_name_and_weights() {
    check(said(Topic::Network), &[
        (|_| {}, "a ResNet with torchvision's strides and activations (assumed; set it with --network)"),
        (|case| case.evidence.records.sidecar.architecture = Some("resnet34".into()), "resnet34 (from config.json)"),
        (|case| case.is_timm(json!({"model": "resnet18"})), "resnet18 (from the checkpoint's args)"),
        (|case| case.flags.network = Some(recipe("timm:resnet50")), "timm:resnet50 (from --network)"),
        (Case::is_native, "resnet18 (from the checkpoint's args)"),
    ]);
    check(said(Topic::Weights), &[
        (|_| {}, ""),
        (|case| case.has_pickle(json!({"arch": "net", "epoch": 0, "version": 2, "state_dict_ema": {}})), "EMA (from what timm validates)"),
        (|case| case.flags.weight_set = Some(WeightSet::Raw), "raw (from --weights)"),
    ]);
    check(|spec| spec.fp32_because.unwrap_or_default().into(), &[
        (|_| {}, ""),
        (|case| { case.flags.wants_pytorch = true; case.network().name = Some("net".into()) }, "--engine pytorch computes in fp32"),
        (|case| { case.flags.wants_pytorch = false; case.evidence.records.kind = Kind::Tflite }, "a TFLite file is computed in its own types"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_data_and_its_labels() {
    check(said(Topic::Data), &[
        (|case| case.flags.data.source = None, "refused: this trainer's checkpoints do not name their data; give --data_dir"),
        (|case| case.is_timm(json!({"model": "resnet18", "data_dir": "data"})), "the photos (from the checkpoint's args)"),
        (|case| case.flags.data.source = Some(DataSource::Synthetic), "the photos (from --data_dir)"),
        (|case| { case.evidence.images = None; case.flags.purpose = Purpose::Export }, ""),
    ]);
    check(said(Topic::Classes), &[
        (|_| {}, "2, in the order cat, dog (assumed; set it with --classes)"),
        (|case| case.is_timm(json!({"model": "resnet18"})), "2, in the order cat, dog (from the way timm orders folders)"),
        (|case| case.images().format = Format::Labelled { labels: LabelKind::NamedNumbers, is_split: true }, "2, in the order cat, dog (from the data's labels)"),
        // The model's own names count only where the data has them.
        (|case| case.evidence.records.sidecar.classes = Some(names(&["LABEL_0", "LABEL_1"])), "2, in the order cat, dog (from the data's labels)"),
        (|case| case.evidence.records.sidecar.classes = Some(names(&["cat", "hound"])), "2, in the order cat, dog (from the data's labels)"),
        (|case| case.evidence.records.sidecar.classes = Some(names(&["Dog", "Cat"])), "2, in the order Dog, Cat (from the checkpoint's class names)"),
        (|case| case.evidence.records.run.classes = Some(names(&["dog", "cat"])), "2, in the order dog, cat (from the checkpoint's class names)"),
        (|case| case.evidence.records.run.class_map = Some("map.txt".into()), "2, in the order cat, dog (assumed; set it with --classes)"),
        (|case| case.images().class_map = Some("map.txt".into()), "2, in the order cat, dog (from the class map map.txt)"),
        (|case| case.flags.data.classes = Some(ClassList { names: names(&["cat", "dog"]), origin: "list".into() }), "2, in the order cat, dog (from --classes)"),
        (Case::is_native, "refused: --classes has `cat` where the model was trained with `dog`; leave it out, or keep that order"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_images_are_labelled_by_the_models_own_names() {
    let labels = |spec: RunSpec| match spec.data {
        DataSpec::Images { request, .. } => request.classes.map(|list| list.names.join(" ")).unwrap_or_default(),
        _ => panic!("there are no images"),
    };
    check(labels, &[(|_| {}, ""), (|case| case.evidence.records.sidecar.classes = Some(names(&["dog", "cat"])), "dog cat")]);
}

#[test]
#[rustfmt::skip]
fn spare_outputs() {
    let allowed = |spec: RunSpec| matches!(spec.data, DataSpec::Images { allows_spare_outputs: true, .. }).to_string();
    check(allowed, &[
        (|case| case.is_timm(json!({"model": "resnet18", "data_dir": "data"})), "false"),
        (|case| case.images().has_training_part = true, "true"),
        (|case| { case.images().has_training_part = false; case.flags.data.source = None }, "true"),
    ]);
    check(allowed, &[
        (|case| case.matches(1.0, true), "true"),
        (|case| _ = case.store_rows(), "false"),
        (|case| case.store_rows().outputs = 1000, "true"),
    ]);
}

#[test]
#[rustfmt::skip]
fn the_epochs() {
    let with_steps = |spec: RunSpec| {
        let stored = spec.table.as_ref().unwrap().steps_per_epoch;
        format!("{stored:?}: {}", said(Topic::Epochs)(spec))
    };
    check(said(Topic::Epochs), &[
        (|_| {}, "numbered from 1 (assumed; set it with --steps_per_epoch or --checkpoint_pattern)"),
        (|case| case.has_files(&["epoch_0.pt", "epoch_1.pt"]), "numbered from 0 (from a checkpoint of epoch 0)"),
        // The stored counting outlives the file that showed it.
        (|case| { case.store_rows(); case.has_files(&["epoch_1.pt"]) }, "numbered from 0 (from a checkpoint of epoch 0)"),
        (|case| case.files[0].facts.epoch = Some(Epoch::Done(1.0)), "as the trainer counts them (from each checkpoint)"),
    ]);
    check(with_steps, &[
        (|case| case.has_files(&["step_7.pt"]),
            "refused: the epoch of run/first is not known; give --steps_per_epoch, or --num_train_images with --train_batch_size"),
        (|case| (case.flags.schedule.train_images, case.flags.schedule.batch_size) = (Some(105), Some(10)),
            "Some(11): 11 steps each (assumed; set it with --steps_per_epoch or --checkpoint_pattern)"),
        (|case| case.has_files(&["step_20.pt"]), "Some(10): 10 steps each (from --num_train_images and --train_batch_size)"),
        (|case| { case.store_rows(); case.has_files(&["step_22.pt"]) },
            "Some(10): 10 steps each (assumed; set it with --steps_per_epoch or --checkpoint_pattern)"),
        (|case| case.flags.schedule.steps_per_epoch = Some(7), "Some(7): 7 steps each (from --steps_per_epoch or --checkpoint_pattern)"),
    ]);
    check(with_steps, &[
        (Case::is_tpu_script, "Some(1251): 1251 steps each (from --num_train_images and --train_batch_size)"),
        (|case| case.flags.schedule.batch_size = Some(100), "Some(12811): 12811 steps each (from --num_train_images and --train_batch_size)"),
    ]);
    check(with_steps, &[(|case| case.flags.schedule.recipe = Some(RecipeName::ImagenetResnet50),
        "Some(1251): 1251 steps each (from --num_train_images and --train_batch_size)")]);
}

#[test]
#[rustfmt::skip]
fn the_start() {
    let start = |spec: RunSpec| said(Topic::Clock)(spec).replace("hours are measured from 1970-01-01 ", "");
    check(start, &[
        (|_| {}, "10:00:00 UTC, when the first checkpoint was saved (assumed; set it with --start_time)"),
        (|case| { case.has_pickle(json!({"epoch": 0, "args": {"model": "resnet18", "val_crop_size": 224}})); case.clock.trace = Some(at(3600)) },
            "01:00:00 UTC, when the run's folder was made (assumed; set it with --start_time)"),
        (|case| case.clock.first_event = Some(at(7200)), "02:00:00 UTC (from the first TensorBoard event)"),
        // Of an event and the trainer's first file, the earlier.
        (|case| case.is_timm(json!({"model": "resnet18"})), "01:00:00 UTC (from args.yaml)"),
        (|case| case.clock.trace = Some(at(9000)), "02:00:00 UTC (from the first TensorBoard event)"),
        (|case| case.clock.empty_start = Some(at(10_800)), "03:00:00 UTC (from the time of the empty START)"),
        (|case| { case.store_rows(); case.clock.empty_start = Some(at(14_400)) }, "03:00:00 UTC (from the time of the empty START)"),
        (|case| case.clock.start_file = Some(StartFile { content: at(18_000), modified: at(18_000) }), "05:00:00 UTC (from START)"),
        (|case| case.flags.start_time = Some(at(21_600)), "06:00:00 UTC (from --start_time)"),
    ]);
}

#[test]
#[rustfmt::skip]
fn whether_modification_times_are_trusted() {
    check(|spec| spec.timeline.unwrap().untrusted_because.is_none().to_string(), &[
        (|_| {}, "true"),
        (|case| case.files[1].entry.modified = case.files[0].entry.modified, "false"),
        (|case| case.files[1].entry.modified = UNIX_EPOCH, "false"),
        (|case| case.store_rows().timed_version = Some(0), "true"),
        (|case| case.clock.start_file = Some(StartFile { content: at(0), modified: at(60) }), "false"),
        (|case| case.clock.start_file = Some(StartFile { content: at(0), modified: at(1) }), "true"),
    ]);
}

#[test]
#[rustfmt::skip]
fn rows_without_a_basis_must_fit_the_run() {
    fn has_row(case: &mut Case, step: u64, epoch: f64) {
        let rows = case.store_rows();
        (rows.basis, rows.steps, rows.epochs_without_basis) = (None, [Step(step)].into(), [(Step(step), epoch)].into());
    }
    const MISPLACED: &str = "their epochs or steps are not those that the run records";
    check(|spec| spec.table.unwrap().misfit.unwrap_or_default().into(), &[
        (|case| has_row(case, 1, 1.0), ""),
        (|case| has_row(case, 1, 2.0), MISPLACED),
        (|case| { case.has_files(&["epoch_1_step_50.pt"]); has_row(case, 1, 1.0) }, MISPLACED),
        (|case| { has_row(case, 50, 1.0); case.clock.first_event = Some(at(60)) }, ""),
        (|case| case.flags.rescore = true, "their hours count from another start"),
    ]);
}

#[test]
#[rustfmt::skip]
fn our_own_run() {
    fn own_run() -> Box<RunFile> {
        let data = DataRecord {
            source: DataSource::Synthetic, small_copies: None, val_split: None, classes: 2, train_images: 4096, image_size: 256,
            fingerprint: String::new(),
        };
        let config = RunConfig::resolve(&Recipe::named(RecipeName::ImagenetResnet50), &Default::default(), data, None).unwrap();
        Box::new(RunFile::new(RunConfig { preprocessing: centre(1.0), tta: Tta::Flip, ..config }, names(&["cat", "dog"]), at(0)))
    }
    let summary = |spec: RunSpec| {
        let is_held_out = matches!(spec.data, DataSpec::OfOwnRun { .. });
        format!("{}, {:?}, held out: {is_held_out}", spec.transform.framing.value, spec.tta)
    };
    check(summary, &[
        (|case| {
            case.files.clear();
            case.evidence = Evidence::new(Subject::OwnRun(own_run()), Records::of_own_run(&own_run()));
            case.flags.preprocessing.crop_pct = Some(Crop::Share(0.5));
        }, "centre crop of 1, Flip, held out: true"),
        // Flags can change the preprocessing of one of its checkpoints.
        (|case| { case.evidence.subject = Subject::Checkpoint(Some(own_run())); case.evidence.network = Some(NetworkFacts::default()) },
            "centre crop of 0.5, Flip, held out: true"),
        (|case| { case.flags.preprocessing.ignore_saved = true; case.evidence.images = Case::new().evidence.images },
            "centre crop of 0.5, None, held out: false"),
        (|case| case.flags.tta = Some(Tta::Selective), "centre crop of 0.5, Selective, held out: false"),
    ]);
}

#[test]
fn a_stop_is_refused_where_the_trainer_would_ignore_it() {
    let mut case = Case::new();
    case.flags.stops_at_target = true;
    assert_eq!(case.answer(|_| "accepted".into()), "accepted");
    case.is_timm(json!({"model": "resnet18"}));
    assert!(case.answer(|_| "accepted".into()).contains("timm does not look for STOP"));
}
