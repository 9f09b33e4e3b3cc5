"""Evaluates with Trainer under torchrun. Each sample's loss and prediction tell its index."""

import sys

import numpy as np
import pyarrow as pa
import torch
import transformers

from pyloader import Budget, Dataset, Loader
from pyloader.integrations.transformers import Trainer
from pyloader.transforms import Pad


class Model(torch.nn.Linear):
    def forward(self, tokens, labels):
        return {"loss": labels.double().square().mean(), "logits": tokens}


def trainer(measure, **options):
    settings = transformers.TrainingArguments(sys.argv[1], use_cpu=True, report_to=[], disable_tqdm=True, **options)
    return Trainer(Model(1, 1), settings, compute_metrics=measure)


def in_pieces(found, compute_result):
    pieces.extend(found.label_ids.tolist())
    return {"sum": sum(pieces)} if compute_result else None


whole = Dataset(pa.table({"tokens": [[i + 1] * (1 + i * 5 % 7) for i in range(26)], "labels": range(26)}))
for size, batch_size, options in [
    (26, 4, {}),
    (26, 4, {"pad_last": True}),
    (26, 1, {"shuffle": True}),
    (2, 4, {}),
    (26, Budget("tokens", 14), {}),
    (2, Budget("tokens", 14), {}),
]:
    loader = Loader(whole.select(range(size)), batch_size, transforms={"tokens": Pad(0)}, **options)
    output = trainer(lambda found: {"in_order": found.label_ids.tolist() == list(range(size))}).predict(loader)  # noqa: B023
    assert output.label_ids.tolist() == (output.predictions[:, 0] - 1).tolist() == list(range(size))
    assert (output.predictions > 0).sum(1).tolist() == whole.lengths("tokens")[:size].tolist()
    assert output.metrics["test_in_order"] and np.isclose(output.metrics["test_loss"], np.mean(np.arange(size) ** 2))
    pieces = []
    metrics = trainer(in_pieces, batch_eval_metrics=True).evaluate({"held": loader})
    assert metrics["eval_held_sum"] == sum(range(size))
print("agrees")
torch.distributed.destroy_process_group()
