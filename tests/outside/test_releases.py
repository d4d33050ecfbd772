"""The two promises to the users of a release, tested on directories that each release wrote.

1. A program written against a release (its flags, exit statuses and output files) keeps working, but for what
   CHANGELOG.md lists.
2. A model directory that a release wrote opens, whole, in every later release.

Each test works on a copy of an archive, in which no file is edited. An archive's runs name their data by an
absolute path, so a copy is given its own data with --data_dir, as a user would do after moving a run.
"""

import http.server
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from conftest import advised_flags, table, unpacked
from measuring import binary

# The evaluations that `commands_that_change_no_row` opens, in its order: each one's scores and its table.
EVALUATIONS = {
    "finished": ("finished/eval/scores", "finished/results.tsv"),
    "flip": ("finished/eval_flip/scores", "finished/results_flip.tsv"),
    "pytorch": ("pytorch/eval/scores", "pytorch/results.tsv"),
    "onnx": ("onnx/eval/scores", "onnx/results.tsv"),
    "described": ("described/eval/scores", "described/results.tsv"),
    "loop": ("loop/eval/scores", "loop/results.tsv"),
}
# Each archive, and the evaluations that it has.
RELEASES = {"release-1": list(EVALUATIONS)[:4], "release-2": list(EVALUATIONS)}
EVERY_EVALUATION = [(name, evaluation) for name, evaluations in RELEASES.items() for evaluation in evaluations]
# The evaluations whose released commands leave something to be assumed.
ASSUMING = {"pytorch", "onnx"}
# What the evaluator logs when it has scored a checkpoint.
SCORING_LINE = re.compile(r"\(step (\d+), \d+ px\): top-1")
# A copied checkpoint has another file version, and a migrated score may have another format version.
FIELDS_THAT_MAY_CHANGE = {"file_version", "format_version"}
# Files that the evaluator may write afresh whenever it starts. Scores are compared field by field.
REWRITTEN = ["*.html", "*.xlsx", ".*.lock", "scores/*.json"]


@pytest.fixture(scope="module")
def archives(tmp_path_factory):
    """Never written to."""
    return {name: unpacked(name, tmp_path_factory) for name in RELEASES}


@pytest.fixture(params=RELEASES)
def name(request):
    return request.param


@pytest.fixture
def archive(archives, name):
    return archives[name]


@pytest.fixture
def release(archive):
    return json.loads((archive / "release.json").read_text())


@pytest.fixture
def commands(release, name):
    """The command that opens each of the release's evaluations."""
    lines = zip(RELEASES[name], release["commands_that_change_no_row"], strict=True)
    return {evaluation: [*shlex.split(line), "--data_dir", "data"] for evaluation, line in lines}


@pytest.fixture
def copy(archive, tmp_path):
    """Keeps the modification times, which give other trainers' checkpoints their hours."""
    folder = shutil.copytree(archive, tmp_path / archive.name)
    yield folder
    shutil.rmtree(folder)


def execute(command, folder):
    program, *flags = command
    environment = os.environ | {"DAWNWATCH_CACHE": str(folder / "cache"), "RUST_LOG": "info"}
    return subprocess.run(
        [binary(program).resolve(), *flags], cwd=folder, env=environment, capture_output=True, text=True, timeout=120
    )


def succeed(command, folder):
    finished = execute(command, folder)
    assert finished.returncode == 0, finished.stderr
    return finished


def steps_scored(finished):
    return [int(step) for step in SCORING_LINE.findall(finished.stderr)]


def assert_contains(new, old, place):
    """`new` has everything that `old` has, and perhaps more keys."""
    if isinstance(old, dict):
        assert isinstance(new, dict), place
        for key, value in old.items():
            assert key in new, f"{place} has lost {key}"
            assert_contains(new[key], value, f"{place}.{key}")
    elif isinstance(old, list):
        assert isinstance(new, list) and len(new) == len(old), place
        for index, value in enumerate(old):
            assert_contains(new[index], value, f"{place}[{index}]")
    else:
        assert new == old, place


def assert_score_stays(archive, copy, name):
    old = json.loads((archive / name).read_text())
    for field in FIELDS_THAT_MAY_CHANGE:
        del old[field]
    assert_contains(json.loads((copy / name).read_text()), old, str(name))


