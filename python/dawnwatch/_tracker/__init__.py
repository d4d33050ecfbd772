"""Sends an evaluator's rows to MLflow or W&B. It runs in a process of its own, and needs only their clients."""
