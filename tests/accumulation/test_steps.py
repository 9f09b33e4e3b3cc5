from pathlib import Path

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from pyloader import Loader, UsageError, accumulate, accumulate_batches

from support import torchrun, write
from toy_model import assert_gradient, loss_of, make_batch, make_model, tokens


@pytest.mark.parametrize(
    ("counts", "options"),
    [
        ([50] * 10, {"n": 4}),
        ([50] * 10, {"max_rows": 3}),
        ([10, 100], {"n": 2, "weight": tokens}),
        ([0, 10, 100, 0, 0], {"n": 5, "weight": tokens}),
        ([30, 60, 20, 90, 5], {"max_weight": 100, "weight": tokens}),
    ],
)
def test_the_gradient_is_the_unsplit_batchs(counts, options):
    model, batch = make_model(), make_batch(counts)
    loss = sum(micro.backward(loss_of(model, micro.batch)) for micro in accumulate(batch, model=model, **options))
    assert loss.item() == pytest.approx(loss_of(model, batch).item(), abs=1e-12)
    assert_gradient(model, batch)


def test_seven_batches_in_windows_of_four():
    model, batches, steps = make_model(), [make_batch([20] * (1 + i % 3), i) for i in range(7)], []
    for micro in accumulate_batches(iter(batches), 4, model=model):
        micro.backward(loss_of(model, micro.batch))
        if micro.is_last:
            assert_gradient(model, *batches[4 * len(steps) :][:4])
            steps.append(micro.index + 1)
    assert steps == [4, 3]


def test_a_checkpoint_at_the_last_piece_loses_no_batch(records):
    loader = Loader(records, 100)
    positions = [loader.state_dict()["position"] for micro in accumulate_batches(loader, 4) if micro.is_last]
    assert positions == [400, 800, 1003]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_with_no_weight_at_all_gives_zeros(reentrant):
    model, batch = make_model(), make_batch([0, 0])
    for micro in accumulate(batch, 2, weight=tokens):
        loss = loss_of(lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=reentrant), micro.batch)
        assert micro.is_last and loss.isnan() and micro.backward(loss) == 0
    assert all(parameter.grad.eq(0).all() for parameter in model.parameters())
    loss_of(model, batch := make_batch([5])).backward()
    assert_gradient(model, batch)


@pytest.mark.slow
def test_with_a_scaler_and_a_compiled_model():
    model, batch, scaler = make_model(), make_batch([10, 100, 3]), torch.amp.GradScaler("cpu")
    compiled = torch.compile(model, backend="aot_eager")
    for micro in accumulate(batch, 2, model=compiled, weight=tokens, scaler=scaler):
        micro.backward(loss_of(compiled, micro.batch))
    scaler.unscale_(torch.optim.SGD(model.parameters()))
    assert_gradient(model, batch)


def test_under_autocast():
    model, plain, batch = make_model().float(), make_model(), make_batch([10, 100, 3])
    loss_of(plain, batch).backward()
    for micro in accumulate({**batch, "x": batch["x"].float()}, 3, weight=tokens):
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, micro.batch)
        micro.backward(loss)
    torch.testing.assert_close(model[0].weight.grad.double(), plain[0].weight.grad, rtol=0.05, atol=0.02)


def test_bad_options_raise_at_the_call():
    for options in ({"sync": "never"}, {"model": len}, {"group": object()}, {"shared": ["y"]}):
        with pytest.raises(UsageError):
            accumulate(make_batch([1]), 2, **options)
    with pytest.raises(UsageError, match="pass a weight function"):
        list(accumulate_batches([(torch.zeros(2), torch.zeros(3))], 2))


@pytest.mark.slow
def test_two_real_ranks_under_ddp_and_fsdp2():
    assert torchrun(2, Path(__file__).with_name("two_ranks.py")).count("checked") == 2


@pytest.mark.slow
def test_a_process_group_with_no_backend_named(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import torch, pyloader\n"
        "torch.distributed.init_process_group()\n"
        "rows = 1 + 2 * torch.distributed.get_rank()\n"
        "for model in (None, torch.nn.Linear(1, 1)):\n"
        "    assert [micro.scale for micro in pyloader.accumulate(torch.ones(rows), 1, model=model)] == [rows / 2]\n"
        "print('checked')\n"
    )
    assert torchrun(2, script).count("checked") == 2


def test_the_manuals_recipe_gives_fillers_no_weight(tmp_path):
    x = torch.arange(7.0)
    loader = Loader(write(tmp_path, ({"x": row} for row in x)), 3, pad_last=True, mask_key="real", device="cpu")
    weight = torch.ones((), requires_grad=True)
    for micro in accumulate_batches(loader, 3, weight=lambda batch: batch["real"].sum()):
        micro.backward((weight * micro.batch["x"])[micro.batch["real"]].mean())
    assert weight.grad == pytest.approx(x.mean())


def test_a_batch_with_as_many_views_as_rows_is_counted():
    batches = [{"views": [torch.zeros(rows, 5)] * 2, "label": torch.zeros(rows)} for rows in (4, 2)]
    assert [micro.weight for micro in accumulate_batches(batches, 2)] == [4, 2]
    for unclear in ({"views": batches[0]["views"]}, {**batches[0], "label": torch.zeros(3)}):
        with pytest.raises(UsageError, match="pass a weight function"):
            next(accumulate_batches([unclear], 1))


def test_batches_of_a_source_that_refills_one_buffer():
    buffer = torch.zeros(2)
    loader = torch.utils.data.DataLoader(range(7), collate_fn=lambda rows: buffer.fill_(rows[0]))
    for source in (({"x": buffer.fill_(i)} for i in range(7)), loader):
        batches = (micro.batch for micro in accumulate_batches(source, 3))
        assert [(batch if source is loader else batch["x"])[0].item() for batch in batches] == list(range(7))
