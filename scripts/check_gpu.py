"""Checks dawnwatch on a GPU against the CPU, and measures it beside PyTorch. It writes one JSON file and one table.

`--pack FILE` instead writes an archive with the binary and all that this script needs besides torch and torchvision.
"""

import argparse
import json
import os
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from gpu_checks.agreement import check_gradients, check_logits
from gpu_checks.bench import Bench, Failure, Network, Unsupported
from gpu_checks.demo import check_demo
from gpu_checks.speed import measure_scoring, measure_training
from measuring import PREPROCESSING

HERE = Path(__file__).resolve().parent
FORMAT_VERSION = 1
PARTS = ("logits", "gradients", "demo", "speed")
DTYPES = ("fp32", "fp16", "bf16")
PACKED_SCRIPTS = ("check_gpu.py", "measuring.py", "networks.py", "peer_worker.py", "turns.py")
# For importing PyTorch, and for its own steps, which the deadline cannot stop.
SPARE_SECONDS = 30
CORES_FOR_A_CHECK = 2

NETWORKS = [
    Network("ResNet-56", "resnet56", 32, scored_images=16384, training_batch=128),
    Network("ResNet-50", "resnet50", 224, scored_images=4096, training_batch=64),
    Network("MobileNetV3", "mobilenet_v3", 224, scored_images=4096),
    Network("ViT-S", "vit_small", 224, scored_images=4096),
]
FOR_GRADIENTS = Network("a short ResNet", "short_resnet", 64, training_batch=8)
TINY_NETWORKS = [
    Network("a tiny ResNet", "TinyResNet", 16, scored_images=10, training_batch=8),
    Network("a tiny MobileNetV3", "tiny_mobilenet", 16, scored_images=10),
    Network("a tiny ViT", "tiny_vit", 16, scored_images=10),
]


@dataclass(frozen=True)
class Check:
    part: str
    title: str
    run: Callable[[Bench], dict[str, Any]]


def all_checks(networks: list[Network], for_gradients: Network, is_tiny: bool, dtypes: list[str]) -> list[Check]:
    demo = partial(check_demo, tiny_network=for_gradients if is_tiny else None)
    checks = [Check("demo", "The demo, killed and resumed", demo)]
    for dtype in dtypes:
        gradients = partial(check_gradients, network=for_gradients, dtype=dtype)
        checks.append(Check("gradients", f"Gradients of {for_gradients.title}, {dtype}", gradients))
        for network in networks:
            logits = partial(check_logits, network=network, dtype=dtype)
            checks.append(Check("logits", f"Logits of {network.title}, {dtype}", logits))
    checks += [Check("speed", f"Score {each.title}", partial(measure_scoring, network=each)) for each in networks]
    trained = [network for network in networks if network.training_batch]
    return checks + [Check("speed", f"Train {each.title}", partial(measure_training, network=each)) for each in trained]


def outcome(check: Check, bench: Bench) -> dict[str, Any]:
    began = time.monotonic()
    try:
        result = {"status": "passed"} | check.run(bench)
    except Unsupported:
        result = {"status": "unsupported", "summary": "the device lacks this type"}
    except Exception as error:
        result = {"status": "failed", "summary": str(error) if isinstance(error, Failure) else repr(error)}
    seconds = time.monotonic() - began
    print(f"{check.title}: {result['status']} in {seconds:.0f} s", file=sys.stderr, flush=True)
    return {"part": check.part, "check": check.title, "seconds": seconds} | result


