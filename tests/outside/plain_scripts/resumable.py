"""A script without a main guard, whose data are tensors in memory. It resumes from its own checkpoint.

It prints its weights' hash and its next random numbers at the end. Its arguments are NAME=VALUE.
"""

import hashlib
import os
import random
import sys
import time

import numpy as np
import torch
from common import Net, noisy_images, report
from torch.utils.data import DataLoader

options = {"epochs": 3, "seed": 0, "workers": 0, "pause": 0, "die_at": -1, "save_steps": 0}
options |= {name: float(value) for name, value in (word.split("=") for word in sys.argv[1:])}
for seed in (random.seed, np.random.seed, torch.manual_seed):
    seed(int(options["seed"]))
net = Net()
optimizer = torch.optim.SGD(net.parameters(), 0.02, momentum=0.9)
trainset, testset = noisy_images(96, 1), noisy_images(61, 2)
testloader = DataLoader(testset, 16, shuffle=True, num_workers=int(options["workers"]))
step = 0
if os.path.exists("checkpoint.pt"):
    saved = torch.load("checkpoint.pt")
    net.load_state_dict(saved["net"])
    optimizer.load_state_dict(saved["optimizer"])
    torch.set_rng_state(saved["random"])
    step = saved["step"]


def save():
    state = {
        "net": net.state_dict(),
        "optimizer": optimizer.state_dict(),
        "random": torch.get_rng_state(),
        "step": step,
    }
    torch.save(state, "checkpoint.tmp")
    os.replace("checkpoint.tmp", "checkpoint.pt")


batches = [range(start, start + 16) for start in range(0, 96, 16)]
while step < 6 * options["epochs"]:
    net.train()
    for images, labels in DataLoader(trainset, batch_sampler=batches[step % 6 :], num_workers=int(options["workers"])):
        if step == options["die_at"]:
            os._exit(9)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(net(images + 0.1 * torch.randn_like(images)), labels).backward()
        optimizer.step()
        step += 1
        time.sleep(options["pause"])
        if step == options["save_steps"]:
            save()
    net.eval()
    correct = 0
    with torch.no_grad():
        for images, labels in testloader:
            _, predicted = torch.max(net(images).data, 1)
            correct += (predicted == labels).sum().item()
    report(step // 6, correct, len(testset))
    save()
weights = b"".join(tensor.numpy().tobytes() for tensor in net.state_dict().values())
print(hashlib.sha256(weights).hexdigest(), random.random(), np.random.rand(), torch.rand(1).item(), sys.path[1:])
