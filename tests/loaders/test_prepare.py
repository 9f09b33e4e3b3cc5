import pytest
import torch
from torch.utils.data import DataLoader

from pyloader import Loader, UsageError, prepare

from support import run_python, write


class Stream:
    def __iter__(self):
        yield from (1, 2, 3, 4)


def test_objects_come_back_in_order(records):
    model, loader, stream = torch.nn.Linear(1, 1), Loader(records, 4), Stream()
    results = prepare(model, loader, DataLoader(range(4), 2), stream, "text", device="cpu", custom_classes=(Stream,))
    assert results[0] is model and results[1] is loader and results[4] == "text"
    assert ([batch.tolist() for batch in results[2]], len(results[2])) == ([[0, 1], [2, 3]], 2)
    assert results[3] is not stream and list(results[3]) == [1, 2, 3, 4]
    assert prepare(stream) is stream and prepare(results[3], custom_classes=(object,)) is results[3]


def test_options_go_to_prefetch_or_raise(records):
    batches = prepare(Stream(), custom_classes=[Stream], batch_size=2)
    assert [batch.tolist() for batch in batches] == [[1, 2], [3, 4]]
    with pytest.raises(UsageError, match="depth cannot apply"):
        prepare(Loader(records, 4), depth=3)


@pytest.mark.parametrize("sharded", [True, "yes"])
def test_sharded_is_refused_where_it_cannot_apply(sharded):
    with pytest.raises(UsageError, match="sharded"):
        prepare(DataLoader(range(4)), sharded=sharded)


@pytest.mark.slow
def test_with_accelerate(tmp_path):
    write(tmp_path, range(7))
    script = """
        import torch, pyloader
        assert "accelerate" not in sys.modules
        from accelerate import Accelerator

        class Stream:
            def __iter__(self):
                return (torch.tensor([i]) for i in range(7))

        accelerator = Accelerator(gradient_accumulation_steps=3, cpu=True)
        model = torch.nn.Linear(1, 1)
        plain = torch.utils.data.DataLoader(range(7))
        objects = model, Stream(), torch.optim.SGD(model.parameters()), pyloader.Loader(sys.argv[1], 1), plain
        objects += (torch.utils.data.DataLoader(range(7), batch_sampler=pyloader.ElasticSampler(7, 1, shuffle=False)),)
        objects = pyloader.prepare(*objects, custom_classes=(Stream,), accelerator=accelerator)
        model, stream, optimizer, *loaders = objects
        assert (type(optimizer).__name__, type(loaders[1]).__name__) == ("AcceleratedOptimizer", "DataLoaderShard")
        assert isinstance(loaders[2], pyloader.Prefetcher)
        for loader in (stream, *loaders, stream):
            steps = []
            for batch in loader:
                with accelerator.accumulate(model):
                    steps += [batch.item()] * accelerator.sync_gradients
            assert steps == [2, 5, 6] and not accelerator.gradient_state.in_dataloader, steps

        class Epochs(torch.utils.data.IterableDataset):
            epoch = start = 0

            def set_epoch(self, epoch):
                self.epoch = epoch

            def __iter__(self):
                start, self.start = self.start, 0
                for self.taken in range(start + 1, 4):
                    yield 10 * self.epoch + self.taken

            def state_dict(self):
                return self.taken

            def load_state_dict(self, taken):
                self.start = taken

        loader = pyloader.prepare(pyloader.DataLoader(Epochs()), accelerator=accelerator)
        states = [loader.state_dict() for _ in range(2) for _ in loader]
        (resumed := pyloader.DataLoader(Epochs())).load_state_dict(states[3])
        (unprepared := pyloader.DataLoader(Epochs())).load_state_dict(states[0])
        assert [batch.item() for batch in unprepared] == [2, 3]
        resumed = pyloader.prepare(resumed, accelerator=accelerator)
        assert [batch.item() for _ in range(2) for batch in resumed] == [12, 13, 21, 22, 23]
    """
    run_python(script, tmp_path)
