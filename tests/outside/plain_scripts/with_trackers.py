"""A script that has runs of its own in MLflow and W&B."""

import sys

import mlflow
import wandb
from loops import fit, validate

mlflow.set_tracking_uri(sys.argv[1])
mlflow.set_experiment("leaves")
with mlflow.start_run() as run, wandb.init(project="leaves", group="monday", name="first", mode="offline"):
    print(f"mlflow run {run.info.run_id}")

    def after_epoch(model, loader, epoch):
        validate(model, loader, epoch)
        mlflow.log_metric("own", epoch, step=epoch)
        wandb.log({"own": epoch})

    fit(after_epoch)
