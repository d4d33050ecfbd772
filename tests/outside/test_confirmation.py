"""A score is confirmed, or it has no row. PyTorch's own numbers are the truth, and the log's advice is followed."""

import json
import shlex
import shutil
import subprocess
import time
from dataclasses import replace

import pytest
import torch
from conftest import run, table
from safetensors.torch import save_file
from trained_runs import CLASSES, HALVES, Trainer, Way, command, evaluate, top1_by_epoch

TRAINER = Trainer()


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def data(workshop):
    return ["--data_dir", workshop.data(TRAINER.images)]


def expected(workshop, trainer):
    return {epoch: f"{top1:.2f}" for epoch, (top1, _) in enumerate(workshop.numbers(trainer), start=1)}


def assert_withheld(finished, folder, epochs=(1, 2, 3)):
    assert (finished.returncode, finished.stdout) == (3, ""), finished.stderr
    assert top1_by_epoch(folder / "results.tsv") == {}
    assert list(top1_by_epoch(folder / "results.unconfirmed.tsv")) == list(epochs)


def assert_confirmed(finished, folder, rows):
    assert finished.returncode == 0, finished.stderr
    assert top1_by_epoch(folder / "results.tsv") == rows
    assert finished.stdout == (folder / "results.tsv").read_text()
    assert not (folder / "results.unconfirmed.tsv").exists() and not list(folder.glob("*.kept-*"))


def with_advice(finished, *flags):
    """Runs the command again in a shell, with the flags that its log has given last."""
    line = next(line for line in reversed(finished.stderr.splitlines()) if ": --" in line)
    pasted = f"{shlex.join(command(*flags))} {line[line.rindex(': --') + 2 :]}"
    return subprocess.run(["bash", "-c", pasted], capture_output=True, text=True)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_assumption_reaches_no_output_until_its_flags_are_pasted(workshop, folder, data):
    workshop.save(TRAINER, folder, records=[])
    flags = [folder, *data, "--once", "--image_size=32"]
    finished = evaluate(*flags, "--target", "top1=1", "--stop_at_target")
    assert_withheld(finished, folder)
    assert not any((folder / name).exists() for name in ("export", "STOP", "report.html", "results.xlsx"))
    [report] = json.loads(run("evaluator", "--mode=report", folder, "--format=json").stdout)
    assert report["best"] is None and report["checkpoints"]["unconfirmed"] == 3

    assert_confirmed(with_advice(finished, *flags), folder, expected(workshop, TRAINER))
    assert (folder / "export/best").exists()


def test_other_flags_mend_the_rows_of_checkpoints_that_the_trainer_has_deleted(workshop, folder, data):
    trainer = Trainer(Way(crop=0.7, moments=HALVES))
    workshop.save(trainer, folder, records=[])
    assert_withheld(evaluate(folder, *data, "--once"), folder)
    for epoch in (1, 2):
        (folder / f"epoch_{epoch}.pt").unlink()
    assert_confirmed(evaluate(folder, *data, "--once", *trainer.way.flags()), folder, expected(workshop, trainer))


def test_a_contradiction_blames_the_flag_that_overrides_the_record(workshop, folder, data):
    workshop.save(TRAINER, folder, timm_way=TRAINER.way)
    flags = [folder, *data, "--once", "--image_size=32"]
    finished = evaluate(*flags, "--mean=0.9")
    assert_withheld(finished, folder)
    advice = finished.stderr.splitlines()[-2:]
    assert any("--mean" in line for line in advice) and not any("--image_size" in line for line in advice)
    assert_confirmed(evaluate(*flags), folder, expected(workshop, TRAINER))


def test_a_difference_on_purpose_needs_a_flag_that_says_so(workshop, folder, data):
    workshop.save(TRAINER, folder, timm_way=TRAINER.way)
    larger = Trainer(Way(size=48))
    assert_withheld(evaluate(folder, *data, "--once", "--image_size=48"), folder)
    assert evaluate(folder, *data, "--once", "--image_size=48", "--eval_name=large").returncode == 0
    assert top1_by_epoch(folder / "results_large.tsv") == expected(workshop, larger)
    finished = evaluate(folder, *data, "--once", "--tta=flip")
    assert finished.returncode == 0 and top1_by_epoch(folder / "results.tsv") != expected(workshop, TRAINER)


def test_one_checkpoint_follows_the_same_rule(workshop, folder, data):
    def top1(finished):
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.splitlines()[1].split("\t")[2]

    flags = ["--checkpoint", folder / "epoch_3.pt", *data, "--image_size=32"]
    workshop.save(TRAINER, folder, records=[])
    finished = evaluate(*flags, "--target", "top1=1")
    assert (finished.returncode, finished.stdout) == (3, "")
    assert top1(with_advice(finished, *flags)) == expected(workshop, TRAINER)[3]

    squashing = Trainer(Way(crop="squash", filter="opencv_linear"))
    workshop.save(squashing, folder)
    assert top1(evaluate(*flags)) == expected(workshop, squashing)[3]
    finished = evaluate(*flags, *Way(moments=HALVES).flags()[2:], "--network=resnet")
    assert (finished.returncode, finished.stdout) == (3, "") and "differs from the trainer's own" in finished.stderr


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize("crop", [0.7, 0.95, 1.0])
def test_one_accuracy_matches_nothing(workshop, folder, data, seed, crop):
    workshop.save(Trainer(Way(crop=crop), seed), folder, records=["val_acc"], epochs=[2])
    assert_withheld(evaluate(folder, *data, "--once", "--image_size=32"), folder, epochs=[3])