def moved(name, copy):
    """An evaluator moves the pictures of the mistakes to the run's private folder."""
    if name.name != "mistakes.json" or (copy / name).exists():
        return name
    return name.parents[1] / f"_dawnwatch/mistakes{name.parent.name.removeprefix('eval')}.json"


def assert_nothing_changed(archive, copy):
    """Tables, predictions, exports and checkpoints stay byte for byte, and scores keep every field."""
    for path in archive.rglob("*"):
        name = path.relative_to(archive)
        if name.match("scores/*.json"):
            assert_score_stays(archive, copy, name)
        if path.is_file() and not any(name.match(pattern) for pattern in REWRITTEN):
            is_same = (copy / moved(name, copy)).read_bytes() == path.read_bytes()
            assert is_same, f"{name} has changed"
    assert not list(copy.rglob("*.kept-*")), "a file of the release was set aside as someone else's"


@pytest.mark.parametrize(("name", "evaluation"), EVERY_EVALUATION)
def test_opening_a_directory_changes_no_row_and_scores_nothing(archive, copy, commands, evaluation):
    _, results = EVALUATIONS[evaluation]
    # The second start reads whatever the first has migrated.
    for _ in range(2):
        finished = succeed(commands[evaluation], copy)
        assert steps_scored(finished) == []
        assert finished.stdout == (archive / results).read_text()
        assert_nothing_changed(archive, copy)


def test_old_rows_have_empty_metrics_until_they_are_scored_again(copy, commands):
    succeed(commands["finished"], copy)
    rows, old = table(copy / "finished/results.tsv"), table(copy / "finished/metrics.tsv")
    assert [float(it["top1"]) for it in old] == pytest.approx([float(it["top1Accuracy"]) for it in rows], abs=0.006)
    assert {(it["f1_macro"], it["auroc"], it["ece"]) for it in old} == {("", "", "")}
    succeed([*commands["finished"], "--rescore"], copy)
    new = table(copy / "finished/metrics.tsv")
    assert [it["top1"] for it in new] == [it["top1"] for it in old]
    assert new[-1]["f1_macro"] and new[-1]["auroc"] and new[-1]["ece"]


def test_pictures_and_paths_move_to_the_private_folder(archive, copy, commands):
    succeed(commands["finished"], copy)
    run = copy / "finished"
    for page in ("report.html", "report_flip.html", "results.xlsx", "results_flip.xlsx"):
        assert (run / "_dawnwatch/earlier" / page).read_bytes() == (archive / "finished" / page).read_bytes()
    with_pictures = [path for path in run.rglob("*.*") if path.is_file() and b"/9j/4AAQ" in path.read_bytes()]
    assert {path.relative_to(run).parts[0] for path in with_pictures} == {"_dawnwatch"}
    assert run / "_dawnwatch/mistakes.html" in with_pictures


def test_the_data_is_looked_for_where_run_json_says(archive, copy, release):
    recorded = json.loads((copy / "finished/run.json").read_text())["config"]["data"]["source"]["path"]
    finished = execute(shlex.split(release["commands_that_change_no_row"][0]), copy)
    # The data is there only on a machine where someone has unpacked the archive in its first place.
    assert finished.returncode == (0 if Path(recorded).exists() else 1), finished.stderr
    assert recorded in finished.stderr
    assert_nothing_changed(archive, copy)


@pytest.mark.parametrize(
    ("evaluation", "change"),
    [
        ("finished", "--image_size 20"),
        ("finished", "--tta flip"),
        ("finished", "--phase_boundary next"),
        ("flip", "--image_size 16"),
        ("flip", "--tta none"),
        ("flip", "--data_dir other"),
        ("pytorch", "--image_size 40"),
        ("pytorch", "--crop_pct 0.8"),
        ("pytorch", "--interpolation bilinear"),
        ("pytorch", "--mean 0.5"),
        ("pytorch", "--steps_per_epoch 3"),
        ("pytorch", "--tta flip"),
        ("pytorch", "--data_dir other"),
        ("onnx", "--crop_pct 0.9"),
        ("onnx", "--data_dir other"),
    ],
)
def test_other_conditions_are_refused(archive, copy, commands, evaluation, change):
    shutil.copytree(copy / "data", copy / "other")
    (copy / "other/val/red/0.png").unlink()

    def assert_refused():
        finished = execute([*commands[evaluation], *change.split()], copy)
        assert finished.returncode == 1, finished.stderr
        assert "--eval_name" in finished.stderr

    assert_refused()
    # Also after a start that may have migrated the scores.
    succeed(commands[evaluation], copy)
    assert_refused()
    assert_nothing_changed(archive, copy)


