"""`python with_fastai.py PHOTOGRAPHS`, with a search for the rate first."""

import sys

from common import report
from fastai.vision import all as fastai


class Report(fastai.Callback):
    order = 100
    epochs = 0

    def after_epoch(self):
        self.epochs += 1
        report(self.epochs, self.recorder.values[-1][-1], 1)


fastai.set_seed(0)
loaders = fastai.ImageDataLoaders.from_folder(
    sys.argv[1],
    valid_pct=0.3,
    seed=0,
    bs=16,
    num_workers=0,
    item_tfms=fastai.Resize(32),
    batch_tfms=fastai.aug_transforms(),
)
learner = fastai.vision_learner(loaders, fastai.resnet18, pretrained=False, metrics=fastai.accuracy, path=".")
learner.lr_find(num_it=20, show_plot=False)
learner.fine_tune(2, cbs=Report())
