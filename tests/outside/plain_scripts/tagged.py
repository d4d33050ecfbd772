"""Multi-label loops as people write them: `python tagged.py NAME...`. Each saves its logits, as `NAME-EPOCH.npy`."""

import numpy as np
import torch
import torch.nn.functional as F
from common import CLASSES, Net, run_each
from torch import nn
from torch.utils.data import DataLoader, StackDataset, TensorDataset


def tagged_images(count, seed):
    patterns = torch.randn(CLASSES, 3, 12, 12, generator=torch.Generator().manual_seed(0))
    generator = torch.Generator().manual_seed(seed)
    marks = (torch.rand(count, CLASSES, generator=generator) < 0.35).float()
    # A whole batch has one class each.
    marks[:16] = torch.eye(CLASSES).repeat(4, 1)
    images = torch.tensordot(marks, patterns, 1) * 0.4 + torch.randn(count, 3, 12, 12, generator=generator)
    return TensorDataset((images * 32).round().clamp(-127, 128) / 32, marks)


TRAIN, VAL = tagged_images(96, 1), tagged_images(61, 2)


def fit(name, step, model=None, val=VAL, loss=F.binary_cross_entropy_with_logits):
    """`step` validates a batch, and returns its logits."""
    model = model or Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train_loader, val_loader = DataLoader(TRAIN, 16, shuffle=True), DataLoader(val, 16)
    for epoch in (1, 2, 3):
        model.train()
        for images, marks in train_loader:
            optimizer.zero_grad()
            loss(model(images), marks).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            logits = [step(model, batch) for batch in val_loader]
        np.save(f"{name}-{epoch}.npy", torch.cat(logits).numpy())


def with_loss(name):
    def step(model, batch):
        logits = model(batch[0])
        nn.BCEWithLogitsLoss(pos_weight=torch.full([CLASSES], 2.0))(logits, batch[1]).item()
        ((logits.sigmoid() > 0.5).float() == batch[1]).sum()
        return logits

    fit(name, step)


def own_loss_and_threshold(name):
    def focal(logits, marks):
        right = torch.where(marks > 0, logits.sigmoid(), 1 - logits.sigmoid())
        return -((1 - right) * right.log()).mean()

    def step(model, batch):
        logits = model(batch["image"])
        (logits.sigmoid() >= 0.3).float().cpu().numpy()
        return logits

    fit(name, step, val=StackDataset(image=VAL.tensors[0], tags=VAL.tensors[1].long()), loss=focal)


def sigmoid_in_the_model(name):
    def step(model, batch):
        shares = model(batch[0])
        F.binary_cross_entropy(shares, batch[1])
        return shares.double().logit()

    fit(name, step, nn.Sequential(Net(), nn.Sigmoid()), loss=F.binary_cross_entropy)


def mean_of_views(name):
    def step(model, batch):
        shares = (model(batch[0]).sigmoid() + model(batch[0].flip(3)).sigmoid()) / 2
        return torch.from_numpy(shares.cpu().numpy()).double().logit()

    fit(name, step)


def mean_of_views_and_threshold(name):
    def step(model, batch):
        shares = torch.stack([model(view).sigmoid() for view in (batch[0], batch[0].flip(3))]).mean(0)
        ((shares > torch.tensor(0.25)).float() * batch[1]).sum()
        return shares.double().logit()

    fit(name, step)


def mean_of_views_and_own_loss(name):
    def step(model, batch):
        logits = (model(batch[0]) + model(batch[0].flip(3))) / 2
        (logits.sigmoid() - batch[1]).square().mean()
        return logits

    fit(name, step)


def masked_loss(name, val, known):
    def step(model, batch):
        logits = model(batch[0])
        losses = F.binary_cross_entropy_with_logits(logits, batch[1].nan_to_num().clamp(min=0), reduction="none")
        (losses * known(batch)).sum()
        return logits

    fit(name, step, val=TensorDataset(VAL.tensors[0], *val))


KNOWN = torch.rand(61, CLASSES, generator=torch.Generator().manual_seed(3)) > 0.2


def minus_one(name):
    masked_loss(name, [VAL.tensors[1].where(KNOWN, -1)], lambda batch: batch[1] >= 0)


def not_a_number(name):
    masked_loss(name, [VAL.tensors[1].where(KNOWN, torch.nan)], lambda batch: ~batch[1].isnan())


def mask_in_the_batch(name):
    masked_loss(name, [VAL.tensors[1] * KNOWN, KNOWN], lambda batch: batch[2])


def softmax(name):
    fit(name, lambda model, batch: model(batch[0]).softmax(1))


def bias_for_each_class(name):
    fit(name, lambda model, batch: (model(batch[0]) + torch.arange(CLASSES)).sigmoid() > 0.5)


def run(name):
    torch.manual_seed(0)
    globals()[name](name)
    # What the end of a script would do.
    torch.save({}, "last.pt")


if __name__ == "__main__":
    run_each(run)
