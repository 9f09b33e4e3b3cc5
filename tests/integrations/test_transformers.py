import accelerate
import pytest
import torch
import transformers

import pyloader
from pyloader import Loader, StateError, UsageError
from pyloader.integrations.transformers import Trainer, causal_inputs

from support import FRAMEWORKS, TESTS, run_python, torchrun, write


class Recorder(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.seen = []

    def forward(self, id):
        self.seen += id.tolist()
        return {"loss": self.weight.sum() * id.sum()}


def settings(folder, batch_size=4, together=2, **options):
    options = {
        "num_train_epochs": 2,
        "save_steps": 1,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        **options,
    }
    return transformers.TrainingArguments(
        str(folder), per_device_train_batch_size=batch_size, gradient_accumulation_steps=together, **options
    )


def train(data, folder, resume=None, batch_size=4, *arguments, **options):
    loader = Loader(data, batch_size, shuffle=True)
    trainer = Trainer(Recorder(), settings(folder, batch_size, *arguments, **options), train_dataset=loader)
    trainer.train(resume and str(resume))
    return trainer.model.seen


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write(tmp_path_factory.mktemp("data"), ({"id": i} for i in range(19)))


def test_every_checkpoint_resumes_exactly_under_the_same_global_batch(data, tmp_path):
    unbroken = train(data, tmp_path / "run")
    for step, done in enumerate([8, 16, 19, 27, 35], 1):
        for shape in ((4, 2), (8, 1), (2, 4)):
            assert train(data, tmp_path / "again", tmp_path / "run" / f"checkpoint-{step}", *shape) == unbroken[done:]


def test_what_cannot_resume_exactly_is_refused(data, tmp_path):
    unbroken = train(data, tmp_path)
    for step in (1, 3):
        with pytest.raises(StateError, match="global batch of 8, and that is now 6"):
            train(data, tmp_path / "again", tmp_path / f"checkpoint-{step}", 3)
    assert train(data, tmp_path / "again", tmp_path / "checkpoint-1", ignore_data_skip=True)[:19] == unbroken[:19]
    with pytest.raises(StateError, match="other data"):
        train(write(tmp_path / "other", ({"id": -i} for i in range(19))), tmp_path / "again", tmp_path / "checkpoint-1")
    transformers.Trainer(
        Recorder(), settings(tmp_path / "plain", dataloader_pin_memory=False), train_dataset=data
    ).train()
    with pytest.raises(StateError, match="not trained from a Loader"):
        train(data, tmp_path / "again", tmp_path / "plain" / "checkpoint-1")


def test_options_that_cannot_apply(data, tmp_path):
    with pytest.raises(UsageError, match="batches of 5"):
        Trainer(Recorder(), settings(tmp_path), train_dataset=Loader(data, 5))
    with pytest.raises(UsageError, match="to train, pass"):
        Trainer(Recorder(), settings(tmp_path)).train()
    for options in ({"drop_last": True}, {"on_error": "skip"}, {"rank": 0, "world_size": 2}):
        with pytest.raises(UsageError, match="counts each sample once"):
            Trainer(Recorder(), settings(tmp_path)).evaluate(Loader(data, 4, **options))


def test_a_budget_trains_whole_epochs_and_resumes_exactly(tmp_path):
    data = write(tmp_path / "data", ({"id": i, "n": 1 + i * 7 % 10} for i in range(40)))

    def run(resume=None):
        loader = Loader(data, pyloader.Budget("n", 30, window=10), shuffle=True, columns=["id"])
        trainer = Trainer(Recorder(), settings(tmp_path, num_train_epochs=5), train_dataset=loader)
        trainer.train(resume and str(tmp_path / f"checkpoint-{resume}"))
        return trainer.model.seen, trainer.state.global_step

    unbroken, steps = run()
    assert [sorted(unbroken[start:][:40]) for start in range(0, 240, 40)] == [list(range(40))] * 5 + [[]]
    for step in (steps // 5 + 1, 3 * steps // 5):
        rest = run(step)[0]
        assert rest == unbroken[-len(rest) :] and (120 < len(rest) < 160 if step < steps / 2 else len(rest) == 80)


def test_evaluation_counts_each_sample_once_on_three_ranks(tmp_path):
    script = TESTS / "integrations" / "evaluation_on_three_ranks.py"
    assert torchrun(3, script, tmp_path, imported=FRAMEWORKS).count("agrees") == 3


def test_a_language_model_on_packed_rows(tmp_path):
    packed = pyloader.pack(
        write(tmp_path / "text", ({"input_ids": [1, 2, 3][: 2 + i % 2]} for i in range(200))), "input_ids", 8
    )
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=4, n_embd=16, n_layer=1, n_head=1))
    trainer = Trainer(
        model,
        settings(tmp_path, save_strategy="no", learning_rate=0.02, logging_steps=1),
        train_dataset=Loader(packed, 4, shuffle=True),
        to_inputs=causal_inputs,
    )
    trainer.train()
    assert trainer.state.log_history[-2]["loss"] < trainer.state.log_history[0]["loss"] / 2


