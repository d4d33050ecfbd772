"""Small training scripts that use the package: `python own_training.py KIND DATA FOLDER`.

Each prints its own validation of every epoch. With $DIE_AFTER it kills itself in the epoch after that one.
"""

import os
import signal
import sys
from pathlib import Path

import dawnwatch
import torch
from own_networks import Own
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

KIND, DATA, FOLDER = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
EPOCHS = 3
FLAGS = os.environ.get("FLAGS", "").split()
TRANSFORM = transforms.Compose(
    [
        transforms.Resize(40),
        transforms.CenterCrop(32),
        transforms.ToTensor(),
        transforms.Normalize([0.4] * 3, [0.3] * 3),
    ]
)


def loader(part, transform=TRANSFORM):
    return DataLoader(datasets.ImageFolder(DATA / part, transform), batch_size=16, shuffle=part == "train")


def print_validation(epoch, accuracy, loss):
    # In one write: unbuffered, `print` writes the line's end apart, and the evaluator's row could come between.
    print(f"\nvalidated {epoch} {100 * accuracy} {loss}\n", end="", flush=True)


def report(epoch, logits, labels):
    accuracy = (logits.argmax(1) == labels).double().mean()
    print_validation(epoch, accuracy, torch.nn.functional.cross_entropy(logits, labels))


def validate(model, epoch):
    with torch.no_grad():
        pairs = [(model.eval()(images), labels) for images, labels in loader("val")]
    report(epoch, *map(torch.cat, zip(*pairs, strict=True)))
    model.train()


def maybe_die(epochs_done):
    if os.environ.get("DIE_AFTER") == str(epochs_done):
        os.kill(os.getpid(), signal.SIGKILL)


def loop():
    model = Own(6)
    if "RANK" in os.environ:
        torch.distributed.init_process_group(
            "gloo", init_method=f"file://{FOLDER}.ranks", world_size=2, rank=int(os.environ["RANK"])
        )
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    with dawnwatch.Run(FOLDER, model, val_dir=DATA / "val", transform=TRANSFORM, flags=FLAGS) as run:
        for epoch in range(run.resume(optimizer=optimizer), int(os.environ.get("EPOCHS", EPOCHS))):
            for images, labels in loader("train"):
                maybe_die(epoch)
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()
            validate(getattr(model, "module", model), epoch + 1)
            run.save(epoch=epoch + 1)


def lightning():
    import lightning
    from dawnwatch.lightning import Callback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = Own(6)

        def forward(self, images):
            return self.network(images)

        def training_step(self, batch, _index):
            maybe_die(self.current_epoch)
            return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

        def validation_step(self, batch, index):
            self.seen = [*(self.seen if index else []), (self(batch[0]), batch[1])]
            self.log("val_acc", (self.seen[-1][0].argmax(1) == batch[1]).float().mean())

        def on_validation_epoch_end(self):
            report(self.current_epoch + 1, *map(torch.cat, zip(*self.seen, strict=True)))

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

    theirs = FOLDER.with_name("theirs")
    callback = Callback(FOLDER, val_dir=DATA / "val", transform=TRANSFORM)
    options = {"logger": False, "enable_progress_bar": False, "num_sanity_val_steps": 0, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=EPOCHS, callbacks=[callback], default_root_dir=theirs, **options)
    trainer.fit(Module(), loader("train"), loader("val"), ckpt_path=next(theirs.glob("checkpoints/*"), None))


def hugging_face():
    import transformers
    from dawnwatch.hugging_face import Callback

    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, num_labels=6, **sizes))

    def collate(pairs):
        images, labels = zip(*pairs, strict=True)
        maybe_die(int(trainer.state.epoch) if model.training else None)
        return {**processor(list(images), return_tensors="pt"), "labels": torch.tensor(labels)}

    def metrics(prediction):
        report(round(trainer.state.epoch), *map(torch.from_numpy, prediction))
        return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}

    theirs = FOLDER.with_name("theirs")
    each_epoch = {"eval_strategy": "epoch", "save_strategy": "epoch", "num_train_epochs": EPOCHS}
    arguments = transformers.TrainingArguments(
        theirs, learning_rate=3e-3, use_cpu=True, disable_tqdm=True, **each_epoch
    )
    parts = [datasets.ImageFolder(DATA / part) for part in ("train", "val")]
    callback = Callback(FOLDER, val_dir=DATA / "val")
    trainer = transformers.Trainer(
        model, arguments, collate, *parts, processing_class=processor, compute_metrics=metrics, callbacks=[callback]
    )
    trainer.train(resume_from_checkpoint=any(theirs.glob("checkpoint-*")))


def keras():
    """With Keras's own callbacks, and images resized as `image_dataset_from_directory` resizes them."""
    import keras
    import numpy as np
    from own_keras import build

    # PyTorch's seed does not reach Keras's initialisers.
    keras.utils.set_random_seed(0)

    def arrays(part):
        pairs = datasets.ImageFolder(DATA / part)
        images = [keras.ops.image.resize(np.asarray(image, np.float32), (32, 32)) for image, _ in pairs]
        return torch.stack(images), torch.tensor(pairs.targets)

    validation = arrays("val")
    model = build()
    model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [
        keras.callbacks.ModelCheckpoint(FOLDER / "whole/model.{epoch:02d}-{val_loss:.2f}.keras"),
        keras.callbacks.ModelCheckpoint(FOLDER / "weights/epoch_{epoch}.weights.h5", save_weights_only=True),
        keras.callbacks.BackupAndRestore(FOLDER / "backup"),
        keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: maybe_die(epoch),
            on_epoch_end=lambda epoch, logs: print_validation(epoch + 1, logs["val_accuracy"], logs["val_loss"]),
        ),
    ]
    model.fit(*arrays("train"), validation_data=validation, epochs=EPOCHS, callbacks=callbacks, verbose=0)


torch.manual_seed(0)
{"loop": loop, "lightning": lightning, "hugging_face": hugging_face, "keras": keras}[KIND]()
