"""What `dawnwatch run` puts into a script's Python. It gathers facts, and `crates/watcher` decides what they mean.

The command carries a copy of this package, so it works with any Python that has PyTorch. Import only `_worker` and
`_descriptors` of dawnwatch here. `dawnwatch.Run` uses the last four modules too.

| Module | Job |
|---|---|
| `sitecustomize`, `patches` | getting in, and PyTorch's functions that are wrapped for good |
| `watcher` | what follows from each event |
| `progress` | steps and epochs, from backward passes and loaders |
| `interception` | seeing a validation's calls and operations, only while one may be going on |
| `observing` | a pass's batches, and the calls of models on them |
| `tracing` | which batch and which calls a tensor comes from, and what the script does with it |
| `readings` | from that, the logits and the labels that the script's own accuracy rests on |
| `passes`, `reporting` | one pass over a loader, and sending it |
| `models`, `loaders` | what is known of each |
| `tensors`, `labels`, `datasets`, `channel` | looking into batches and data sets, and talking to the command |
"""
