"""causal_inputs on a real Llama, against each example alone; and TRL's SFTTrainer."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers
import trl

from pyloader import Array, Budget, Loader, UsageError, pack, split_batch
from pyloader.integrations.transformers import LoaderMixin, causal_inputs
from pyloader.transforms import Cast, Pad

from support import write

COLUMNS = ["input_ids", "labels"]


def llama(attention="sdpa"):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=64, initializer_range=0.3, attn_implementation=attention, **sizes)
    return transformers.LlamaForCausalLM(config)


@pytest.fixture(scope="module")
def chats(tmp_path_factory):
    """Every other one has a prompt that is not trained on."""
    texts = [np.random.default_rng(n).integers(1, 64, n) for n in [7, 1, 12, 3, 16, 1, 1, 9, 5, 2, 11, 6]]
    samples = (
        {"input_ids": ids, "labels": np.where(np.arange(len(ids)) < i % 2 * 3, -100, ids)}
        for i, ids in enumerate(texts)
    )
    schema = {"input_ids": Array("uint16", (None,)), "labels": Array("int32", (None,))}
    return write(tmp_path_factory.mktemp("chats"), samples, schema=schema)


def summed(model, **inputs):
    output = model(**inputs, num_items_in_batch=1)
    return output.logits, output.loss


def alone(model, sample, labels="labels"):
    ids, targets = (torch.from_numpy(sample[key]).long()[None] for key in ("input_ids", labels))
    return summed(model, input_ids=ids, labels=targets)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("columns", [COLUMNS, COLUMNS[:1]], ids=["labels", "tokens alone"])
@torch.no_grad()
def test_a_packed_example_has_the_logits_and_loss_that_it_has_alone(chats, attention, columns):
    model, packed = llama(attention), pack(chats, columns, 20, split=False, pad=5)
    (batch,) = Loader(packed, 99, device="cpu")
    assert batch["padding"].max() > 1
    logits, loss = summed(model, **causal_inputs(batch))
    for row in range(len(packed)):
        expected = [alone(model, chats[index], columns[-1]) for index in packed.examples(row)]
        together = torch.cat([one[0] for one, _ in expected])
        torch.testing.assert_close(logits[row, : len(together)], together, atol=1e-4, rtol=1e-4)
        (piece,) = split_batch(batch, max_rows=1)[row : row + 1]
        torch.testing.assert_close(summed(model, **causal_inputs(piece))[1], sum(one for _, one in expected))
    torch.testing.assert_close(loss, sum(alone(model, sample, columns[-1])[1] for sample in chats))


def test_the_arguments_for_other_kernels_are_those_of_transformers_own_collator(chats):
    packed = pack(chats, "input_ids", int(chats.lengths("input_ids").sum()), split=False)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    expected = collator([{"input_ids": sample["input_ids"].tolist()} for sample in chats])
    found = causal_inputs(next(iter(Loader(packed, 1, device="cpu"))))
    torch.testing.assert_close(found, {**expected, "use_cache": False})


@pytest.mark.parametrize("side", ["right", "left", None])
@torch.no_grad()
def test_padded_and_ragged_rows(chats, side):
    model, steps = llama(), side and [Cast(torch.int64), Pad(-1, side=side, mask_key="attention_mask")]
    transforms = side and {"input_ids": steps, "labels": Pad(7, side=side)}
    (batch,) = Loader(chats, 14, transforms=transforms, pad_last=True, mask_key="real", device="cpu")
    loss = summed(model, **causal_inputs(batch, mask_key="real"))[1]
    torch.testing.assert_close(loss, sum(alone(model, sample)[1] for sample in chats))


def test_batches_that_tell_too_little(chats):
    with pytest.warns(UserWarning, match="one whole document"):
        causal_inputs({"tokens": torch.ones(2, 3)}, "tokens")
    (batch,) = Loader(pack(chats, "input_ids", 8), 99, columns=["input_ids", "seq_lens"])
    for message, given in [
        ("needs a packed batch's position_ids", batch),
        ("tokens in 'input_ids'", {"tokens": torch.ones(2, 3)}),
        ("a label each", {"input_ids": torch.ones(2, 3), "labels": torch.ones(2)}),
    ]:
        with pytest.raises(UsageError, match=message):
            causal_inputs(given)


class Tuner(LoaderMixin, trl.SFTTrainer):
    pass


def tuner(folder, loader, evaluated=None, **options):
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}
    settings = trl.SFTConfig(str(folder), per_device_train_batch_size=2, num_train_epochs=3, save_steps=1, **options)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")
    return Tuner(llama(), settings, None, loader, evaluated, processing_class=tokenizer)


@pytest.mark.parametrize("budgeted", [False, True])
def test_sft_trains_evaluates_and_resumes(chats, tmp_path, budgeted):
    def make():
        data, size = (chats, Budget("input_ids", 24)) if budgeted else (pack(chats, COLUMNS, 20, split=False), 2)
        return tuner(tmp_path, Loader(data, size, shuffle=True), Loader(chats, 99), dataset_kwargs=skipping)

    skipping = {"skip_prepare_dataset": budgeted}
    first, tokens = make(), sum((sample["labels"][1:] >= 0).sum() for sample in chats)
    before = first.evaluate()["eval_loss"]
    assert before == pytest.approx(sum(alone(llama(), sample)[1].item() for sample in chats) / tokens, rel=1e-4)
    first.train()
    assert first.evaluate(Loader(chats, 99))["eval_loss"] < before / 2
    (second := make()).train(str(tmp_path / "checkpoint-3"))
    torch.testing.assert_close(second.model.state_dict(), first.model.state_dict())


def test_sft_refuses_settings_that_a_loader_would_ignore(chats, tmp_path):
    with pytest.raises(UsageError, match="packing belongs to TRL"):
        tuner(tmp_path, Loader(chats, 2), packing=True)