@pytest.mark.parametrize(("name", "evaluation"), EVERY_EVALUATION)
def test_a_removed_score_is_scored_again_into_the_same_table(archive, copy, commands, evaluation):
    scores, results = EVALUATIONS[evaluation]
    first, last = sorted(int(path.stem) for path in (copy / scores).iterdir())
    (copy / scores / f"{last}.json").unlink()
    command = commands[evaluation]
    finished = execute(command, copy)
    assert steps_scored(finished) == [last]
    assert finished.returncode == (3 if evaluation in ASSUMING else 0), finished.stderr
    if evaluation in ASSUMING:
        # The stored row stays, and the new one waits for the upgrade step.
        old_row, new_row = table(archive / results)
        assert table(copy / results) == [old_row] and finished.stdout == (copy / results).read_text()
        assert table(copy / evaluation / "results.unconfirmed.tsv") == [new_row]
        command = [*command, *advised_flags(finished.stderr)]
        succeed(command, copy)
        assert not (copy / evaluation / "results.unconfirmed.tsv").exists()
    assert (copy / results).read_bytes() == (archive / results).read_bytes()
    assert_score_stays(archive, copy, f"{scores}/{first}.json")

    old = json.loads((archive / scores / f"{last}.json").read_text())
    new = json.loads((copy / scores / f"{last}.json").read_text())
    assert new.keys() >= old.keys()
    for field in ("status", "run_id", "weights", "data", "image_size", "per_class", "confusions", "slices"):
        assert_contains(new[field], old[field], field)
    assert new["loss"] == pytest.approx(old["loss"], rel=1e-4)
    # A table of old and new scores opens too.
    assert steps_scored(succeed(command, copy)) == []
    # A flag may be left out again, unless it gave another value than is assumed now, as release 1's crop is.
    released = execute(commands[evaluation], copy)
    has_other_crop = (archive.name, evaluation) == ("release-1", "onnx")
    assert (released.returncode, steps_scored(released)) == (1 if has_other_crop else 0, []), released.stderr
    assert (copy / results).read_bytes() == (archive / results).read_bytes()


def test_the_interrupted_run_resumes_and_keeps_its_row(archive, copy, release):
    run = copy / "interrupted"
    assert "resuming from step 6" in succeed(shlex.split(release["resume"]), copy).stderr
    assert (run / "DONE").read_text().strip() == "240"
    for name in ("START", "model.ckpt-6.safetensors"):
        assert (run / name).read_bytes() == (archive / "interrupted" / name).read_bytes()

    finished = succeed(["evaluator", "--model_dir", "interrupted", "--data_dir", "data"], copy)
    assert steps_scored(finished) == [120, 240]
    assert (run / "results.tsv").read_bytes().startswith((archive / "interrupted/results.tsv").read_bytes())
    assert [row["epoch"] for row in table(run / "results.tsv")] == ["1", "20", "40"]
    assert_score_stays(archive, copy, "interrupted/eval/scores/6.json")
    assert not list(run.rglob("*.kept-*"))


@pytest.mark.parametrize("name", ["release-2"])
def test_the_manuals_python_loop_resumes_its_run(archive, copy, release):
    script = [sys.executable, *release["python"]["command"].split()]
    finished = subprocess.run(script, cwd=copy, capture_output=True, text=True, timeout=300)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.splitlines()[-1] == release["python"]["prints"]
    assert steps_scored(finished) == [3]
    assert (copy / "loop/results.tsv").read_bytes().startswith((archive / "loop/results.tsv").read_bytes())
    for step in (1, 2):
        assert_score_stays(archive, copy, f"loop/eval/scores/{step}.json")
    assert not list(copy.rglob("*.kept-*"))


