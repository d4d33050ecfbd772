"""`python with_folds.py PHOTOGRAPHS`, as for a contest: a table of files, two folds, OpenCV and albumentations."""

import sys
from pathlib import Path

import albumentations as A
import cv2
import numpy as np
import pandas as pd
import torch
from albumentations.pytorch import ToTensorV2
from common import Net, report
from torch.utils.data import DataLoader, Dataset


class Photographs(Dataset):
    def __init__(self, table, transform):
        self.table = table.reset_index(drop=True)
        self.transform = transform

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        row = self.table.iloc[index]
        return self.transform(image=cv2.imread(row.path))["image"], torch.tensor(row.target)


def main():
    torch.manual_seed(0)
    paths = sorted(Path(sys.argv[1]).glob("*/*.jpg"))
    table = pd.DataFrame(
        {"path": map(str, paths), "target": pd.factorize(np.array([it.parent.name for it in paths]))[0]}
    )
    table["fold"] = np.random.default_rng(0).permutation(len(table)) % 2
    plain = [A.Resize(24, 32), A.Normalize(), ToTensorV2()]
    for fold in (0, 1):
        print(f"begins fold{fold}")
        train_set = Photographs(table[table.fold != fold], A.Compose([A.HorizontalFlip(), *plain]))
        valid_loader = DataLoader(Photographs(table[table.fold == fold], A.Compose(plain)), 32, num_workers=1)
        model = Net(6)
        optimizer = torch.optim.AdamW(model.parameters(), 0.003)
        for epoch in (1, 2):
            model.train()
            for images, targets in DataLoader(train_set, 16, shuffle=True, drop_last=True):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(images), targets).backward()
                optimizer.step()
            model.eval()
            predictions = []
            for images, _ in valid_loader:
                with torch.no_grad():
                    predictions.append(model(images).softmax(1).to("cpu").numpy())
            truth = table[table.fold == fold].target.to_numpy()
            report(epoch, (np.concatenate(predictions).argmax(1) == truth).sum(), len(truth))


if __name__ == "__main__":
    main()
