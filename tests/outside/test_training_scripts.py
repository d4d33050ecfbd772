"""`--network` on files that are scripts, with no main guard. Nothing may be trained, and no file may change."""

import sys
import tempfile
from pathlib import Path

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
SLOPE = 0.5
def choose(slope):
    global SLOPE
    SLOPE = slope
OPTIONS = {}
def activation():
    return torch.nn.LeakyReLU(OPTIONS.get("slope", SLOPE))
def tilt(net, loader=None):
    net[1].negative_slope = 0.2
def run(net, loader):
    for x in loader:
        net(x).sum().backward()
def blank(path):
    import cv2, numpy
    cv2.imwrite(path, numpy.zeros((2, 2, 3), "uint8"))
"""
LOADER = "loader = torch.utils.data.DataLoader(torch.ones(4, 2))\n"
SWAP = "def swap(it):\n    for key, _ in it.named_children():\n        if key == '1':\n"
SWAP += "            setattr(it, key, nn.LeakyReLU(0.2))\n    return 1\n"
# The usual course of a tutorial.
TUTORIAL = f"""
import matplotlib.pyplot as plt
import torch.optim as optim
{LOADER}
def display(x):
    plt.imshow(x.numpy())
batches = iter(loader)
x = next(batches)
display(x)
device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
net = Net(0.2)
net.to(device)
optimizer = optim.SGD(net.parameters(), lr=0.1)
def accuracy(model):
    model.eval()
    return sum(model(x).argmax(1).sum().item() for x in loader)
history = [accuracy(net)]
for x in loader:
    outputs = net(x)
    outputs[0] = 0
    outputs.sum().backward()
    optimizer.param_groups[0]["lr"] *= 0.9
    history.append(accuracy(net))
torch.save(net.state_dict(), "kept.pth")
net = Net(0.2)
net.load_state_dict(torch.load("kept.pth"))
_, predicted = torch.max(net(x), 1)
with torch.no_grad():
    for x in loader:
        history.append(net(x).sum().item())
print(accuracy(net), net)
del batches
"""
OWN_TRAINER = """
class Fitter:
    def __init__(self, model, data):
        self.model = model
        self.data = data
    def go(self):
        self.loss = self.model(self.data).sum()
        self.loss.backward()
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
    "a tutorial": TUTORIAL,
    "a trainer's class": f"{OWN_TRAINER}{LOADER}net = Net(0.2)\nfitter = Fitter(net, loader)\nfitter.go()",
    "another file's loop": f"import engine\n{LOADER}net = Net(0.2)\nengine.run(net, loader)",
    "settings that the data shares": "cfg = {'slope': 0.2, 'data': 'gone'}\nnet = Net(cfg['slope'])\n"
    f"files = os.scandir(cfg['data'])\n{TRAINING}",
    "another file's setting": "import engine\nslope = 0.2\nengine.choose(slope)\n"
    f"net = nn.Sequential(nn.Linear(2, 2), engine.activation())\n{TRAINING}",
    "another file's dictionary": "from engine import OPTIONS, activation\nOPTIONS.update(slope=0.2)\n"
    f"net = nn.Sequential(nn.Linear(2, 2), activation())\n{TRAINING}",
    "a patched library": f"real = nn.LeakyReLU\nnn.Leaky = lambda: real(0.2)\nnet = Net()\nnet[1] = nn.Leaky()\n"
    f"del nn.Leaky\n{TRAINING}",
}
CHANGES = {
    "another name": "layer = net[1]\nlayer.negative_slope = 0.2",
    "a list of layers": "found = [m for m in net.modules()]\nfor m in found[2:]:\n    m.negative_slope = 0.2",
    "a list that is filled": "found = []\nfound.append(net[1])\nfound[0].negative_slope = 0.2",
    "a function with a result": f"{SWAP}count = swap(net)",
    "a function in a print": f"{SWAP}print(swap(net))",
    "a function that is passed": f"{SWAP}done = list(map(swap, [net]))",
    "a function that gives a layer": "def last():\n    return net[1]\nlast().negative_slope = 0.2",
    "a function of a global": "def tilt():\n    net.add_module('1', nn.LeakyReLU(0.2))\ndone = tilt()",
    "a lambda": "done = net.apply(lambda m: setattr(m, 'negative_slope', 0.2))",
    "a method by another name": "put = net.add_module\ndone = put('1', nn.LeakyReLU(0.2))",
    "another file": "import engine\ndone = engine.tilt(net)",
    "a wrapper": "both = nn.ModuleList([net])\nboth[0][1].negative_slope = 0.2",
    "text": "exec('net[1].negative_slope = 0.2')",
}
BUILT |= {f"changed through {case}": f"net = Net()\n{change}\n{TRAINING}" for case, change in CHANGES.items()}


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
    "line 10 .*may change `net`": f"import engine\n{LOADER}net = Net()\nengine.tilt(net, loader)",
    "`net` from line 11 .*calls write": "net = Net()\ndef tilt(it):\n    sys.stdout.write('tilting')\n"
    "    it[1].negative_slope = 0.2\ndone = tilt(net)",
    "`net` from line 9 .*it trains": "layer = nn.LeakyReLU()\nnet = nn.Sequential(nn.Linear(2, 2), layer)\n"
    f"for epoch in range(2):\n    layer.negative_slope = epoch\n    {TRAINING}",
    "may change `OPTIONS`": f"from engine import OPTIONS, activation\n{PARSING}args = parser.parse_args()\n"
    "OPTIONS.update(vars(args))\nnet = lambda: nn.Sequential(nn.Linear(2, 2), activation())",
    "`SLOPE`": f"import engine\n{PARSING}args = parser.parse_args()\nengine.choose(args.slope)\n"
    "net = lambda: nn.Sequential(nn.Linear(2, 2), engine.activation())",
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_known_without_running_it_is_refused(folder, cause):
    with pytest.raises(ValueError, match=cause):
        slope_of(folder, REFUSED[cause])


