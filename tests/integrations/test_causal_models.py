"""causal_inputs on a real Llama, against each example alone; and the trainers that use it."""

import sys

import accelerate
import datasets
import numpy as np
import pytest
import tokenizers
import torch
import transformers
import trl

from pyloader import Array, Budget, Loader, UsageError, mix, pack, split_batch
from pyloader.integrations.transformers import LoaderMixin, Trainer, causal_inputs, check_isolation
from pyloader.transforms import Cast, Pad

from support import unavailable, write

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
    (batch,) = Loader(pack(chats, "input_ids", 8), 99, columns=["input_ids", "seq_lens"])
    for message, given in [
        ("needs a packed batch's position_ids", batch),
        ("cannot tell documents or padding", {"input_ids": torch.ones(2, 3)}),
        ("tokens in 'input_ids'", {"tokens": torch.ones(2, 3)}),
        ("a label each", {"input_ids": torch.ones(2, 3), "labels": torch.ones(2)}),
    ]:
        with pytest.raises(UsageError, match=message):
            causal_inputs(given)


def arguments(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return kind(str(folder), **{**quiet, "per_device_train_batch_size": 99, "max_steps": 1, **options})


@pytest.mark.parametrize(
    "options",
    [{}, {"pad_last": True, "mask_key": "real"}, {"batch_transforms": causal_inputs}, {"index_key": "row"}],
    ids=lambda options: next(iter(options), "plain"),
)
def test_trainer_gives_a_causal_model_each_packed_example_as_if_alone(chats, tmp_path, options):
    packed, tokens = pack(chats, COLUMNS, 20, split=False), sum((sample["labels"][1:] >= 0).sum() for sample in chats)
    expected = sum(alone(llama(), sample)[1].item() for sample in chats) / tokens
    trainer = Trainer(llama(), arguments(tmp_path), train_dataset=Loader(packed, 99, **options))
    assert trainer.evaluate(Loader(packed, 99, **options))["eval_loss"] == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UsageError, match=r"pass Loader\(pack"):
        trainer.evaluate(packed)
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)


def test_trainer_finds_a_packs_tokens_and_needs_its_positions(chats, tmp_path):
    texts = write(tmp_path / "texts", ({"tokens": sample["input_ids"]} for sample in chats))
    rows = mix([pack(texts, "tokens", 20, split=False)], [1])
    expected = llama()(**causal_inputs(next(iter(Loader(rows, 99, device="cpu"))), "tokens")).loss.item()
    trainer = Trainer(llama(), arguments(tmp_path), train_dataset=Loader(rows, 99))
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-4)
    with pytest.raises(UsageError, match="needs a pack's position_ids and padding"):
        Trainer(llama(), arguments(tmp_path), train_dataset=Loader(rows, 99, columns=["tokens"]))


def tiny(name):
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4}
    hybrid = {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False} if name == "jamba" else {}
    config = transformers.AutoConfig.for_model(name, **sizes, **heads, **hybrid)
    return transformers.AutoModelForCausalLM.from_config(config)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt2", "mixtral"])
def test_the_check_of_isolation_passes_and_leaves_no_trace(name, dtype):
    model = tiny(name).to(dtype).train()
    model.lm_head.eval()
    modes, randomness = [module.training for module in model.modules()], torch.get_rng_state()
    check_isolation(model)
    assert [module.training for module in model.modules()] == modes and torch.get_rng_state().equal(randomness)


@pytest.mark.parametrize("name", ["bloom", "mpt", "mamba", "rwkv", "jamba"])
def test_a_model_that_mixes_packed_documents_is_refused(name):
    with pytest.raises(UsageError, match="cannot keep the documents of a packed row apart"):
        check_isolation(tiny(name))


