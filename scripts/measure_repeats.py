"""Measures the work that later checkpoints are spared, and the memory that describing a large network takes."""

import argparse
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from pathlib import Path

from measuring import PREPROCESSING, ROOT, Background, binary, link_images, run
from PIL import Image

CHECKPOINTS = 4
FINE_TUNES = {
    "resnet50": {"the head": "fc", "the last stage": "layer4,fc"},
    "vit_small_patch16_224": {"the head": "head", "the last stage": "blocks.9,blocks.10,blocks.11,norm,head"},
}
LARGE = "vit_large_patch16_224"
# Each of these is a process of its own, so that this one stays small: a child's peak includes its parent's size.
BUILD = "import sys, timm, torch\ndef build(): return timm.create_model({name!r}, num_classes=10, **{options})\n"
SAVE = """
network = build()
for epoch in range(1, int(sys.argv[3]) + 1):
    for name, weight in network.named_parameters():
        if name.startswith(tuple(sys.argv[2].split(","))):
            weight.data += 1e-3 * torch.randn_like(weight)
    torch.save(network.state_dict(), f"{sys.argv[1]}/epoch-{epoch}.pt")
"""
TRAIN = """
import contextlib, dawnwatch, resource, time
from torchvision import transforms
network = build()
transform = transforms.Compose([transforms.Resize((224, 224)), transforms.ToTensor()])
watched = dawnwatch.Run(sys.argv[1], network, val_dir=sys.argv[2], transform=transform) if sys.argv[3:] else None
began = time.perf_counter()
with watched or contextlib.nullcontext():
    entering = time.perf_counter() - began
    with torch.no_grad():
        network(torch.zeros(1, 3, 224, 224))
    watched.save(1) if watched else torch.save(network.state_dict(), sys.argv[1] + ".pt")
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, entering)
"""


def distinct_files(source: Path, folder: Path, count: int) -> Path:
    """Equal files would be prepared only once, so each gets its number after its end."""
    for number, link in enumerate(list(link_images(source, folder, count).glob("*/*"))):
        content = link.read_bytes()
        link.unlink()
        link.write_bytes(content + str(number).encode())
    return folder


def distinct_pixels(source: Path, folder: Path, count: int) -> Path:
    """Equal batches would go through the frozen layers only once, so each image is cropped a little differently."""
    for number, link in enumerate(sorted(link_images(source, folder, count).glob("*/*"))):
        image = Image.open(link).convert("RGB")
        link.unlink()
        image.crop((number % 31, number // 31, image.width, image.height)).save(link, quality=90)
    return folder


def prepare(folder: Path, name: str, trained: str, checkpoints: int, **options: int) -> list[object]:
    """Writes a run in which only the `trained` tensors change. Returns the command that scores it."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    code = folder.with_name("network.py")
    code.write_text(BUILD.format(name=name, options=options))
    # The labels are arbitrary, so another order of them may score better by chance.
    classes = folder.with_name("classes.txt")
    classes.write_text("\n".join(map(str, range(10))))
    run([sys.executable, "-c", code.read_text() + SAVE, folder, trained, checkpoints])
    flags = ["--skip_export", "--nice=0", "--image_size=224", *PREPROCESSING, "--python", sys.executable]
    return [binary("dawnwatch"), "eval", folder, "--network", f"{code}:build", "--classes", classes, *flags]


def seconds_of_each(folder: Path, command: list[object], few: Path, many: Path) -> list[float]:
    """The checkpoints come one by one, since an evaluator looks ahead at those that are waiting."""
    # This describes the network, which is then no part of the first checkpoint's time.
    run([*command, "--once", "--data_dir", few, "--eval_name=first"])
    (folder / "eval_first.network").rename(folder / "eval.network")
    later = [path.rename(folder.parent / path.name) for path in sorted(folder.glob("epoch-*.pt"))[1:]]
    evaluator = Background([*command, "--data_dir", many, "--settle_secs=0"])
    # The header.
    evaluator.read_line()
    for path in later:
        evaluator.read_line()
        path.rename(folder / path.name)
    evaluator.read_line()
    evaluator.finish(kill=True)
    scores = [json.loads(path.read_text()) for path in folder.glob("eval/scores/*.json")]
    return [score["eval_seconds"] for score in sorted(scores, key=lambda score: score["step"])]


def fine_tunes(scratch: Path, few: Path, many: Path) -> None:
    for name, cases in FINE_TUNES.items():
        for case, trained in cases.items():
            times = seconds_of_each(scratch / "run", prepare(scratch / "run", name, trained, CHECKPOINTS), few, many)
            each, ratio = ", ".join(f"{time:.2f}" for time in times), times[0] / statistics.mean(times[-2:])
            print(f"{name}, {case}: {each} s; the last two {ratio:.1f} times as fast as the first", flush=True)


def prepared_images(scratch: Path, few: Path, many: Path) -> None:
    tiny = {"depth": 1, "embed_dim": 16, "num_heads": 1}
    command = prepare(scratch / "run", "vit_tiny_patch16_224", "", 2, **tiny)
    first, second = seconds_of_each(scratch / "run", command, few, many)
    print(f"a tiny network: {first:.1f} s, then {second:.1f} s, which is {second / first:.2f} of that", flush=True)


def resident_mb(process: int) -> float:
    """With its descendants. It needs Linux."""
    try:
        own = int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20
        children = [
            int(it) for task in Path(f"/proc/{process}/task").glob("*/children") for it in task.read_text().split()
        ]
    except OSError:
        return 0
    return own + sum(map(resident_mb, children))


def describing(scratch: Path, few: Path) -> None:
    command = prepare(scratch / "run", LARGE, "", 1, depth=20)
    size = (scratch / "run/epoch-1.pt").stat().st_size / 2**20
    evaluator, peak = Background([*command, "--once", "--data_dir", few]), 0.0
    while not os.waitid(os.P_PID, evaluator.process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        peak = max(peak, resident_mb(evaluator.process.pid))
        time.sleep(0.02)
    evaluator.finish()
    print(f"describing and scoring {size:.0f} MB: {peak:.0f} MB, with Python", flush=True)
    script = [sys.executable, "-c", (scratch / "network.py").read_text() + TRAIN, scratch / "watched", few]
    (alone, _), (watched, entering) = (map(float, run(script + it).output.split()[:2]) for it in ([], ["Run"]))
    print(f"`Run` takes the script's peak from {alone:.0f} to {watched:.0f} MB, and {entering:.1f} s to enter")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photographs", type=Path, required=True, help="a folder of JPEG files, which are repeated")
    parser.add_argument("--only", choices=["frozen", "images", "describing"])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        os.environ |= {"DAWNWATCH_CACHE": str(scratch / "cache"), "PYTHONPATH": str(ROOT / "python")}
        os.environ["PATH"] = f"{binary('dawnwatch').parent}{os.pathsep}{os.environ['PATH']}"
        few = link_images(args.photographs, scratch / "few/val", 10)
        if args.only in (None, "frozen"):
            fine_tunes(scratch, few, distinct_pixels(args.photographs, scratch / "some/val", 1000))
        if args.only in (None, "images"):
            prepared_images(scratch, few, distinct_files(args.photographs, scratch / "many/val", 50_000))
        if args.only in (None, "describing"):
            describing(scratch, few)


if __name__ == "__main__":
    main()
