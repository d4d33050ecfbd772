"""For `accelerate launch`, with dictionaries for batches and mixed precision."""

import torch
from accelerate import Accelerator
from common import Net, noisy_images, report
from torch.utils.data import DataLoader

torch.manual_seed(0)
accelerator = Accelerator(cpu=True, mixed_precision="bf16", gradient_accumulation_steps=2)
model = Net()
parts = [[{"image": image, "label": label} for image, label in noisy_images(*part)] for part in [(96, 1), (61, 2)]]
model, optimizer, train_dataloader, eval_dataloader = accelerator.prepare(
    model, torch.optim.Adam(model.parameters(), 0.01), DataLoader(parts[0], 8, shuffle=True), DataLoader(parts[1], 8)
)
for epoch in (1, 2, 3):
    model.train()
    for batch in train_dataloader:
        with accelerator.accumulate(model):
            accelerator.backward(torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]))
            optimizer.step()
            optimizer.zero_grad()
    model.eval()
    correct = 0
    for batch in eval_dataloader:
        with torch.no_grad():
            outputs = model(batch["image"])
        predictions, references = accelerator.gather_for_metrics((outputs.argmax(dim=-1), batch["label"]))
        correct += (predictions == references).sum()
    if accelerator.is_main_process:
        report(epoch, correct, 61)