def test_the_json_report_has_everything_that_it_had(copy, release, commands):
    paths = [run["path"] for run in release["report"]]
    report = ["evaluator", "--mode", "report", *paths, "--format", "json"]
    assert_contains(json.loads(succeed(report, copy).stdout), release["report"], "report")
    # Also after starts that may have migrated the scores.
    for command in commands.values():
        succeed(command, copy)
    assert_contains(json.loads(succeed(report, copy).stdout), release["report"], "report")


# In each mode, a command that ends soon after its flags are parsed: on a file called `absent`, or with a listing.
SHORT_COMMANDS = {
    "train": "trainer --mode train --classes absent",
    "train_and_eval": "trainer --mode train_and_eval --classes absent",
    "eval": "evaluator --mode eval --classes absent --once --model_dir absent",
    "report": "evaluator --mode report absent",
    "export": "evaluator --mode export --model_dir absent",
    "benchmark": "trainer --mode benchmark --list --benchmark_methods fashion_mnist_inference_cpu",
}
# Flags that the releases' help listed, and that CHANGELOG.md lists as gone.
DELETED_FLAGS = {"--batch_size"}
# Flags that the manual or the help names in passing, and the modes that take them.
UNLISTED_FLAGS = {"--nonesterov": ["train", "train_and_eval", "benchmark"], "--noskip_eval": ["benchmark"]}
# These work in every mode.
TPU_SCRIPT_FLAGS = """
    --use_tpu --transpose_input --skip_host_call --use_cache --use_async_checkpointing --tpu --tpu_name --tpu_zone
    --gcp_project --master --num_cores --data_format --num_parallel_calls --steps_per_eval --profile_every_n_steps
    --export_dir --data_dir --data_dir_small --model_dir --use_fast_lr --resnet_depth --train_steps --train_batch_size
    --eval_batch_size --num_train_images --num_eval_images --num_label_classes --eval_timeout --iterations_per_loop
    --precision --base_learning_rate --momentum --weight_decay --label_smoothing --log_step_count_steps
"""
SWITCHES = """
    --ignore_saved_preprocessing --latest_only --list --nesterov --nonesterov --noskip_eval --once --save_predictions
    --rescore --shared --skip_bad_images --skip_export --skip_host_call --transpose_input --use_async_checkpointing
    --use_cache --use_fast_lr --use_synthetic_data --use_tpu
"""
PATH_FLAGS = """
    --baseline --checkpoint --classes --data_dir --data_dir_small --eval_command --export_dir --init_checkpoint
    --model_dir --output --output_dir --python --slices
"""
# What follows a flag: its value, and any flag that it requires. Any other flag takes the number 2.
ARGUMENTS = {
    **dict.fromkeys(SWITCHES.split(), ""),
    **dict.fromkeys(PATH_FLAGS.split(), "absent"),
    "--augmentation": "shift_flip",
    "--batch_norm_decay": "0.9",
    "--benchmark_methods": "fashion_mnist_inference_cpu",
    "--benchmark_name": "mine",
    "--best_metric": "loss",
    "--catalogue": "empty.toml",
    "--checkpoint_pattern": "net_(?<step>[0-9]+)",
    "--claim_secs": "2 --shared",
    "--clock": "train",
    "--config": "empty.toml",
    "--crop_pct": "0.9",
    "--dataset": "cifar10 --dataset_mirror {mirror}",
    "--dataset_mirror": "{mirror} --dataset cifar10",
    "--device": "cpu",
    "--distribution_strategy": "off",
    "--dtype": "fp32",
    "--engine": "pytorch",
    "--eval_name": "other",
    "--execution_mode": "accuracy",
    "--format": "{format}",
    "--image_size": "32",
    "--interpolation": "bicubic",
    "--kernels": "stock",
    "--label_smoothing": "0.1",
    "--lr_schedule": "cosine",
    "--max_regression": "5% --baseline absent",
    "--max_top_1": "0.99 --execution_mode accuracy",
    "--mean": "0.5,0.5,0.5",
    "--min_top_1": "0.1 --execution_mode accuracy",
    "--min_top_5": "0.1 --execution_mode accuracy",
    "--mode": "{mode}",
    "--model": "resnet20",
    "--momentum": "0.9",
    "--network": "timm:resnet18",
    "--num_gpus": "0",
    "--optimizer": "muon",
    "--phase_boundary": "next",
    "--phases": "0:16,1:24",
    "--precision": "fp32",
    "--prune_unscored": "--keep_checkpoint_max 2",
    "--quantize": "int8",
    "--recipe": "demo",
    "--resnet_depth": "50",
    "--root_data_dir": ".",
    "--skip_eval": "--execution_mode performance",
    "--start_delay_secs": "0",
    "--std": "0.2,0.2,0.2",
    "--stop_at_target": "--target top1=90",
    "--target": "top1=90",
    "--task": "cifar10",
    "--tta": "flip",
    "--val_split": "0.2",
    "--watch": "poll",
    "--weights": "ema",
}