def test_an_accuracy_with_another_loss_matches_nothing(workshop, folder, data):
    losses = [1.16 * loss for _, loss in workshop.numbers(TRAINER)]
    workshop.save(TRAINER, folder, records=["val_acc"], val_loss=losses)
    finished = evaluate(folder, *data, "--once", "--image_size=32")
    assert_withheld(finished, folder)
    assert "reproduces" not in finished.stderr


def test_a_mean_over_classes_is_not_taken_for_the_top_1_of_another_preprocessing(workshop, folder):
    trainer = Trainer(Way(crop=1.0), images=tuple(index for index in range(300) if index < 50 or index % 7 == 0))
    chosen = list(trainer.images)
    labels = workshop.labels("val")[chosen]
    hits = [(logits[chosen].argmax(1) == labels).double() for logits in workshop.logits(0, trainer.way, False)]
    means = [sum(hit[labels == label].mean().item() for label in range(len(CLASSES))) / len(CLASSES) for hit in hits]
    assert abs(100 * means[2] - workshop.numbers(trainer)[2][0]) > 1
    workshop.save(trainer, folder, records=["val_loss"], val_acc=means)
    finished = evaluate(folder, "--data_dir", workshop.data(trainer.images), "--once", "--image_size=32")
    assert_confirmed(finished, folder, expected(workshop, trainer))


def test_a_distributed_samplers_padding_is_no_contradiction(workshop, folder):
    trainer = replace(TRAINER, images=TRAINER.images[:-3])
    samplers = [torch.utils.data.DistributedSampler(trainer.images, 4, rank, shuffle=False) for rank in range(4)]
    padded = replace(trainer, images=tuple(trainer.images[index] for sampler in samplers for index in sampler))
    assert expected(workshop, padded) != expected(workshop, trainer)
    workshop.save(padded, folder, timm_way=trainer.way)
    finished = evaluate(folder, "--data_dir", workshop.data(trainer.images), "--once")
    assert_confirmed(finished, folder, expected(workshop, trainer))