def test_importing_pyloader_imports_no_framework():
    script = """
        import pyloader, pyloader.cli
        print(*{name.partition(".")[0] for name in sys.modules})
    """
    heavy = {"accelerate", "lightning", "pytorch_lightning", "transformers", "datasets", "fsspec", "litdata", "pyarrow"}
    assert not heavy & set(run_python(script).stdout.split())


def test_two_gpus_in_one_process_get_advice_that_works(data, tmp_path):
    (arguments := settings(tmp_path))._n_gpu = 2
    with pytest.raises(UsageError, match=r"2 GPUs.*batches of 8.*torchrun.*that batch size"):
        Trainer(Recorder(), arguments, train_dataset=Loader(data, 4))
    assert Trainer(Recorder(), arguments, train_dataset=Loader(data, 8)).get_train_dataloader().loader.batch_size == 8


def test_tensor_parallel_partners_must_share_their_batches(data, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.Trainer, "get_tp_size", lambda _: 2)
    monkeypatch.setattr("accelerate.Accelerator.num_processes", 4)
    monkeypatch.setattr("accelerate.Accelerator.process_index", 3)
    with pytest.raises(UsageError, match="rank=1, world_size=2"):
        Trainer(Recorder(), settings(tmp_path), train_dataset=Loader(data, 4, rank=3, world_size=4))
    Trainer(Recorder(), settings(tmp_path), train_dataset=Loader(data, 4, rank=1, world_size=2))


def test_callbacks_that_look_at_a_batch_do_not_move_a_resume(data, tmp_path):
    class Look(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, train_dataloader, **_):
            next(iter(train_dataloader))

        on_epoch_begin = on_train_begin

    unbroken = train(data, tmp_path / "run")
    for step, done in enumerate([8, 16, 19, 27, 35], 1):
        trainer = Trainer(Recorder(), settings(tmp_path), train_dataset=Loader(data, 4, shuffle=True))
        trainer.add_callback(Look)
        trainer.train(str(tmp_path / f"run/checkpoint-{step}"))
        assert trainer.model.seen == unbroken[done:]


def test_a_look_after_an_epochs_last_step_leaves_its_checkpoint_resumable(data, tmp_path):
    class Look(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, train_dataloader, **_):
            if state.global_step == 3:
                next(iter(train_dataloader))

    trainer = Trainer(Recorder(), settings(tmp_path), train_dataset=Loader(data, 4, shuffle=True), callbacks=[Look])
    trainer.train()
    assert train(data, tmp_path / "again", tmp_path / "checkpoint-3") == trainer.model.seen[19:]


@pytest.mark.parametrize("workers", [0, 1])
def test_skipping_batches_names_what_to_do(data, workers):
    with pytest.raises(UsageError, match="load_state_dict"):
        list(accelerate.skip_first_batches(Loader(data, 4, num_workers=workers), 2))
