"""What the trainers' own code records, in the cases that a plain training run does not meet."""

import argparse
import json
import os
import pickle
import shutil
import subprocess
import sys
import time

import lightning
import pytest
import timm
import torch
import transformers
from conftest import predict, run, table, worst_difference
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from measuring import binary
from PIL import Image
from torch.utils.tensorboard import SummaryWriter
from torch_side import AS_INPUTS, CROP, MOMENTS, RESNET, inputs, lively

NARROW = {"channels": (8, 8, 16, 16)}


def narrow_resnet(photos, name="resnet18", **options):
    torch.manual_seed(0)
    return lively(timm.create_model(name, num_classes=4, **NARROW, **options), inputs(photos))


def save_as_timm(folder, network, epochs=1, model_ema=None, **arguments):
    """With timm's own saver, and those of train.py's arguments that matter."""
    args = argparse.Namespace(**{"model": "resnet18", "img_size": 64, "epochs": epochs, **arguments})
    folder.mkdir(exist_ok=True)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    saver = timm.utils.CheckpointSaver(network, optimizer, args, model_ema, checkpoint_dir=str(folder))
    for epoch in range(epochs):
        saver.save_checkpoint(epoch)
    return folder / "last.pth.tar"


def score(folder, step):
    return json.loads((folder / f"eval/scores/{step}.json").read_text())


def is_plain(name):
    """Whether timm builds it from only what torchvision's ResNets have."""
    with torch.device("meta"):
        network = timm.create_model(name)
    usual = "ResNet Conv2d BatchNorm2d ReLU MaxPool2d Sequential BasicBlock Bottleneck Identity Flatten Linear"
    kinds = {type(module).__name__ for module in network.modules() if "AdaptiveAvgPool" not in type(module).__name__}
    has_plain_stem = isinstance(network.conv1, torch.nn.Conv2d) and isinstance(network.maxpool, torch.nn.MaxPool2d)
    return has_plain_stem and kinds <= {*usual.split(), "SelectAdaptivePool2d"}


def test_each_plain_resnet_gets_timms_own_defaults(tmp_path, photos):
    plain = [
        name for name in timm.list_models(module="resnet") if name.startswith(("resne", "wide")) and is_plain(name)
    ]
    tagged = [name for name in timm.list_models(module="resnet", include_tags=True) if name.split(".")[0] in plain]
    assert len(plain) > 10
    # Only the name decides the preprocessing, so one small network stands for them all.
    network = narrow_resnet(photos)
    for name in plain + tagged:
        checkpoint = save_as_timm(tmp_path, network, model=name, img_size=None)
        run("evaluator", "--mode=export", "--checkpoint", checkpoint, "--output", tmp_path / name)
        ours = json.loads((tmp_path / name / "config.json").read_text())["pretrained_cfg"]
        theirs = timm.data.resolve_data_config(pretrained_cfg=timm.get_pretrained_cfg(name).to_dict())
        assert {key: ours[key] for key in theirs} == json.loads(json.dumps(theirs)), name


@pytest.mark.parametrize(
    "arguments",
    [
        {"model": "resnetblur18"},
        {"model": "resnetaa50.a1h_in1k"},
        {"gp": "max"},
        {"model_kwargs": {"output_stride": 16}},
        {"model_kwargs": {"act_layer": "silu"}},
    ],
)
def test_a_timm_run_of_another_network_is_never_scored_as_a_plain_resnet(tmp_path, photos, arguments):
    save_as_timm(tmp_path, narrow_resnet(photos), **arguments)
    log = run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, "--python=/no/python", status=1).stderr
    assert f"timm:{arguments.get('model', 'resnet18')} has to be built in Python" in log


def test_python_builds_it_with_the_runs_arguments(tmp_path, photos):
    options = {"output_stride": 16, "act_layer": "silu"}
    network = narrow_resnet(photos, global_pool="max", **options)
    checkpoint = save_as_timm(tmp_path, network, gp="max", model_kwargs=NARROW | options)
    rows = predict(tmp_path, checkpoint, "--data_dir", photos)
    assert worst_difference(rows, network(inputs(photos, 64, 0.95, "bicubic"))) < 1e-3