@pytest.fixture(scope="module")
def mirror():
    """A server with no files, so that --dataset can reach no other."""
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def refusal(mode, flag, folder, mirror):
    """What the mode says against the flag, or None if it gets past parsing and on to its work."""
    command = SHORT_COMMANDS[mode]
    # These two flags cannot be given together with the command's last one.
    if flag == "--checkpoint":
        command = command.removesuffix(" --model_dir absent")
    if flag == "--benchmark_name":
        command = command.removesuffix(" --benchmark_methods fashion_mnist_inference_cpu")
    output_format = "onnx" if mode == "export" else "json"
    arguments = ARGUMENTS.get(flag, "2").format(mode=mode, mirror=mirror, format=output_format)
    if flag == "--quantize" and mode == "benchmark":
        arguments += " --execution_mode tflite_accuracy"
    finished = execute([*command.split(), flag, *arguments.split()], folder)
    if mode == "benchmark":
        has_begun = finished.returncode == 0 and "fashion_mnist_inference_cpu" in finished.stdout
    else:
        has_begun = finished.returncode == 1 and "absent" in finished.stderr
    return None if has_begun else f"status {finished.returncode}: {finished.stderr}"


def listed_flags(archives, mode):
    """Those that the mode's help has listed in any release."""
    of_releases = [json.loads((archive / "release.json").read_text())["flags"] for archive in archives.values()]
    assert all(flags.keys() == SHORT_COMMANDS.keys() for flags in of_releases)
    return {flag for flags in of_releases for flag in flags[mode]} - DELETED_FLAGS


@pytest.mark.parametrize("mode", SHORT_COMMANDS)
def test_each_mode_accepts_its_released_flags_and_the_tpu_scripts(archives, tmp_path, mirror, mode):
    (tmp_path / "empty.toml").touch()
    flags = listed_flags(archives, mode).union(TPU_SCRIPT_FLAGS.split())
    flags |= {flag for flag, modes in UNLISTED_FLAGS.items() if mode in modes}
    # These two end the command before the rest is parsed, and have the next test.
    flags -= {"--help", "--version"}
    refusals = {flag: refusal(mode, flag, tmp_path, mirror) for flag in sorted(flags)}
    refused = [f"{flag}: {message}" for flag, message in refusals.items() if message]
    assert not refused, "".join(refused)
    assert refusal(mode, "--invented_flag", tmp_path, mirror).startswith("status 2")
    if mode == "benchmark":
        # To ignore a target would let a benchmark pass unchecked.
        for flag in ("--target", "--stop_at_target"):
            message = refusal(mode, flag, tmp_path, mirror)
            assert message.startswith("status 2") and "--min_top_1" in message


@pytest.mark.parametrize("mode", SHORT_COMMANDS)
def test_help_lists_the_released_flags(archives, tmp_path, mode):
    for program in ("trainer", "evaluator"):
        listed = re.findall(r"--\w+", succeed([program, "--mode", mode, "--help"], tmp_path).stdout)
        assert listed_flags(archives, mode) - set(listed) == set()
        assert succeed([program, "--mode", mode, "--version"], tmp_path).stdout.startswith(f"{program} ")
