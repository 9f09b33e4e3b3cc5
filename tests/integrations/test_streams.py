"""The frameworks train from streams, resume them without a replay, and evaluate from them."""

import accelerate
import lightning
import pytest
import torch
import transformers

import pyloader
from pyloader import Loader, UsageError, pack, repeat, stream
from pyloader.integrations.transformers import Trainer

from corpora import with_small_groups, write_shards
from lightning_jobs import Estimating, Recorder, trainer_with


@pytest.fixture
def read():
    return []


@pytest.fixture
def documents(tmp_path, monkeypatch, read):
    with_small_groups(monkeypatch)
    return stream(write_shards(tmp_path / "shards", [150, 150])).map(lambda row: read.append(row["id"]) or row)


def test_trainer(documents, tmp_path, read):
    rows = pack(documents.map(lambda row: {"tokens": [1 + n % 50 for n in row["tokens"]]}), "tokens", 16, separator=0)
    settings = transformers.TrainingArguments(
        str(tmp_path), per_device_train_batch_size=4, num_train_epochs=3, save_steps=7, use_cpu=True, report_to=[]
    )

    def trainer(source):
        torch.manual_seed(0)
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=51, n_embd=8, n_layer=1, n_head=1))
        return Trainer(model, settings, train_dataset=Loader(source, 4, shuffle=True, lanes=2))

    (unbroken := trainer(repeat(rows, 32))).train()
    first = read[0]
    read.clear()
    (resumed := trainer(repeat(rows, 32))).train(str(tmp_path / "checkpoint-14"))
    assert all(map(torch.equal, unbroken.model.parameters(), resumed.model.parameters())) and first not in read
    count = len(list(rows))
    losses = [resumed.evaluate(Loader(source, 4))["eval_loss"] for source in (rows, repeat(rows, count))]
    assert losses[0] == losses[1] > 0
    settings.max_steps = 9
    with pytest.raises(UsageError, match="repeat"):
        trainer(rows)


@pytest.mark.parametrize("module", [Recorder, Estimating])
@pytest.mark.parametrize("when", [{"every_n_train_steps": 25}, {"every_n_epochs": 2}])
def test_lightning(documents, tmp_path, read, module, when):
    ids = documents.map(lambda row: row["id"])

    def fit(source, *callbacks, resume=None):
        held_out = Loader(stream([0], lambda _: range(9)), 4)
        trainer_with(*callbacks).fit(
            model := module(), Loader(source, 4, shuffle=True, lanes=2), held_out, ckpt_path=resume
        )
        return model.seen

    unbroken = fit(repeat(ids, 60), lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "saved", **when))
    first = read[0]
    read.clear()
    assert fit(repeat(ids, 60), resume=tmp_path / "saved.ckpt") == unbroken and first not in read
    assert len({i for batch in unbroken for i in batch}) == 180
    with pytest.raises(UsageError, match="repeat"):
        fit(ids)


def test_lightning_validates_on_the_same_rows(documents):
    ids, model = documents.map(lambda row: row["id"]), Recorder()
    validated = []
    model.validation_step = lambda batch: validated.append(batch.tolist())
    trainer_with().fit(model, *(Loader(repeat(ids, 4), 4, shuffle=True, lanes=2) for _ in range(2)))
    assert validated == [model.seen[0]] * 4 != model.seen


def test_accelerate(documents):
    for source, count in (documents, 300), (repeat(documents, 70), 70):
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
        model, loader = pyloader.prepare(
            torch.nn.Linear(1, 1), Loader(source, 8, shuffle=True), accelerator=accelerator
        )
        ids, stepped = [], []
        for batch in loader:
            with accelerator.accumulate(model):
                ids += accelerator.gather_for_metrics(batch["id"]).tolist()
                stepped.append(accelerator.sync_gradients)
        assert len(ids) == count and stepped[-1] and sum(stepped) == -(-count // 32)