@pytest.mark.parametrize("case", CHANGES)
def test_a_change_after_training_is_refused(folder, case):
    with pytest.raises(ValueError, match=r"`net` from line \d+ .*after the training has begun"):
        slope_of(folder, f"net = Net()\n{TRAINING}{CHANGES[case]}")


@pytest.mark.parametrize(("ending", "factor"), [("", 0), ("handle.remove()\n", 1)])
def test_a_hook_is_part_of_the_network(folder, ending, factor):
    import torch

    hook = "handle = net[1].register_forward_hook(lambda layer, x, y: 0 * y)\n"
    (folder / "train.py").write_text(f"{HEADER}net = Net()\n{hook}{ending}{TRAINING}")
    assert load_model(folder / "train.py", "net")[1](torch.ones(1)) == factor


# No audit event tells of these.
NATIVE_WRITES = {
    "a function that is passed": "import cv2, numpy\ndef blank(path):\n    cv2.imwrite(path, numpy.zeros((2, 2)))\n"
    "list(map(blank, ['a.png']))",
    "another file's function": "import engine\nlist(map(engine.blank, ['a.png']))",
    "Polars": "import polars\npolars.LazyFrame({'epoch': [1]}).sink_csv('log.csv')",
    "an unknown call": "os.mkfifo('pipe')",
    "an unknown call of the network's constant": "os.mkfifo(NAME)",
    "an unknown call after a seed": "def prepare():\n    torch.manual_seed(0)\n    os.mkfifo('pipe')\nprepare()",
}


@pytest.mark.parametrize("training", [TRAINING, "go(net)"])
@pytest.mark.parametrize("case", NATIVE_WRITES)
def test_what_the_network_does_not_need_is_not_run(folder, case, training):
    start = "from engine import go\nNAME = 'ab'\nnet = Net(len(NAME) / 10)\n"
    assert slope_of(folder, f"{start}{NATIVE_WRITES[case]}\n{training}") == 0.2


@pytest.mark.parametrize("place", ["shared memory", "a cache"])
def test_data_outside_the_project_is_kept(tmp_path, folder, monkeypatch, place):
    parent = Path("/dev/shm") if place == "shared memory" else tmp_path / "cache"
    (tmp_path / "cache").mkdir()
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "cache"))
    if not parent.is_dir():
        pytest.skip(f"there is no {parent}")
    with tempfile.TemporaryDirectory(dir=parent) as data:
        assert slope_of(folder, f"shutil.rmtree({data!r})\nnet = Net(0.2)") == 0.2
        assert Path(data).is_dir()
