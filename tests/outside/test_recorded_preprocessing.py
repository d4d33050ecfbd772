"""What Hugging Face's processors and timm's hub folders record, against those libraries' own reading of it."""

import json
import shutil

import pytest
import timm
import torch
import transformers
from conftest import advised_flags, predict, run, withheld, worst_difference
from PIL import Image
from timm.models._hub import save_for_hf
from torch_side import inputs, lively

# Unequal channels, so that a flip or a second scaling shows.
SCALING = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.45, 0.5, 0.6]}


def square(side):
    return {"height": side, "width": side}


def shortest(side):
    return {"shortest_edge": side}


class Probe(torch.nn.Module):
    """Weighs each value in the top left corner differently, so that a crop one pixel off shows. It takes any size."""

    def __init__(self):
        super().__init__()
        self.corner, self.whole = torch.nn.Linear(3 * 32 * 32, 4), torch.nn.Linear(3, 4)

    def forward(self, x):
        return self.corner(x[:, :, :32, :32].flatten(1)) + self.whole(x.mean((2, 3)))


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    torch.manual_seed(0)
    network, path = Probe().eval().requires_grad_(False), tmp_path_factory.mktemp("probe") / "model.onnx"
    free = torch.export.Dim.DYNAMIC
    shapes = ({0: free, 2: free, 3: free},)
    torch.onnx.export(
        network, (torch.zeros(2, 3, 64, 64),), path, dynamic_shapes=shapes, external_data=False, verbose=False
    )
    return network, path


@pytest.fixture
def folder(tmp_path, probe):
    shutil.copy(probe[1], tmp_path)
    return tmp_path


def opened(photos):
    return [Image.open(path) for path in sorted(photos.glob("val/*/*"))]


def assert_processors_logits(folder, photos, probe):
    processor = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    expected = probe[0](processor(opened(photos), return_tensors="pt").pixel_values)
    difference = worst_difference(predict(folder, folder, "--data_dir", photos), expected)
    # Pillow 13 may resize the height first, which moves a logit by up to 0.004. Another filter moves it by 0.03.
    assert difference < 0.01


# A crop that is 3 pixels smaller, modulo 4, starts one pixel earlier in transformers than in torchvision.
SAVED = {
    "ConvNext": ("ConvNext", {"size": shortest(48), "crop_pct": 0.8, **SCALING}),
    "ConvNext squashes at 384": ("ConvNext", {"size": shortest(384), **SCALING}),
    "ViT": ("ViT", {"size": square(48), **SCALING}),
    "ViT unscaled": ("ViT", {"size": square(48), "do_normalize": False, **SCALING}),
    "ViT ignores crop_pct": ("ViT", {"size": square(48), "crop_pct": 0.8}),
    "MobileViT flips": ("MobileViT", {"size": shortest(55), "crop_size": square(48)}),
    "MobileViT unflipped": (
        "MobileViT",
        {"size": shortest(55), "crop_size": square(48), "do_flip_channel_order": False},
    ),
    "EfficientNet scales twice": ("EfficientNet", {"size": square(48), "resample": 0, **SCALING}),
    "EfficientNet scales once": ("EfficientNet", {"size": square(48), "include_top": False, **SCALING}),
    "EfficientNet top only": ("EfficientNet", {"size": square(48), "do_normalize": False, **SCALING}),
    "EfficientNet offset": (
        "EfficientNet",
        {"size": square(48), "rescale_offset": True, "rescale_factor": 1 / 127.5, **SCALING},
    ),
    "EfficientNet cropped": ("EfficientNet", {"size": square(55), "do_center_crop": True, "crop_size": square(48)}),
    "Levit": ("Levit", {"size": shortest(48), "crop_size": square(48)}),
    "DeiT": ("DeiT", {"size": square(55), "crop_size": square(48)}),
    "Beit": ("Beit", {"size": square(48)}),
    "Bit": ("Bit", {"size": shortest(55), "crop_size": square(48)}),
    "CLIP": ("CLIP", {"size": shortest(48), "crop_size": square(48)}),
    "MobileNetV2": ("MobileNetV2", {"size": shortest(55), "crop_size": square(48)}),
    "PoolFormer": ("PoolFormer", {"size": shortest(48), "crop_size": square(48)}),
    "PoolFormer keeps the shape": ("PoolFormer", {"size": square(48), "crop_size": square(48), "crop_pct": 0.8}),
}
TYPES = sorted({name for name, _ in SAVED.values()})


@pytest.mark.parametrize("case", SAVED)
def test_a_saved_processor(folder, photos, probe, case):
    name, options = SAVED[case]
    getattr(transformers, f"{name}ImageProcessor")(**options).save_pretrained(folder)
    assert_processors_logits(folder, photos, probe)


