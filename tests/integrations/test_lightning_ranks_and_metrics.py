"""Under Lightning, each rank gets its share, and evaluation counts each sample once."""

import lightning
import numpy as np
import pytest
import torch
from torch.utils.data import DistributedSampler

from pyloader import Loader, UsageError, prefetch

from lightning_jobs import Recorder, fit, trainer_with
from support import write

pytestmark = pytest.mark.filterwarnings("ignore")


def test_a_data_loader_that_prefetch_hides_from_sharding_is_refused(monkeypatch):
    def fit_on_two_ranks(sampler=None, **options):
        trainer = trainer_with(max_epochs=1, **options)
        trainer.fit(model := Recorder(), prefetch(torch.utils.data.DataLoader(range(4), 2, sampler=sampler), "cpu"))
        return model.seen

    monkeypatch.setattr(lightning.Trainer, "world_size", 2)
    with pytest.raises(UsageError, match="cannot shard a DataLoader inside prefetch"):
        fit_on_two_ranks()
    assert fit_on_two_ranks(DistributedSampler(range(4), 2, 1, shuffle=False)) == [[1, 3]]
    assert fit_on_two_ranks(use_distributed_sampler=False) == [[0, 1], [2, 3]]


def test_ranks_that_share_a_model_must_share_their_batches(data, monkeypatch):
    monkeypatch.setattr(lightning.Trainer, "distributed_sampler_kwargs", {"num_replicas": 2, "rank": 1})
    monkeypatch.setattr(lightning.Trainer, "world_size", 4)
    with pytest.raises(UsageError, match="rank=1, world_size=2"):
        fit(data)


class Evaluating(Recorder):
    def __init__(self):
        super().__init__()
        self.loops = []

    def on_validation_epoch_start(self):
        self.loops.append([])

    def validation_step(self, batch):
        self.loops[-1] += batch.tolist()

    on_test_epoch_start = on_predict_epoch_start = on_validation_epoch_start
    test_step = predict_step = validation_step


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("limit", [3, 6])
def test_each_evaluation_starts_at_the_beginning(long_and_short, shuffle, limit):
    limits = {f"limit_{stage}_batches": limit for stage in ("train", "val", "test", "predict")}
    trainer, model = trainer_with(max_epochs=1, val_check_interval=1, **limits), Evaluating()
    trained, held, fresh = (Loader(long_and_short[0], 4, shuffle=one) for one in (True, shuffle, shuffle))
    trainer.fit(model, trained, held)
    for run in (trainer.validate, trainer.test, trainer.test, trainer.predict):
        run(model, held)
    first, second = (torch.cat(list(fresh)).tolist()[: 4 * limit] for _ in range(2))
    assert model.loops == [first[:8], *[first] * limit, *[second] * 4]


def test_a_ragged_batch_is_weighed_by_its_rows(tmp_path):
    class Lengths(Recorder):
        def validation_step(self, batch):
            self.log("length", batch["tokens"].lengths.float().mean())

    data = write(tmp_path, ({"tokens": np.arange(1 + i)} for i in range(10)))
    assert trainer_with().validate(Lengths(), Loader(data, 4), verbose=False) == [{"length": 5.5}]
