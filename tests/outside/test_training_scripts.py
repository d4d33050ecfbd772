"""`--network` on files that are scripts, with no main guard. Nothing may be trained, and no file may change."""

import sys

import pytest
from conftest import predict, worst_difference
from dawnwatch._worker.user_code import left_out_by, load_model
from torch_side import inputs

SCRIPT = """
import argparse, os
import torch, torchvision
from torch import nn
from torchvision import transforms
from layers import activation

parser = argparse.ArgumentParser()
parser.add_argument("data")
args = parser.parse_args()
torch.manual_seed(0)
os.makedirs("logs", exist_ok=True)
steps = [transforms.Resize((64, 64)), transforms.ToTensor()]
images = torchvision.datasets.ImageFolder(args.data, transforms.Compose(steps))
loader = torch.utils.data.DataLoader(images, batch_size=4)
SETTINGS = {}
SETTINGS["gain"] = 7.0

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(nn.Conv2d(3, 6, 5, 4), activation())
        self.head = nn.Linear(6, 4)

    def forward(self, x):
        return SETTINGS["gain"] * self.head(self.features(x).mean((2, 3)))

net = Net()
net.features = nn.DataParallel(net.features)
optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
for x, labels in loader:
    nn.functional.cross_entropy(net(x), labels).backward()
    optimizer.step()
torch.save(net.state_dict(), "net.pth")
"""
SIBLING = """
from torch import nn
SLOPE = 0.3
def activation():
    return nn.LeakyReLU(SLOPE)
print("imported", file=open("imports.txt", "a"))
"""
FLAGS = ["--image_size=64", "--crop_pct=0.875", "--interpolation=bilinear", "--mean=0.485,0.456,0.406"]


def files_in(folder):
    return {path: path.is_file() and (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*")}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, in a Python that forgets what is imported from it."""
    folder = tmp_path / "project"
    folder.mkdir()
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "argv", ["train.py"])
    # So that Python would put a `__pycache__` beside a module.
    monkeypatch.setattr(sys, "pycache_prefix", None)
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    yield folder
    for path in folder.glob("*.py"):
        sys.modules.pop(path.stem, None)


def test_a_script_is_not_trained_again(tmp_path, folder, photos):
    """Its checkpoint also has `features.module.0`, as the ImageNet example's AlexNet does."""
    (folder / "train.py").write_text(SCRIPT)
    (folder / "layers.py").write_text(SIBLING)
    sys.path.insert(0, str(folder))
    sys.argv.append(str(photos / "val"))
    script = {}
    exec(SCRIPT, script)
    expected = script["net"](inputs(photos)).detach()
    assert expected.std(0).max() > 0.1, "the network should tell images apart"
    (folder / "logs").rmdir()
    before = files_in(folder)
    flags = ["--data_dir", photos, "--network=train.py:Net", *FLAGS, "--std=0.229,0.224,0.225"]
    assert worst_difference(predict(tmp_path / "outputs", "net.pth", *flags), expected) < 1e-4
    assert files_in(folder) == before


HEADER = """
import argparse, os, shutil, subprocess, sys
import torch
from torch import nn
def Net(slope=0.5):
    return nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(slope))
"""
TRAINING = "net(torch.ones(2)).sum().backward()\n"
PARSING = "parser = argparse.ArgumentParser()\nparser.add_argument('--slope', default=0.1)\n"
ENGINE = """
import torch
def go(net):
    torch.autograd.backward(net(torch.ones(2)).sum())
def keep(net):
    store = torch.save
    store(net.state_dict(), "kept.pth")
"""


def slope_of(folder, source, name="net"):
    (folder / "engine.py").write_text(ENGINE)
    (folder / "kept.pth").write_text("the trained weights")
    (folder / "train.py").write_text(HEADER + source)
    before = files_in(folder)
    try:
        model = load_model(folder / "train.py", name)
    except Exception as error:
        raise left_out_by(error) or error from None
    finally:
        assert files_in(folder) == before
    assert model[0].weight.grad is None
    return model[1].negative_slope


BUILT = {
    "an instance that is changed": f"net = Net()\nnet[1].negative_slope = 0.2\n{TRAINING}",
    "by a function": f"def tilt(it):\n    it[1].negative_slope = 0.2\nnet = Net()\ntilt(net)\n{TRAINING}",
    "by a loop": f"net = Net()\nfor layer in net:\n    layer.negative_slope = 0.2\n{TRAINING}",
    "made again after training": f"net = Net(0.2)\n{TRAINING}net = Net(0.2)\nnet.load_state_dict(torch.load('gone'))",
    "trained by another file": "from engine import *\nnet = Net(0.2)\ngo(net)\nkeep(net)",
    "saved by another file": "import engine\nnet = Net(0.2)\nengine.keep(net)",
    "a notebook's arguments": f"{PARSING}args = parser.parse_args(['--slope=0.2'])\nnet = Net(float(args.slope))",
    "a missing plotting library": f"import not_installed\nnet = Net(0.2)\n{TRAINING}",
    "a download": "import urllib.request\nurllib.request.urlretrieve(f'file://{__file__}', 'data')\nnet = Net(0.2)",
    "removals": "os.remove('kept.pth')\nshutil.rmtree('.')\nsubprocess.run(['touch', 'x'])\nsys.exit()\nnet = Net(0.2)",
    "an ordinary module": "for name in ['net']:\n    globals()[name] = lambda: Net(0.2)",
}


@pytest.mark.parametrize("case", BUILT)
def test_what_the_network_needs_is_run(folder, case):
    assert slope_of(folder, BUILT[case]) == 0.2


REFUSED = {
    "`args`.*line 9 .*reads the command line": f"{PARSING}args = parser.parse_args()\nnet = lambda: Net(args.slope)",
    "`slope`.*reads the command line": "slope = float(sys.argv[1]) if sys.argv[1:] else 0.1\nnet = Net(slope)",
    "`args`": f"{PARSING}args = parser.parse_args()\nnet = Net()\nsetattr(net[1], 'negative_slope', args.slope)",
    "`net`.*it trains": f"net = Net()\nfor epoch in range(2):\n    net[1].negative_slope = epoch\n    {TRAINING}",
    "`net`.*after the training has begun": f"net = Net()\n{TRAINING}net[1].negative_slope = 0.9\n{TRAINING}",
    "`log`.*changes .*log.txt": "log = open('log.txt', 'w')\nnet = lambda: Net(log.fileno())",
    r"net\(\) trains": "def net():\n    Net()(torch.ones(2)).sum().backward()",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_known_without_running_it_is_refused(folder, cause):
    with pytest.raises(ValueError, match=cause):
        slope_of(folder, REFUSED[cause])