@pytest.mark.parametrize("sharing", [[], ["--shared"]], ids=["alone", "shared"])
def test_it_matches_again_as_checkpoints_arrive(workshop, folder, data, sharing):
    """The first has no numbers, and is deleted before the second shows how it was to be scored."""
    trainer = Trainer(Way(crop=1.0, moments=HALVES))
    workshop.save(trainer, folder, records=[], epochs=[0])
    flags = command(folder, *data, "--image_size=32", "--train_epochs=3", "--poll_interval=0.05", *sharing)
    with subprocess.Popen(flags, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as evaluator:
        try:
            wait_for((folder / "results.unconfirmed.tsv").exists)
            (folder / "epoch_1.pt").unlink()
            workshop.save(trainer, folder, epochs=[1, 2])
            output, log = evaluator.communicate(timeout=60)
        finally:
            evaluator.kill()
    finished = subprocess.CompletedProcess(flags, evaluator.returncode, output, log)
    assert_confirmed(finished, folder, expected(workshop, trainer))
    # The match is stored.
    (folder / "epoch_2.pt").unlink()
    assert "trying" not in evaluate(folder, *data, "--image_size=32", "--once").stderr


def test_a_row_that_was_right_by_chance_does_not_stand_in_the_way_of_the_remedy(workshop, folder, data):
    wrong = Way(moments=((0.9,) * 3, (0.2,) * 3))
    workshop.save(TRAINER, folder, records=[], epochs=[0])
    assert evaluate(folder, *data, "--once", *wrong.flags(), "--eval_name=probe").returncode == 0
    by_chance = top1_by_epoch(folder / "results_probe.tsv")
    accuracies = [float(by_chance[1]) / 100, *(top1 / 100 for top1, _ in workshop.numbers(TRAINER)[1:])]
    workshop.save(TRAINER, folder, records=[], epochs=[0], val_acc=accuracies)
    assert evaluate(folder, *data, "--once", *wrong.flags()).returncode == 0
    assert "--rescore" in evaluate(folder, *data, "--once", *TRAINER.way.flags()).stderr

    workshop.save(TRAINER, folder, records=[], epochs=[1, 2], val_acc=accuracies)
    assert evaluate(folder, *data, "--once", *wrong.flags()).returncode == 3
    for _ in range(2):
        finished = evaluate(folder, *data, "--once", *TRAINER.way.flags())
        assert_confirmed(finished, folder, expected(workshop, TRAINER) | by_chance)


def test_labels_in_another_order_show_themselves(workshop, folder):
    trainer = Trainer(labels=(3, 0, 4, 1, 5, 2), images=tuple(range(300)))
    workshop.save(trainer, folder, records=[])
    flags = [folder, "--data_dir", workshop.data(trainer.images), "--once", *trainer.way.flags()]
    finished = evaluate(*flags)
    assert_withheld(finished, folder)
    assert_confirmed(with_advice(finished, *flags), folder, expected(workshop, trainer))


def test_a_folder_that_nothing_calls_validation_needs_the_trainers_numbers_or_the_users_word(workshop, tmp_path):
    whole, part = workshop.data(tuple(range(300)), "photos"), workshop.data(TRAINER.images, "photos")
    for name, records in [("silent", []), ("reporting", ["val_acc", "val_loss"])]:
        folder = tmp_path / name
        workshop.save(TRAINER, folder, records)
        flags = [folder, "--once", *TRAINER.way.flags()]
        assert_withheld(evaluate(*flags, "--data_dir", whole), folder)
        finished = evaluate(*flags, "--data_dir", part)
        if not records:
            assert_withheld(finished, folder)
            finished = with_advice(finished, *flags, "--data_dir", part)
        assert_confirmed(finished, folder, expected(workshop, TRAINER))


def test_stored_rows_stay_and_new_ones_follow_the_rule(workshop, folder, data):
    """The first row is as release 2 stored it, on assumptions."""
    workshop.save(TRAINER, folder, records=[], epochs=[0])
    flags = [folder, *data, "--once", "--skip_export"]
    assert evaluate(*flags).returncode == 3
    path = folder / "eval/scores/1.json"
    stored = {key: value for key, value in json.loads(path.read_text()).items() if key not in ("unconfirmed", "check")}
    path.write_text(json.dumps(stored | {"status": "scored", "reason": None}))
    shutil.move(folder / "results.unconfirmed.tsv", folder / "results.tsv")
    [row] = table(folder / "results.tsv")

    workshop.save(TRAINER, folder, records=[], epochs=[1])
    finished = evaluate(*flags, "--save_predictions")
    assert finished.returncode == 3 and table(folder / "results.tsv") == [row]
    assert with_advice(finished, *flags).returncode == 0
    assert [row["epoch"] for row in table(folder / "results.tsv")] == ["1", "2"]


def test_one_checkpoint_of_hugging_faces_is_compared_with_the_accuracy_in_its_folder(workshop, tmp_path, data):
    checkpoint, (top1, _) = tmp_path / "checkpoint-30", workshop.numbers(TRAINER)[2]
    checkpoint.mkdir()
    save_file(workshop.weights(0, TRAINER.way.moments)[2], checkpoint / "model.safetensors")
    for logged, status in [(top1, 0), (top1 + 20, 3)]:
        state = {"global_step": 30, "epoch": 3.0, "log_history": [{"step": 30, "eval_accuracy": logged / 100}]}
        (checkpoint / "trainer_state.json").write_text(json.dumps(state))
        assert evaluate("--checkpoint", checkpoint, *data, *TRAINER.way.flags()).returncode == status


def test_the_data_is_checked_before_python_builds_the_network(workshop, folder, tmp_path):
    workshop.save(TRAINER, folder)
    finished = evaluate(folder, "--data_dir", tmp_path / "absent", "--network=timm:resnest14d", "--python=/no/python")
    assert finished.returncode == 1 and "absent" in finished.stderr and "/no/python" not in finished.stderr


@pytest.mark.parametrize("removes", [False, True])
def test_pasted_flags_confirm_no_score_of_a_run_that_has_been_replaced(workshop, folder, data, removes):
    workshop.save(TRAINER, folder, records=[])
    flags = [folder, *data, "--once", "--image_size=32"]
    finished = evaluate(*flags)
    for path in folder.glob("*.pt") if removes else []:
        path.unlink()
    again = replace(TRAINER, seed=1)
    workshop.save(again, folder, records=[], epochs=[0, 1] if removes else [0, 1, 2])
    finished = with_advice(finished, *flags)
    rows = {epoch: top1 for epoch, top1 in expected(workshop, again).items() if epoch < 3 or not removes}
    assert top1_by_epoch(folder / "results.tsv") == rows, finished.stderr
    assert [line.split("\t")[2] for line in finished.stdout.splitlines()[1:]] == list(rows.values())


def test_a_later_contradiction_withholds_checkpoints_that_the_trainer_did_not_validate(workshop, folder, data):
    workshop.save(TRAINER, folder, records=[], epochs=[0, 2])
    workshop.save(TRAINER, folder, epochs=[1])
    assert_withheld(evaluate(folder, *data, "--once", *Way(moments=((0.9,) * 3, (0.2,) * 3)).flags()), folder)
    assert_confirmed(evaluate(folder, *data, "--once", *TRAINER.way.flags()), folder, expected(workshop, TRAINER))
