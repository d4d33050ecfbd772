"""What `cifar10-fast` and `cifar10-94` add, against PyTorch and NumPy: networks, whitening, Muon and averaged views."""

import numpy as np
import pytest
import torch
from conftest import run, table, worst_difference
from safetensors.torch import load_file
from test_pytorch_parity import IMAGENET, IMAGES, batch, loaded, photographs
from torchvision import transforms

# Odd after the first pool, and small enough for Winograd's 3×3 tiles after the second.
SIZE = 22
# Each recipe's network, and its weight decay.
RECIPES = {"cifar10-fast": ("resnet9", 0), "cifar10-94": ("convnet8", 0.2)}


@pytest.fixture(scope="module", params=RECIPES)
def recipe(request):
    return request.param


@pytest.fixture(scope="module")
def trained(tmp_path_factory, recipe):
    """An epoch is one batch. The rates are 0, 0.05, 0.1 and 0.05."""
    folder = tmp_path_factory.mktemp("fast")
    data = photographs(folder / "data", SIZE)
    flags = ["--recipe", recipe, "--image_size", SIZE, "--train_epochs", 4, "--train_batch_size", IMAGES]
    flags += ["--base_learning_rate", 0.1 * 500 / IMAGES, "--lr_schedule=linear:2", "--augmentation=none"]
    run("trainer", "--data_dir", data, "--model_dir", folder, "--momentum=0.7", "--label_smoothing=0.2", *flags)
    return folder, *batch(data, transforms.ToTensor(), IMAGENET)


def test_the_stem_holds_the_patches_principal_directions(trained):
    folder, images, _ = trained
    patches = torch.nn.functional.unfold(images.double(), 3).transpose(0, 1).flatten(1).numpy()
    variances, directions = np.linalg.eigh(np.cov(patches, bias=True))
    expected = (directions / np.sqrt(variances + 5e-4)).T[::-1][:16]
    stem = load_file(folder / "model.ckpt-4.safetensors")["conv1.weight"].flatten(1).numpy()
    assert np.array_equal(stem[::2], -stem[1::2])
    signs = np.sign((stem[::2] * expected).sum(1, keepdims=True))
    assert np.abs(stem[::2] * signs - expected).max() < 1e-3 * np.abs(expected).max()


def orthogonalised(matrix):
    """As in torch.optim.Muon, which would round to bfloat16."""
    matrix = matrix / matrix.norm()
    for _ in range(3):
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (-4.775 * gram + 2.0315 * gram @ gram) @ matrix
    return matrix


def test_the_reference_iteration_is_pytorchs():
    torch.manual_seed(0)
    weights = torch.zeros(8, 20, requires_grad=True)
    weights.grad = torch.randn(8, 20)
    torch.optim.Muon([weights], lr=1, weight_decay=0, momentum=0, ns_steps=3).step()
    assert torch.allclose(-weights, orthogonalised(weights.grad), atol=0.03)


def test_a_muon_step_matches(trained, recipe):
    model, weight_decay = RECIPES[recipe]
    folder, images, labels = trained
    network, rate = loaded(model, folder / "model.ckpt-3.safetensors").double(), 0.05
    torch.nn.functional.cross_entropy(network(images.double()), labels, label_smoothing=0.2).backward()
    before, after = (load_file(folder / f"train/optimizer-{step}.safetensors") for step in (3, 4))
    ours = load_file(folder / "model.ckpt-4.safetensors")
    for name, tensor in network.named_parameters():
        start, change = tensor.data, torch.zeros_like(tensor)
        if tensor.grad is not None:
            if name.startswith("fc"):
                tensor.grad += weight_decay * start
            velocity = 0.7 * before[name] + tensor.grad
            assert (after[name] - velocity).norm() <= 0.01 * velocity.norm(), name
            direction = tensor.grad + 0.7 * velocity
            if tensor.ndim == 4:
                start = start * len(start) ** 0.5 / start.norm()
                change = orthogonalised(direction.flatten(1)).view_as(start)
            else:
                change = direction * (1 / 16 if name.startswith("fc") else 256 if name.endswith("bias") else 1)
        error = (ours[name] - (start - rate * change)).norm()
        assert error <= 0.01 * rate * change.norm() + torch.finfo(torch.float32).eps * start.norm(), name


def mirror_averaged(network, images):
    return (network(images) + network(images.flip(3))) / 2


def selectively_averaged(network, images):
    padded = torch.nn.functional.pad(images, (1, 1, 1, 1), "reflect")
    shifted = [mirror_averaged(network, view) for view in (padded[..., :-2, :-2], padded[..., 2:, 2:])]
    six_views = mirror_averaged(network, images) / 2 + sum(shifted) / 4
    plain = network(images)
    best, second = plain.topk(2).values.T
    is_doubtful = best - second < 1
    assert 0 < is_doubtful.sum() < len(images), best - second
    return torch.where(is_doubtful[:, None], six_views, plain)


@pytest.mark.parametrize("tta", ["none", "flip", "selective"])
def test_logits_match(trained, recipe, tta):
    folder, images, _ = trained
    network = loaded(RECIPES[recipe][0], folder / "model.ckpt-4.safetensors").eval().requires_grad_(False)
    plain = network(images)
    assert (plain - network(images.flip(3))).abs().max() > 0.01
    run("evaluator", "--model_dir", folder, "--tta", tta, "--eval_name", tta, "--save_predictions")
    averaged = {"flip": mirror_averaged, "selective": selectively_averaged}
    expected = plain if tta == "none" else averaged[tta](network, images)
    assert worst_difference(table(folder / f"eval_{tta}/predictions-4.tsv"), expected) < 1e-3