def test_trainer_refuses_such_a_model_and_names_what_works(chats, tmp_path):
    def trainer(loader, **options):
        return Trainer(tiny("bloom"), arguments(tmp_path), train_dataset=loader, **options)

    packed = pack(chats, "input_ids", 20, split=False)
    for refused in (
        trainer(Loader(packed, 99)).train,
        trainer(Loader(packed, 99), to_inputs=causal_inputs).train,
        lambda: trainer(None).evaluate(Loader(packed, 99, batch_transforms=causal_inputs)),
    ):
        with pytest.raises(UsageError, match="cannot keep the documents of a packed row apart"):
            refused()
    padded = {"input_ids": Pad(0, mask_key="attention_mask"), "labels": Pad(-100)}
    assert trainer(Loader(chats, Budget("input_ids", 48), transforms=padded), to_inputs=causal_inputs).train()[1] > 0
    joined = trainer(Loader(packed, 99), to_inputs=lambda batch: dict.fromkeys(COLUMNS, batch["input_ids"].long()))
    assert joined.train()[1] > 0


def test_the_model_is_checked_once(chats, tmp_path):
    model, shapes, packed = llama(), [], pack(chats, COLUMNS, 20, split=False)
    model.register_forward_hook(lambda _, __, output: shapes.append(output.logits.shape[1]))
    trainer = Trainer(model, arguments(tmp_path, max_steps=2), train_dataset=Loader(packed, 99))
    trainer.train(), trainer.evaluate(Loader(packed, 99))
    assert shapes == [12] * 4 + [20] * 3


def test_packed_rows_are_refused_under_context_parallelism(chats, tmp_path, monkeypatch):
    packed, config = pack(chats, COLUMNS, 20, split=False), accelerate.ParallelismConfig(cp_size=2)
    trainer = Trainer(llama(), arguments(tmp_path))
    monkeypatch.setitem(accelerate.state.AcceleratorState._shared_state, "parallelism_config", config)
    for refused in (lambda: check_isolation(llama()), lambda: trainer.evaluate(Loader(packed, 99))):
        with pytest.raises(UsageError, match="context parallelism"):
            refused()


class Tuner(LoaderMixin, trl.SFTTrainer):
    pass


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(64)}, "0"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0")


def tuner(folder, loader, evaluated=None, **options):
    options |= {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "learning_rate": 0.01}
    settings = trl.SFTConfig(str(folder), per_device_train_batch_size=2, num_train_epochs=3, save_steps=1, **options)
    return Tuner(llama(), settings, None, loader, evaluated, processing_class=tokenizer())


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


def test_sft_takes_rows_of_one_length_unless_they_were_padded_with_no_mask(chats, tmp_path):
    rows = write(tmp_path / "rows", ({"input_ids": np.arange(i, i + 5)} for i in range(4)))
    tokens = torch.from_numpy(np.stack([row["input_ids"] for row in rows]))
    trainer = tuner(tmp_path, Loader(rows, 2))
    assert trainer.evaluate(Loader(rows, 4))["eval_loss"] == pytest.approx(llama()(tokens, labels=tokens).loss.item())
    with pytest.raises(UsageError, match="cannot tell documents or padding"):
        trainer.evaluate(Loader(chats, 4, columns=["input_ids"], transforms={"input_ids": Pad(0)}))


def test_sft_refuses_settings_that_a_loader_would_ignore(chats, tmp_path):
    with pytest.raises(UsageError, match="packing belongs to TRL"):
        tuner(tmp_path, Loader(chats, 2), packing=True)
    masked = write(tmp_path / "masked", [{"input_ids": [1, 2], "completion_mask": [0, 1]}])
    with pytest.raises(UsageError, match="completion_mask belongs to TRL"):
        tuner(tmp_path, Loader(masked, 2)).train()


