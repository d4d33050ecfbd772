"""For `torchrun`. The first rank also validates alone, without a loader, which gives the truth."""

import sys

import torch
import torch.distributed as dist
from common import Net, noisy_images, report
from torch.utils.data import DataLoader, DistributedSampler

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(Net())
optimizer = torch.optim.Adam(model.parameters(), 0.01)
train_set, val_set = noisy_images(96, 1), noisy_images(61, 2)
train_loader = DataLoader(train_set, 16, sampler=DistributedSampler(train_set))
val_loader = DataLoader(val_set, 8, sampler=DistributedSampler(val_set, shuffle=True))
for epoch in range(1, int(sys.argv[1]) + 1):
    model.train()
    for images, labels in train_loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    model.eval()
    val_loader.sampler.set_epoch(epoch)
    with torch.no_grad():
        padded = sum((model(images).argmax(1) == labels).sum() for images, labels in val_loader)
        dist.all_reduce(padded)
        if dist.get_rank() == 0:
            report(epoch, (model.module(val_set.tensors[0]).argmax(1) == val_set.tensors[1]).sum(), len(val_set))
dist.destroy_process_group()
