"""Loops as people write them: `python loops.py NAME...` runs each in a process of its own."""

import copy
import itertools
import sys

import numpy as np
import torch
import torch._dynamo
import torch.nn.functional as F
from common import CLASSES, Net, noisy_images, report, run_each
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

TRAIN, VAL, TEST = noisy_images(96, 1), noisy_images(61, 2), noisy_images(45, 3)


def train_epoch(model, optimizer, loader, loss=F.cross_entropy):
    model.train()
    for images, labels, *_ in loader:
        optimizer.zero_grad()
        loss(model(images), labels).backward()
        optimizer.step()


@torch.no_grad()
def validate(model, loader, epoch, table="", scores=lambda model, images: model(images)):
    model.eval()
    correct = count = 0
    for images, labels in loader:
        correct += (scores(model, images).argmax(1) == labels).sum()
        count += len(labels)
    report(epoch, correct, count, table)


def fit(after_epoch=None, model=None, train=TRAIN, val=VAL, loss=F.cross_entropy, options=(), **keywords):
    model = model or Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train_loader, val_loader = DataLoader(train, 16, shuffle=True), DataLoader(val, 16, **dict(options))
    for epoch in (1, 2, 3):
        train_epoch(model, optimizer, train_loader, loss)
        (after_epoch or validate)(model, val_loader, epoch, **keywords)
    return model


def shuffled_workers():
    fit(options={"shuffle": True, "num_workers": 2, "persistent_workers": True})


def autocast():
    def with_topk(model, loader, epoch):
        correct = 0
        for images, labels in loader:
            with torch.inference_mode(), torch.autocast("cpu"):
                # So coarse that there are many ties, which topk does not give to the first class.
                predicted = model.eval()(images).topk(3, 1, True, True)[1].t()
            correct += predicted.eq(labels.view(1, -1).expand_as(predicted))[0].sum()
        report(epoch, correct, len(VAL))

    fit(with_topk, nn.Sequential(Net(), Offset()))


class Offset(nn.Module):
    def forward(self, logits):
        return logits + 300


def compiled():
    fit(model=torch.compile(Net(), backend="aot_eager"))


def compiled_steps():
    model, val_loader = Net(), DataLoader(VAL, 16)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    loss = torch.compile(lambda images, labels: F.cross_entropy(model(images), labels), backend="eager", fullgraph=True)
    hits = torch.compile(lambda images, labels: (model(images).argmax(1) == labels).sum(), backend="eager")
    for epoch in (1, 2, 3):
        model.train()
        for batch in DataLoader(TRAIN, 16):
            optimizer.zero_grad()
            loss(*batch).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            report(epoch, sum(hits(*batch) for batch in val_loader), len(VAL))


def mean_of_logits():
    fit(scores=lambda model, images: (model(images) + model(images.flip(3))) / 2)


def mean_of_probabilities():
    fit(scores=lambda model, images: torch.stack([model(images.rot90(k, (2, 3))).softmax(1) for k in range(4)]).sum(0))


def crops_in_one_call():
    def scores(model, images):
        crops = torch.stack([images, images.flip(2), images.flip(3)], 1)
        return model(crops.flatten(0, 1)).view(len(images), 3, -1).mean(1)

    fit(scores=scores)


def halves_of_a_batch():
    fit(scores=lambda model, images: torch.cat([model(half) for half in images.chunk(2)]))


def adjusted_logits():
    fit(scores=lambda model, images: model(images) + torch.tensor([2.0, 0, 0, -1]))


def forward_by_name():
    fit(scores=lambda model, images: model.forward(images).exp())


def body_and_head():
    fit(scores=lambda model, images: model.head(model.body(images)))


def numpy_afterwards():
    def evaluate(model, loader, epoch):
        model.eval()
        with torch.no_grad():
            outputs = [model(images).softmax(1).cpu().numpy() for images, _, _ in loader]
        report(epoch, (np.concatenate(outputs).argmax(1) == VAL.tensors[1].numpy()).sum(), len(VAL))

    fit(evaluate, val=TensorDataset(*VAL.tensors, torch.arange(len(VAL))))


def labels_from_one():
    def evaluate(model, loader, epoch):
        with torch.no_grad():
            hits = [torch.max(model.eval()(images), 1)[1].eq(labels - 1).sum().item() for images, labels in loader]
        report(epoch, sum(hits), len(VAL))

    fit(evaluate, Net(CLASSES + 1), val=TensorDataset(VAL.tensors[0], VAL.tensors[1] + 1))


def two_classes(threshold=0.5):
    def evaluate(model, loader, epoch):
        with torch.no_grad():
            hits = [((model.eval()(x).squeeze(1).sigmoid() > threshold) == y).sum() for x, y in loader]
        report(epoch, sum(hits), 61)

    def loss(logits, labels):
        return F.binary_cross_entropy_with_logits(logits.squeeze(1), labels.float())

    fit(evaluate, Net(1), noisy_images(96, 1, classes=2), noisy_images(61, 2, classes=2), loss)


