"""`python with_hugging_face.py PHOTOGRAPHS [lora] [callback]`, on a `train_test_split` of one folder."""

import sys

import datasets
import torch
import transformers
from common import report
from torchvision import transforms

transformers.set_seed(0)
data = datasets.load_dataset("imagefolder", data_dir=sys.argv[1], split="train", cache_dir="cache")
parts = data.train_test_split(test_size=0.3, seed=0)
prepare = transforms.Compose([transforms.Resize((32, 32)), transforms.ToTensor(), transforms.Normalize([0.5], [0.5])])
parts.set_transform(
    lambda rows: {"pixel_values": [prepare(it.convert("RGB")) for it in rows["image"]], "labels": rows["label"]}
)
sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
names = dict(enumerate(data.features["label"].names))
model = transformers.ViTForImageClassification(
    transformers.ViTConfig(image_size=32, patch_size=8, id2label=names, **sizes)
)
if "lora" in sys.argv:
    import peft

    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", modules_to_save=["classifier"]))
callbacks = []
if "callback" in sys.argv:
    from dawnwatch.hugging_face import Callback

    callbacks.append(Callback("run"))


def compute_metrics(prediction):
    correct = (prediction.predictions.argmax(1) == prediction.label_ids).sum()
    report(trainer.state.epoch, correct, len(prediction.label_ids))
    return {"accuracy": correct / len(prediction.label_ids)}


arguments = transformers.TrainingArguments(
    "output",
    num_train_epochs=3,
    learning_rate=0.003,
    per_device_train_batch_size=16,
    gradient_accumulation_steps=2,
    eval_strategy="epoch",
    save_strategy="epoch",
    remove_unused_columns=False,
    label_names=["labels"],
    dataloader_pin_memory=torch.cuda.is_available(),
    disable_tqdm=True,
    report_to="none",
)
trainer = transformers.Trainer(
    model,
    arguments,
    train_dataset=parts["train"],
    eval_dataset=parts["test"],
    compute_metrics=compute_metrics,
    callbacks=callbacks,
)
trainer.train()