def run_all(checks: list[Check], bench: Bench) -> list[dict[str, Any]]:
    """The untimed checks run side by side. Each timed one may take twice its share of the time that is left."""
    timed = [check for check in checks if check.part == "speed"]

    def with_share(share: float) -> Bench:
        now = time.monotonic()
        return replace(bench, deadline=now + min(share, 1) * (bench.deadline - now))

    with ThreadPoolExecutor(max(2, (os.cpu_count() or 1) // CORES_FOR_A_CHECK)) as pool:
        run = partial(outcome, bench=with_share(0.5 if timed else 1))
        results = list(pool.map(run, [check for check in checks if check not in timed]))
    return results + [outcome(check, with_share(2 / (len(timed) - done))) for done, check in enumerate(timed)]


def table(results: list[dict[str, Any]]) -> str:
    lines = ["| Check | Result | dawnwatch, images/s | PyTorch | `--engine pytorch` |", "|---" * 5 + "|"]
    for result in results:
        words = ": ".join(filter(None, [result["status"], result.get("summary")])).replace("|", "/")
        speeds = [f"{result[key]:.0f}" if key in result else "" for key in ("dawnwatch", "pytorch", "engine_pytorch")]
        lines.append(f"| {' | '.join([result['check'], words, *speeds])} |")
    return "\n".join(lines) + "\n"


def device_name(bench: Bench, network: Network) -> str:
    """Also shows at once whether the binary can use the device."""
    flags = ["--data_dir", bench.noise(10, 10), "--once", "--settle_secs", 0, *bench.on_device]
    flags += ["--network", "resnet", *PREPROCESSING]
    run = bench.new_folder()
    shutil.copy(bench.weights(network), run / "epoch_1.pt")
    found = re.search(r"scoring .*, on (.*)", bench.run("eval", run, "--image_size", network.size, *flags))
    return found[1] if found else bench.device


def pack(bench: Bench, networks: list[Network], path: Path) -> None:
    stripped = bench.scratch / "dawnwatch"
    subprocess.run(["strip", "-o", stripped, bench.binary], check=True)
    with tarfile.open(path, "w:xz", preset=3) as archive:
        archive.add(stripped, "gpu-check/dawnwatch")
        for script in [*(HERE / name for name in PACKED_SCRIPTS), *HERE.glob("gpu_checks/*.py")]:
            archive.add(script, f"gpu-check/{script.relative_to(HERE)}")
        for network in networks:
            archive.add(bench.description(network), f"gpu-check/gpu_checks/descriptions/{network.function}")
    print(f"{path} has {path.stat().st_size / 1e6:.0f} MB. Unpack it, and run: python gpu-check/check_gpu.py")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=HERE / "dawnwatch", help="a GPU build's dawnwatch")
    parser.add_argument("--device", default="wgpu", help="as dawnwatch takes it; cpu runs Burn on the CPU")
    parser.add_argument("--tiny", action="store_true", help="tiny networks, for a software driver")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--minutes", type=float, default=8, help="what is not done by then fails")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for gpu-check.json and gpu-check.md")
    parser.add_argument("--pack", type=Path, metavar="FILE")
    options = parser.parse_args()
    began = time.monotonic()
    if not options.binary.is_file():
        sys.exit(f"{options.binary} is missing; give --binary the dawnwatch of a GPU build")
    networks = TINY_NETWORKS if options.tiny else NETWORKS
    for_gradients = TINY_NETWORKS[0] if options.tiny else FOR_GRADIENTS
    options.output.mkdir(parents=True, exist_ok=True)

    with tempfile.TemporaryDirectory() as scratch:
        deadline = began + 60 * options.minutes - SPARE_SECONDS
        bench = Bench(options.binary.resolve(), options.device, options.tiny, Path(scratch), deadline)
        try:
            for network in {*networks, for_gradients, TINY_NETWORKS[0]}:
                bench.write_weights(network)
            if options.pack or {"logits", "speed"} & {*options.only}:
                with ThreadPoolExecutor() as pool:
                    list(pool.map(bench.describe, networks))
            if options.pack:
                return pack(bench, networks, options.pack)
            device = device_name(bench, TINY_NETWORKS[0])
        except Failure as failure:
            sys.exit(f"cannot begin: {failure}")
        checks = all_checks(networks, for_gradients, options.tiny, options.dtypes)
        results = run_all([check for check in checks if check.part in options.only], bench)

    report = {
        "version": FORMAT_VERSION,
        "device": device,
        "pytorch": torch.__version__,
        "pytorch_device": torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU",
        "system": platform.platform(),
        "cores": os.cpu_count(),
        "seconds": time.monotonic() - began,
        "results": results,
    }
    text = f"dawnwatch on {device}, and PyTorch {report['pytorch']} on {report['pytorch_device']}.\n\n{table(results)}"
    (options.output / "gpu-check.json").write_text(json.dumps(report, indent=2) + "\n")
    (options.output / "gpu-check.md").write_text(text, encoding="utf-8")
    print(text)
    sys.exit(any(result["status"] == "failed" for result in results))


if __name__ == "__main__":
    main()