def write_processor(folder, **keys):
    (folder / "preprocessor_config.json").write_text(json.dumps(keys))


@pytest.mark.parametrize("name", TYPES)
def test_an_old_feature_extractor(folder, photos, probe, name):
    """Only the type says whether a bare number is a square or the shorter side."""
    write_processor(folder, feature_extractor_type=f"{name}FeatureExtractor", size=55, crop_size=48, **SCALING)
    assert_processors_logits(folder, photos, probe)


WITH_DEFAULTS = [f"{name}ImageProcessor" for name in TYPES if name != "MobileViT"]


@pytest.mark.parametrize("name", [*WITH_DEFAULTS, "LevitImageProcessorFast"])
def test_a_type_alone_brings_its_defaults(folder, photos, probe, name):
    write_processor(folder, image_processor_type=name)
    assert_processors_logits(folder, photos, probe)


def test_a_crop_that_needs_padding_is_refused(folder, photos):
    """MobileViT's default crop is larger than its resized image. Its published files set both."""
    write_processor(folder, image_processor_type="MobileViTImageProcessor")
    assert "crop_size" in run("evaluator", "--checkpoint", folder, "--data_dir", photos, status=1).stderr


def test_an_unknown_processor_is_an_assumption(folder, photos):
    keys = {"size": square(48), "resample": 2, **SCALING}
    write_processor(folder, image_processor_type="ViTImageProcessor", **keys)
    known = predict(folder, folder, "--data_dir", photos)
    write_processor(folder, image_processor_type="HomeMadeImageProcessor", **keys)
    rows, log = withheld(folder, folder, "--data_dir", photos)
    assert rows == known and "assumed for the crop, the interpolation and the normalisation" in log
    assert predict(folder, folder, "--data_dir", photos, *advised_flags(log)) == known


def save_by_timm(folder, photos, name="resnet18", config=None, **options):
    torch.manual_seed(0)
    network = lively(timm.create_model(name, num_classes=4, channels=(8, 8, 16, 16), **options), inputs(photos))
    data_config = {"input_size": (3, 64, 64), "interpolation": "bilinear", "crop_pct": 0.9}
    save_for_hf(network, folder, config, safe_serialization=True, data_config=data_config)


def assert_timms_logits(rows, folder, photos):
    """With the network and the transform that timm itself makes from the folder."""
    network = timm.create_model(f"local-dir:{folder}", pretrained=True).eval().requires_grad_(False)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(network))
    expected = network(torch.stack([transform(image) for image in opened(photos)]))
    assert expected.std(0).max() > 0.01, "the network should tell images apart"
    assert worst_difference(rows, expected) < 1e-3


@pytest.mark.parametrize("names", [["2", "0", "3", "1"], {3: "1", 1: "0", 0: "2", 2: "3"}], ids=["list", "table"])
def test_label_names_order_the_classes(tmp_path, photos, names):
    save_by_timm(tmp_path, photos, config={"label_names": names})
    rows = predict(tmp_path, tmp_path, "--data_dir", photos)
    assert [names[int(row["label"])] for row in rows] == [row["image"].split("/")[0] for row in rows]
    assert_timms_logits(sorted(rows, key=lambda row: row["image"]), tmp_path, photos)


def test_a_missing_interpolation_is_bicubic(tmp_path, photos):
    save_by_timm(tmp_path, photos)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["pretrained_cfg"]["interpolation"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_timms_logits(predict(tmp_path, tmp_path, "--data_dir", photos), tmp_path, photos)


@pytest.mark.parametrize(
    ("name", "pooling"),
    [("resnetblur50", "avg"), ("resnetaa50", "avg"), *(("resnet18", kind) for kind in ("max", "avgmax", "catavgmax"))],
)
def test_a_look_alike_is_never_scored_as_a_plain_resnet(tmp_path, photos, name, pooling):
    """Their tensors are a plain ResNet's, so only the configuration tells."""
    save_by_timm(tmp_path, photos, name, global_pool=pooling)
    log = run("evaluator", "--checkpoint", tmp_path, "--data_dir", photos, "--python=/no/python", status=1).stderr
    assert f"timm:{name} has to be built in Python" in log


@pytest.mark.parametrize(
    ("name", "pooling"), [("resnetaa50", "avg"), *(("resnet18", kind) for kind in ("max", "avgmax", "catavgmax"))]
)
def test_python_builds_a_look_alike_as_timm_reads_it(tmp_path, photos, name, pooling):
    save_by_timm(tmp_path, photos, name, global_pool=pooling)
    assert_timms_logits(predict(tmp_path, tmp_path, "--data_dir", photos), tmp_path, photos)
