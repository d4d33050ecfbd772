"""`dawnwatch run` on the loops in `plain_scripts/loops.py`, which all run under one command."""

import json

import pytest
import torch
from conftest import run
from safetensors.torch import load_file
from watched import SCRIPTS, assert_rows, assert_scored_alike, printed, script, sections, watch

FOLLOWED = """shuffled_workers autocast compiled compiled_steps mean_of_logits mean_of_probabilities crops_in_one_call
halves_of_a_batch adjusted_logits forward_by_name body_and_head numpy_afterwards labels_from_one two_classes
without_eval_or_no_grad flat_images stream one_batch by_steps several_models_and_loaders best_weights_again teacher
saliency progressive random_validation rate_search best_weights_after_more_training cycled cycled_with_two_steps listed
endless_sampler second_training_loader steps_after_the_epoch batch_norm_update other_labels_later training_stream
chained_loaders interleaved_loaders another_loader_later stream_in_slices final_test""".split()  # noqa: SIM905
REFUSED = {
    "own_threshold": "a threshold of its own",
    "soft_targets": "neither one class for each image",
    "only_features": "nothing shows that the model's outputs are the scores of classes",
    "nearest_neighbour": "is not the class with the best score",
    "without_labels": "have no labels",
    "skips_batches": "each image of each batch",
}


@pytest.fixture(scope="module")
def loops(tmp_path_factory):
    """By name: the run's folder, and the loop's parts of the output and the log."""
    folder, names = tmp_path_factory.mktemp("loops"), [*FOLLOWED, *REFUSED]
    output, log = map(sections, watch(folder, *script("loops", *names)))
    return {name: (folder / f"dawnwatch-runs/loops-{at + 1}", output[name], log[name]) for at, name in enumerate(names)}


@pytest.mark.parametrize("name", FOLLOWED)
def test_every_row_is_the_scripts_own(loops, name):
    folder, output, log = loops[name]
    assert "no row" not in log and ("same inputs" in log) == (name == "random_validation")
    assert_rows(folder, printed(output))


@pytest.mark.parametrize(("name", "cause"), REFUSED.items())
def test_what_cannot_be_paired_gets_no_row(loops, name, cause):
    folder, _, log = loops[name]
    assert cause in log and "dawnwatch.Run" in log
    assert not folder.exists()


@pytest.mark.parametrize("name", ["compiled", "flat_images", "stream", "progressive"])
def test_the_weights_give_those_predictions_on_the_snapshot(loops, name):
    assert "PyTorch will score" not in assert_scored_alike(loops[name][0])


def test_models_that_are_trained_in_turn_each_keep_their_run(tmp_path):
    tables = printed(watch(tmp_path, *script("loops", "in_turn"))[0])
    for name, folder in zip("ab", sorted(tmp_path.glob("dawnwatch-runs/*")), strict=True):
        assert_rows(folder, {"": tables[name]})
        assert (folder / "DONE").exists()


def test_the_log_says_which_evaluation_the_table_follows(loops):
    log = loops["several_models_and_loaders"][2]
    assert "results.tsv follows the trained Net on 61 validation images, because the script calls" in log
    assert "results_ema.tsv follows the ema model (Net) on 61 validation images" in log


def test_a_named_evaluation_is_rebuilt_from_its_own_logits(loops):
    folder, output, _ = loops["several_models_and_loaders"]
    (folder / "results_ema.tsv").unlink()
    (folder / "eval_ema").rename(folder / "old")
    run("evaluator", "--model_dir", folder, "--eval_name=ema", "--python=/no/python")
    assert_rows(folder, printed(output))


def test_a_named_evaluation_is_exported_from_its_own_checkpoints(loops, tmp_path):
    folder = loops["several_models_and_loaders"][0]
    run("evaluator", "--mode=export", "--model_dir", folder, "--eval_name=ema", "--output", tmp_path / "ema")
    step = json.loads((tmp_path / "ema/config.json").read_text())["step"]
    saved = torch.load(folder / f"eval_ema.checkpoints/model.ckpt-{step}.pt")["state_dict"]
    exported = load_file(tmp_path / "ema/model.safetensors")
    assert exported and all(tensor.equal(saved[name]) for name, tensor in exported.items())


def test_what_is_wrong_with_a_validation_is_named(loops):
    assert "model.eval()" in loops["without_eval_or_no_grad"][2]
    assert "random transform" in loops["random_validation"][2]


def test_equal_sets_share_a_snapshot_and_each_size_has_its_own(loops):
    def snapshots(name):
        records = (json.loads(path.read_text()) for path in loops[name][0].glob("model.ckpt-*.pt.json"))
        return {record["validation_set"]["snapshot"] for record in records}

    assert len(snapshots("compiled")) == 1 and None not in snapshots("compiled")
    assert snapshots("compiled") == snapshots("shuffled_workers") == snapshots("teacher") < snapshots("progressive")
    assert len(snapshots("progressive")) == 2


@pytest.mark.parametrize(
    ("name", "cause"), [("adjusted_logits", "changes its model's outputs"), ("body_and_head", "--network FILE.py")]
)
def test_weights_that_would_not_give_the_row_are_not_scored(loops, name, cause):
    checkpoint = loops[name][0] / "model.ckpt-6.pt"
    assert cause in run("evaluator", "--checkpoint", checkpoint, status=1).stderr


def test_a_network_that_was_called_in_parts_is_scored_once_it_is_named(loops):
    folder = loops["body_and_head"][0]
    run("evaluator", "--model_dir", folder, "--eval_name=named", f"--network={SCRIPTS / 'common.py'}:Net")
    assert (folder / "results_named.tsv").read_text() == (folder / "results.tsv").read_text()
