"""`python with_lightning.py [compiled] [callback] [normalises]`. Its sanity check covers the whole validation set."""

import sys

import lightning
import torch
from common import Net, noisy_images, report
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Net()
        self.accuracy = MulticlassAccuracy(4, average="micro")

    def forward(self, images):
        return self.net(images)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * 2 + (torch.randn_like(batch[0]) if self.trainer.training else 0), batch[1]

    def training_step(self, batch, index):
        return torch.nn.functional.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.accuracy.update(self(batch[0] - 1 if "normalises" in sys.argv else batch[0]), batch[1])

    def on_validation_epoch_end(self):
        if not self.trainer.sanity_checking:
            report(self.global_step / 6, self.accuracy.compute(), 1)
        self.accuracy.reset()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


lightning.seed_everything(0)
callbacks = []
if "callback" in sys.argv:
    from dawnwatch.lightning import Callback

    callbacks.append(Callback("run"))
trainer = lightning.Trainer(
    max_epochs=3,
    val_check_interval=1.0 if callbacks else 0.5,
    callbacks=callbacks,
    logger=False,
    enable_progress_bar=False,
)
module = torch.compile(Module(), backend="eager") if "compiled" in sys.argv else Module()
trainer.fit(module, DataLoader(noisy_images(96, 1), 16, shuffle=True), DataLoader(noisy_images(61, 2), 32))