def without_eval_or_no_grad():
    def evaluate(model, loader, epoch):
        report(epoch, sum((model(images).argmax(1) == labels).sum() for images, labels in loader), len(VAL))

    fit(evaluate)


def flat_images():
    fit(model=Flat(), scores=lambda model, images: model(images.view(len(images), -1)))


class Flat(nn.Linear):
    def __init__(self):
        super().__init__(432, CLASSES)

    def forward(self, images):
        return super().forward(images.flatten(1))


class Stream(IterableDataset):
    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        return (VAL[index] for index in range(worker.id, len(VAL), worker.num_workers))


def stream():
    fit(val=Stream(), options={"num_workers": 2})


def training_stream():
    class Training(IterableDataset):
        def __iter__(self):
            return iter(TRAIN)

    train_loader = DataLoader(Training(), 16)
    by_epochs(lambda _: train_loader)


def one_batch():
    fit(val=Subset(VAL, range(13)))


def ahead(loader):
    waiting = []
    for images, labels in loader:
        waiting.append((images.double().float(), labels.clone()))
        if len(waiting) > 2:
            yield waiting.pop(0)
    yield from waiting


def by_steps():
    model, step = Net(), 0
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train_loader, val_loader = DataLoader(TRAIN, 12), DataLoader(VAL, 16)
    next(iter(train_loader))
    validate(model, ahead(val_loader), 0)
    for _ in range(2):
        for batch in ahead(train_loader):
            train_epoch(model, optimizer, [batch])
            if (step := step + 1) % 2:
                # A quick look, which is broken off.
                with torch.no_grad():
                    model.eval()(next(iter(val_loader))[0])
            else:
                validate(model, ahead(val_loader), step / 8)


def several_models_and_loaders():
    model = Net()
    model_ema = copy.deepcopy(model).eval()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train_loader, val_loader, test_loader = (DataLoader(data, 16) for data in (TRAIN, VAL, TEST))
    for epoch in (1, 2, 3):
        train_epoch(model, optimizer, train_loader)
        for average, weight in zip(model_ema.parameters(), model.parameters(), strict=True):
            average.data.lerp_(weight.data, 0.4)
        validate(model, train_loader, epoch, "train")
        validate(model, test_loader, epoch, "test")
        validate(model_ema, val_loader, epoch, "ema")
        validate(model, val_loader, epoch)


def best_weights_again():
    first = {}

    def evaluate(model, loader, epoch):
        validate(model, loader, epoch)
        first.setdefault("weights", copy.deepcopy(model.state_dict()))
        if epoch == 3:
            validate(model, loader, epoch, "none")
            model.load_state_dict(first["weights"])
            validate(model, loader, epoch, "none")

    fit(evaluate)


def best_weights_after_more_training():
    first = {}

    def evaluate(model, loader, epoch):
        if epoch == 3:
            model.load_state_dict(first["weights"])
        validate(model, loader, epoch, "none" if epoch == 3 else "")
        first.setdefault("weights", copy.deepcopy(model.state_dict()))

    fit(evaluate)


def by_iterations(batches, batches_in_epoch=8, steps_per_batch=1):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for done, batch in zip(range(1, 26), batches, strict=False):
        train_epoch(model, optimizer, [batch] * steps_per_batch)
        if done % 5 == 0:
            validate(model, DataLoader(VAL, 16), done / batches_in_epoch)


def cycled():
    by_iterations(itertools.cycle(DataLoader(TRAIN, 12)))


def cycled_with_two_steps():
    by_iterations(itertools.cycle(DataLoader(TRAIN, 12)), steps_per_batch=2)


def listed():
    by_iterations(list(DataLoader(TRAIN, 12)) * 4)


def endless_sampler():
    by_iterations(DataLoader(TRAIN, 12, sampler=itertools.cycle(range(len(TRAIN)))))


def second_training_loader():
    model, few = Net(), DataLoader(Subset(TRAIN, range(25)), 5)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    train_loader, labelled = DataLoader(TRAIN, 16), iter(few)
    for epoch in (1, 2, 3, 4):
        for _ in train_loader:
            try:
                batch = next(labelled)
            except StopIteration:
                labelled = iter(few)
                batch = next(labelled)
            train_epoch(model, optimizer, [batch])
        validate(model, DataLoader(VAL, 16), epoch)


def by_epochs(batches_of_epoch):
    model = Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in (1, 2, 3):
        train_epoch(model, optimizer, batches_of_epoch(epoch))
        validate(model, DataLoader(VAL, 16), epoch)


def chained_loaders():
    loaders = DataLoader(TRAIN, 16), DataLoader(TEST, 16)
    by_epochs(lambda _: itertools.chain(*loaders))


def interleaved_loaders():
    loaders = DataLoader(TRAIN, 16), DataLoader(TEST, 16)

    def batches(_):
        iterators = [iter(loader) for loader in loaders]
        return (next(iterators[which]) for which in (0, 0, 1, 0, 1, 0, 0, 0, 1))

    by_epochs(batches)


