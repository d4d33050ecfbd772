//! `dawnwatch export --average`.

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::other_trainers::{FOREIGN, always_answering};
use crate::support::*;

/// A scored run whose logits are always these.
fn add_run(scratch: &Scratch, name: &str, bias: [f32; 3]) {
    let plain = always_answering(0, 0);
    let mut tensors = SafeTensors::deserialize(&plain).unwrap().tensors();
    tensors.retain(|(name, _)| name != "fc.bias");
    tensors.push(("fc.bias".into(), TensorView::new(Dtype::F32, vec![3], bytemuck::cast_slice(&bias)).unwrap()));
    scratch.write(&format!("sweep/{name}/epoch_1.safetensors"), safetensors::serialize(tensors, None).unwrap());
    scratch.run(&format!("{FOREIGN} --model_dir sweep/{name} --once")).ends(0);
}

fn bias(scratch: &Scratch, file: &str) -> Vec<f32> {
    bytemuck::pod_collect_to_vec(&scratch.tensors(file)["fc.bias"])
}

#[test]
fn only_checkpoints_that_help_go_in_and_no_gain_is_called_so() {
    // The classes are equally common, so equal logits have the least loss.
    let scratch = Scratch::new();
    for (name, bias) in [("a", [2.0, 0.0, 0.0]), ("b", [0.0, 2.0, 2.0]), ("far", [40.0, 0.0, 0.0])] {
        add_run(&scratch, name, bias);
    }
    let mut soup = scratch.run("dawnwatch export sweep --average --best_metric loss");
    soup.ends(0)
        .says("2 of 3 checkpoints were chosen")
        .says("10 images that had no part in choosing")
        .says("a gain of -0.");
    assert_eq!(bias(&scratch, "sweep/export/soup/model.safetensors"), [1.0; 3]);
    assert_eq!(scratch.json("sweep/export/soup/config.json")["mean_of"].as_array().unwrap().len(), 2);

    let without_b = "dawnwatch export sweep/a sweep/far --average --best_metric loss --output one.safetensors";
    scratch.run(without_b).ends(0).says("There is no gain");
    assert_eq!(bias(&scratch, "one.safetensors"), [2.0, 0.0, 0.0]);
    scratch.run("dawnwatch export sweep").ends(1).says("give --average for a soup");
    scratch.run("dawnwatch export sweep/a sweep/a/ --average").ends(1).says("needs two checkpoints");
    scratch.run("dawnwatch export sweep/a --output sweep/a/epoch_1.safetensors").ends(1).says("the checkpoint itself");
}

#[test]
fn runs_from_other_starts_or_on_other_images_are_left_out() {
    let scratch = Scratch::new();
    let train = format!("{TRAIN} --mode train_and_eval --train_epochs 1 --phases 0:8");
    for seed in 0..2 {
        scratch.run(&format!("{train} --model_dir sweep/{seed} --seed {seed}")).ends(0);
    }
    scratch.run("dawnwatch export sweep --average").ends(1).says("not trained from the same start");
    let tune = format!("{train} --init_checkpoint sweep/0/export/best --base_learning_rate 0.001");
    for seed in 0..2 {
        scratch.run(&format!("{tune} --model_dir tuned/{seed} --seed {seed}")).ends(0);
    }
    scratch.run(&format!("{tune} --model_dir tuned/fold --data_dir data/train")).ends(0);
    scratch
        .run("dawnwatch export tuned --average --output soup.onnx")
        .ends(0)
        .says("fold is left out: it was scored on other");
    scratch.run("dawnwatch eval --checkpoint soup.onnx --data_dir data").ends(0);
}