@pytest.mark.parametrize("class_map", ["", "map.txt", "map.pkl"])
def test_classes_and_split_are_those_of_timms_reader(tmp_path, photos, class_map):
    for number, name in enumerate(["c10", "Dog", "c2", "ant"]):
        shutil.copytree(photos / f"val/{number}", tmp_path / "data/holdout" / name)
    shutil.copytree(photos / "val", tmp_path / "data/val")
    (tmp_path / "data/holdout/b-empty").mkdir()
    (tmp_path / "map.txt").write_text("c2\nunseen\nDog\nc10\n")
    (tmp_path / "map.pkl").write_bytes(pickle.dumps({"Dog": 0, "ant": 3, "c2": 1}))
    arguments = {"data_dir": "data", "val_split": "holdout", "class_map": class_map}
    checkpoint = save_as_timm(tmp_path / "run", narrow_resnet(photos), **arguments)
    theirs = timm.data.create_dataset(
        "", str(tmp_path / "data"), split="holdout", class_map=class_map and str(tmp_path / class_map)
    )
    expected = {os.path.relpath(path, theirs.reader.root): label for path, label in theirs.reader.samples}
    assert {row["image"]: int(row["label"]) for row in predict(tmp_path, checkpoint)} == expected


def test_spare_outputs_need_the_data_that_was_trained_on(tmp_path, photos):
    network = timm.create_model("resnet18", **NARROW)
    run("evaluator", "--checkpoint", save_as_timm(tmp_path, network, data_dir=str(photos)))
    log = run("evaluator", "--checkpoint", tmp_path / "last.pth.tar", "--data_dir", photos, status=1).stderr
    assert "it has 1000 classes" in log


def as_release_1_stored_them(folder):
    for path in folder.glob("eval/scores/*.json"):
        stored = json.loads(path.read_text())
        path.write_text(json.dumps({key: stored[key] for key in stored.keys() - {"basis", "conditions", "ends_run"}}))


def test_rows_that_ignored_the_record_are_refused_and_right_ones_stay(tmp_path, photos):
    network = narrow_resnet(photos)
    for name in ("wrong", "right"):
        save_as_timm(tmp_path / name, network, epochs=2)
    wrong = ["--model_dir", tmp_path / "wrong", "--data_dir", photos]
    right = ["--model_dir", tmp_path / "right", "--data_dir", photos]
    right += ["--image_size=64", "--crop_pct=0.95", "--interpolation=bicubic"]
    # Release 1 assumed these.
    run("evaluator", *wrong, "--ignore_saved_preprocessing", "--image_size=224", *CROP, *MOMENTS)
    run("evaluator", *right)
    for name in ("wrong", "right"):
        as_release_1_stored_them(tmp_path / name)

    assert "--rescore" in run("evaluator", *right, "--mean=0.1", status=1).stderr
    assert "set aside" not in run("evaluator", *right).stderr
    assert "basis" not in score(tmp_path / "right", 2)
    rows = table(tmp_path / "wrong/results.tsv")
    assert "--rescore" in run("evaluator", *wrong, status=1).stderr
    assert table(tmp_path / "wrong/results.tsv") == rows
    assert "set aside" in run("evaluator", *wrong, "--rescore").stderr
    assert score(tmp_path / "wrong", 2)["loss"] == score(tmp_path / "right", 2)["loss"]
    assert len(list(tmp_path.glob("wrong/eval.kept-*/scores/*.json"))) == 2

    # The same method, but a row under another epoch than the run records.
    misplaced = tmp_path / "right/eval/scores/2.json"
    misplaced.write_text(json.dumps(json.loads(misplaced.read_text()) | {"epoch": 1.5}))
    assert "not those that the run records" in run("evaluator", *right, status=1).stderr
    assert "set aside" in run("evaluator", *right, "--rescore").stderr
    assert [row["epoch"] for row in table(tmp_path / "right/results.tsv")] == ["1", "2"]