def another_loader_later():
    loaders = DataLoader(TEST, 16), DataLoader(TRAIN, 16)
    by_epochs(lambda epoch: loaders[epoch > 1])


def stream_in_slices():
    class Endless(IterableDataset):
        def __iter__(self):
            return itertools.cycle(TRAIN)

    loader = DataLoader(Endless(), 16)
    by_epochs(lambda _: itertools.islice(loader, 5))


def final_test():
    first = {}

    def evaluate(model, loader, epoch):
        validate(model, loader, epoch)
        first.setdefault("weights", copy.deepcopy(model.state_dict()))

    model, test_loader = fit(evaluate), DataLoader(TEST, 16)
    model.load_state_dict(first["weights"])
    validate(model, test_loader, 1, "test")


def in_turn():
    """Not for `FOLLOWED`, since it makes two runs."""
    models = Net(), Net()
    for epoch, (name, model) in itertools.product((1, 2, 3), zip("ab", models, strict=True)):
        train_epoch(model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(TRAIN, 16))
        validate(model, DataLoader(VAL, 16), epoch, name)


def steps_after_the_epoch():
    def evaluate(model, loader, epoch):
        train_epoch(model, torch.optim.SGD(model.parameters(), 0.01), [TRAIN[:8]] * 4)
        validate(model, loader, epoch)

    fit(evaluate)


def batch_norm_update():
    train_loader = DataLoader(TRAIN, 16)

    def evaluate(model, loader, epoch):
        torch.optim.swa_utils.update_bn(train_loader, model)
        validate(model, loader, epoch)

    fit(evaluate)


def other_labels_later():
    coarse = TensorDataset(VAL.tensors[0], VAL.tensors[1] % 2)
    loaders = [DataLoader(coarse, 16), DataLoader(VAL, 16)]
    fit(lambda model, _, epoch: validate(model, loaders[epoch > 1], epoch, "val" if epoch > 1 else ""))


def teacher():
    wise, model = Net().eval(), Net()
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for epoch in (1, 2, 3):
        model.train()
        for images, labels in DataLoader(TRAIN, 16):
            with torch.no_grad():
                soft = wise(images).softmax(1)
            optimizer.zero_grad()
            logits = model(images)
            (F.cross_entropy(logits, labels) + 0.1 * F.cross_entropy(logits, soft)).backward()
            optimizer.step()
        validate(model, DataLoader(VAL, 16), epoch)


def saliency():
    def evaluate(model, loader, epoch):
        correct = 0
        for images, labels in loader:
            logits = model.eval()(images.requires_grad_())
            F.cross_entropy(logits, labels).backward()
            correct += (logits.argmax(1) == labels).sum()
        report(epoch, correct, len(VAL))

    fit(evaluate)


def progressive():
    def evaluate(model, _, epoch):
        images = F.interpolate(VAL.tensors[0], size=(12, 12) if epoch == 1 else (16, 20))
        validate(model, DataLoader(TensorDataset(images, VAL.tensors[1]), 16), epoch)

    fit(evaluate)


def random_validation():
    fit(scores=lambda model, images: model(images + torch.randn_like(images)))


def rate_search():
    model = Net()
    start = copy.deepcopy(model.state_dict())
    batches = iter(DataLoader(TRAIN, 16))
    train_epoch(model, torch.optim.SGD(model.parameters(), 0.1), [next(batches) for _ in range(4)])
    model.load_state_dict(start)
    fit(model=model)


def own_threshold():
    two_classes(threshold=0.1)


def soft_targets():
    def targets(data):
        return TensorDataset(data.tensors[0], data.tensors[0][:, 0, 0, :CLASSES].sigmoid())

    def evaluate(model, loader, _):
        with torch.no_grad():
            sum(F.binary_cross_entropy_with_logits(model.eval()(images), labels) for images, labels in loader)

    fit(evaluate, train=targets(TRAIN), val=targets(VAL), loss=F.binary_cross_entropy_with_logits)


def only_features():
    fit(lambda model, loader, _: [model.eval().body(images).detach().numpy() for images, _ in loader])


def nearest_neighbour():
    def evaluate(model, loader, _):
        with torch.no_grad():
            bank = model.eval().body(TRAIN.tensors[0])
            sum((TRAIN.tensors[1][(model.body(x) @ bank.T).argmax(1)] == y).sum() for x, y in loader)

    fit(evaluate)


def without_labels():
    fit(
        lambda model, loader, _: [model.eval()(x).argmax(1) for x, _ in loader],
        val=TensorDataset(VAL.tensors[0], torch.zeros(61)),
    )


def skips_batches():
    fit(lambda model, loader, _: [model.eval()(x).argmax(1) for index, (x, _) in enumerate(loader) if index != 1])


def run(name):
    torch.manual_seed(sum(name.encode()))
    print(f"begins {name}", flush=True)
    print(f"begins {name}", file=sys.stderr, flush=True)
    globals()[name]()
    sys.stdout.flush()
    # What the end of a script would do.
    torch.save({}, "last.pt")


if __name__ == "__main__":
    run_each(run)
