"""Run by torchrun: the metrics of Trainer, TRL and Lightning, where the ranks' batches are uneven or fillers."""

import sys

import lightning
import numpy as np
import pyarrow as pa
import tokenizers
import torch
import transformers
import trl
from trl.trainer.reward_trainer import DataCollatorForPreference

from pyloader import Budget, Dataset, Loader
from pyloader.integrations.transformers import LoaderMixin, Trainer
from pyloader.transforms import Pad


class Model(torch.nn.Linear):
    """Each sample's loss and prediction tell its index."""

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


class Rewards(LoaderMixin, trl.RewardTrainer):
    pass


torch.manual_seed(0)
sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
scorer = transformers.LlamaForSequenceClassification(transformers.LlamaConfig(vocab_size=16, num_labels=1, **sizes))
words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(16)}, "0"))
pairs = [{"chosen_ids": [1 + i], "rejected_ids": [15, 9 - i]} for i in range(8)]
collate = DataCollatorForPreference(0)
quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
rewards = Rewards(
    scorer,
    trl.RewardConfig(sys.argv[1], per_device_train_batch_size=3, num_train_epochs=1, **quiet),
    train_dataset=Loader(pairs, 3, collate_fn=collate),
    processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0"),
)
assert rewards.train().global_step == 1
for size in (8, 2):
    scores = scorer(**collate(pairs[:size])).logits.detach()
    rewards.evaluate(Loader(pairs[:size], 3, collate_fn=collate))
    logged = rewards.state.log_history[-1]
    assert np.isclose(logged["eval_mean_reward"], scores.mean(), atol=1e-6), logged
    assert np.isclose(logged["eval_loss"], -torch.sub(*scores.chunk(2)).sigmoid().log().mean()), logged


class Logging(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))

    def step(self, batch, stage):
        values = batch["value"].float()
        self.log(f"{stage} one", 1.0, sync_dist=True, on_epoch=True, on_step=False)
        self.log(f"{stage} mean", values.mean(), sync_dist=True, on_epoch=True, on_step=True)
        self.log(f"{stage} sum", values.sum(), sync_dist=True, on_epoch=True, on_step=False, reduce_fx="sum")
        return self.weight * values.sum()

    def training_step(self, batch):
        return self.step(batch, "train")

    def validation_step(self, batch):
        self.step(batch, "val")

    def test_step(self, batch):
        self.step(batch, "test")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False)
for size, batch_size, options in [(37, 4, {}), (7, 1, {"mask_key": "real"}), (2, 4, {"mask_key": "real"})]:
    numbers = Dataset(pa.table({"value": range(1, size + 1)}))
    job = lightning.Trainer(accelerator="cpu", devices=3, strategy="ddp", max_epochs=2, **quiet)
    job.fit(Logging(), Loader(numbers, batch_size), Loader(numbers, batch_size, **options))
    found = dict(job.callback_metrics) | job.test(Logging(), Loader(numbers, batch_size, **options), verbose=False)[0]
    for stage in ("val", "test", *["train"] * (not options)):
        values = [float(found[f"{stage} {name}"]) for name in ("one", "mean_epoch", "sum")]
        assert np.allclose(values, [1, (size + 1) / 2, size * (size + 1) / 2]), (size, stage, values)
print("agrees")
torch.distributed.destroy_process_group()