@pytest.mark.parametrize("name", ["DPO", "Reward"])
def test_preference_trainers_train_as_from_their_own_dataset(tmp_path, name):
    theirs = getattr(trl, f"{name}Trainer")
    ours = type("Ours", (LoaderMixin, theirs), {})
    pairs = [{"prompt_ids": [1 + i], "chosen_ids": [9, 2 + i], "rejected_ids": [3] * (1 + i)} for i in range(6)]
    data = write(tmp_path / "pairs", pairs)
    collator = sys.modules[theirs.__module__].DataCollatorForPreference(0)

    class Unprepared(theirs):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    def make(kind, trained, held=None, **options):
        sizes = {"per_device_train_batch_size": 2, "per_device_eval_batch_size": 2, "max_steps": 4}
        options |= {"train_sampling_strategy": "sequential", "save_strategy": "steps", "save_steps": 2}
        settings = arguments(tmp_path, getattr(trl, f"{name}Config"), learning_rate=0.01, **sizes, **options)
        models = [llama(), llama()]
        if name == "Reward":
            models[0].config.num_labels = 1
            models = [transformers.LlamaForSequenceClassification(models[0].config)]
        return kind(*models, settings, None, trained, held, processing_class=tokenizer())

    plain = make(Unprepared, *[datasets.Dataset.from_list(pairs)] * 2)
    first, resumed = (make(ours, *(Loader(data, 2, collate_fn=collator) for _ in range(2))) for _ in range(2))
    plain.train(), first.train(), resumed.train(str(tmp_path / "checkpoint-2"))
    for trainer in (first, resumed):
        torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())
    assert first.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"])
    with pytest.raises(UsageError, match=r"Give the Loader collate_fn=.*DataCollatorForPreference"):
        make(ours, Loader(data, 2))
    if name == "DPO":
        with pytest.raises(UsageError, match="precompute_ref_log_probs belongs to TRL"):
            make(ours, Loader(data, 2, collate_fn=collator), precompute_ref_log_probs=True)


def test_a_trainer_that_arranges_its_own_batches_is_refused(chats):
    with pytest.raises(UsageError, match="KTOTrainer arranges its own batches"):
        type("Ours", (LoaderMixin, trl.KTOTrainer), {})(llama(), train_dataset=Loader(chats, 2))


def test_sentence_transformers_trains_as_from_its_own_dataset(tmp_path):
    try:
        import sentence_transformers as library
        from sentence_transformers.sentence_transformer import data_collator, losses, modules
    except ImportError:
        unavailable("sentence-transformers is not installed")
    ours = type("Ours", (LoaderMixin, library.SentenceTransformerTrainer), {})
    pairs = [{"anchor": str(1 + i), "positive": str(20 + i)} for i in range(6)]
    data = write(tmp_path / "pairs", pairs)

    def make(kind, source, **options):
        torch.manual_seed(0)
        model = library.SentenceTransformer(modules=[modules.StaticEmbedding(tokenizer(), None, 8)], device="cpu")
        if kind is ours:
            source = [Loader(data, 6, collate_fn=source and source(model.preprocess)) for _ in range(2)]
        options |= {"per_device_train_batch_size": 6, "max_steps": 3, "save_strategy": "steps", "save_steps": 2}
        settings = arguments(tmp_path, library.SentenceTransformerTrainingArguments, learning_rate=0.1, **options)
        return kind(model, settings, *source, losses.MultipleNegativesRankingLoss(model))

    collator = data_collator.SentenceTransformerDataCollator
    plain = make(library.SentenceTransformerTrainer, [datasets.Dataset.from_list(pairs)] * 2)
    first, resumed = make(ours, collator), make(ours, collator)
    plain.train(), first.train(), resumed.train(str(tmp_path / "checkpoint-2"))
    for trainer in (first, resumed):
        torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict(), atol=1e-4, rtol=1e-3)
    assert first.evaluate()["eval_loss"] == pytest.approx(plain.evaluate()["eval_loss"], rel=1e-3)
    for message, given, options in [
        ("Give the Loader collate_fn=.*SentenceTransformerDataCollator", None, {}),
        ("batch_sampler cannot apply", collator, {"batch_sampler": "no_duplicates"}),
        ("prompts cannot apply", collator, {"prompts": "query: "}),
        ("Give the Loader drop_last=True", collator, {"dataloader_drop_last": True}),
    ]:
        with pytest.raises(UsageError, match=message):
            make(ours, given, **options)