class Module(lightning.LightningModule):
    """It pickles its network among its hyperparameters too, as Lightning does unless told otherwise."""

    def __init__(self, network, image_size=64):
        super().__init__()
        self.save_hyperparameters()
        self.network = network.requires_grad_().train()

    def training_step(self, batch):
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05)


def fit(folder, photos, *callbacks):
    """Two epochs of four steps."""
    module = Module(narrow_resnet(photos))
    images = torch.utils.data.TensorDataset(inputs(photos), torch.arange(8) // 2)
    options = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(default_root_dir=folder, max_epochs=2, callbacks=list(callbacks), **options)
    trainer.fit(module, torch.utils.data.DataLoader(images, batch_size=2))
    return module.network.eval().requires_grad_(False)


@pytest.mark.filterwarnings("ignore")
def test_lightnings_checkpoints_within_an_epoch_get_its_fraction(tmp_path, photos):
    fit(tmp_path, photos, ModelCheckpoint(every_n_train_steps=3, save_top_k=-1, filename="net-{epoch}"))
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, "--once", RESNET, *CROP, *MOMENTS)
    assert [row["epoch"] for row in table(tmp_path / "results.tsv")] == ["0.75", "1.5"]


@pytest.mark.filterwarnings("ignore")
def test_lightnings_validated_average_is_the_one_scored(tmp_path, photos):
    # The callback leaves the average in the module when training ends.
    average = fit(tmp_path, photos, WeightAveraging(), ModelCheckpoint(filename="net"))
    flags = [tmp_path / "checkpoints/net.ckpt", "--data_dir", photos, RESNET, *CROP, *MOMENTS]
    assert worst_difference(predict(tmp_path, *flags), average(inputs(photos))) < 1e-3
    assert worst_difference(predict(tmp_path, *flags, "--weights=raw"), average(inputs(photos))) > 1e-2


def test_hugging_faces_loaders_turn_a_photograph_upright(tmp_path, photos):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], num_labels=4)
    network = lively(transformers.ResNetForImageClassification(config), inputs(photos))
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 64})
    for part in (network, processor):
        part.save_pretrained(tmp_path / "model")
    turned = Image.Exif()
    turned[0x0112] = 6
    for path in shutil.copytree(photos, tmp_path / "data").glob("val/*/*"):
        Image.open(path).save(path, exif=turned)
    images = [transformers.image_utils.load_image(str(path)) for path in sorted(tmp_path.glob("data/val/*/*"))]
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path / "model", backend="pil")
    expected = network(processor(images, return_tensors="pt").pixel_values).logits
    assert worst_difference(predict(tmp_path, tmp_path / "model", "--data_dir", tmp_path / "data"), expected) < 1e-2


def test_a_command_gets_each_checkpoints_own_epoch(tmp_path):
    for folder, epoch in [("checkpoint-30", 3), ("checkpoint-40", 4), (".", 4)]:
        (tmp_path / folder).mkdir(exist_ok=True)
        state = transformers.TrainerState(epoch=epoch, global_step=10 * epoch, max_steps=40)
        state.save_to_json(tmp_path / folder / "trainer_state.json")
    command = """sh -c 'echo {\\"images\\": 1, \\"top1_correct\\": 1, \\"top5_correct\\": 1}'"""
    run("evaluator", "--model_dir", tmp_path, "--eval_command", command, "--image_size=224")
    assert [row["epoch"] for row in table(tmp_path / "results.tsv")] == ["3", "4"]


@pytest.mark.parametrize("is_copy", [False, True])
def test_events_of_another_numbering_or_a_later_evaluation_give_no_hours(tmp_path, photos, is_copy):
    start = time.time() - 86400
    (tmp_path / "START").write_text(str(start))
    with SummaryWriter(tmp_path / "runs/a") as writer:
        for epoch in range(1, 7):
            writer.add_scalar("by_epoch", 1.0, epoch, walltime=start + 3600 * epoch)
            if epoch > 1:
                writer.add_scalar("by_step", 1.0, 5 * epoch, walltime=start + 3600 * epoch)
    with SummaryWriter(tmp_path / "runs/b", filename_suffix="later") as writer:
        writer.add_scalar("by_step", 1.0, 30, walltime=start + 36000)
    for name, hours in [("model.ckpt-5.pt", 1), ("model.ckpt-30.pt", 6), ("START", 0)]:
        if hours:
            torch.save(narrow_resnet(photos).state_dict(), tmp_path / name)
        if not is_copy:
            os.utime(tmp_path / name, (start + 3600 * hours,) * 2)
    run("evaluator", "--model_dir", tmp_path, "--data_dir", photos, "--steps_per_epoch=5", "--once", *AS_INPUTS, RESNET)
    assert [row["hours"] for row in table(tmp_path / "results.tsv")] == ["" if is_copy else "1.000000", "6.000000"]


def test_a_file_that_is_overwritten_in_place_gives_a_row_for_each_content(tmp_path, photos):
    """The evaluator cannot score anything meanwhile, since its table of slices is a pipe that is not written yet."""
    network, expected = narrow_resnet(photos), []
    os.mkfifo(tmp_path / "slices.csv")
    (tmp_path / "run").mkdir()
    flags = ["--model_dir", tmp_path / "run", "--data_dir", photos, *AS_INPUTS, RESNET, "--train_epochs=3"]
    flags += ["--slices", tmp_path / "slices.csv", "--eval_timeout=60"]
    with subprocess.Popen([binary("evaluator"), *flags]) as evaluator:
        try:
            for epoch in range(3):
                network.fc.bias[epoch] += 1
                torch.save({"epoch": epoch, "model": network.state_dict()}, tmp_path / "run/checkpoint.pth")
                expected.append(torch.nn.functional.cross_entropy(network(inputs(photos)), torch.arange(8) // 2).item())
                deadline = time.time() + 60
                while not list(tmp_path.glob(f"run/_dawnwatch/held/{epoch + 1}-*")):
                    assert time.time() < deadline
                    time.sleep(0.02)
            (tmp_path / "slices.csv").write_text("image,side\n0/0.png,left\n")
            assert evaluator.wait(60) == 0
        finally:
            evaluator.kill()
    assert [score(tmp_path / "run", step)["loss"] for step in (1, 2, 3)] == pytest.approx(expected, abs=1e-3)


def test_hours_count_from_a_script_that_ends_while_the_images_are_loaded(tmp_path, photos):
    """The checkpoint is the ImageNet example's, and the loading waits at a table of slices that is a pipe."""
    os.mkfifo(tmp_path / "slices.csv")
    folder = tmp_path / "run"
    folder.mkdir()
    (folder / "main.py").write_text("input()")
    flags = ["--model_dir", folder, "--data_dir", photos, "--once", "--slices", tmp_path / "slices.csv"]
    began = time.time()
    with subprocess.Popen([sys.executable, "main.py"], cwd=folder, stdin=subprocess.PIPE) as script:
        record = {"arch": "resnet18", "epoch": 1, "best_acc1": 25.0, "state_dict": narrow_resnet(photos).state_dict()}
        torch.save(record, folder / "checkpoint.pth.tar")
        os.utime(folder / "checkpoint.pth.tar", (began + 36,) * 2)
        with subprocess.Popen([binary("evaluator"), *flags]) as evaluator, open(tmp_path / "slices.csv", "w") as slices:
            script.communicate(b"\n")
            slices.write("image,side\n0/0.png,left\n")
    assert evaluator.returncode == 0
    assert 3600 * float(table(folder / "results.tsv")[0]["hours"]) == pytest.approx(36, abs=5)
