"""Pretrains a language model straight from raw text, and validates it after each stretch of steps.

torchrun --standalone --nproc-per-node 2 pretrain_raw.py MODEL "train/*.jsonl.zst" "held-out/*.jsonl.zst" --out RUN
"""

import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import pyloader
from pyloader.integrations.transformers import causal_inputs, check_isolation

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("model", help="a name on the Hub, or a folder; only its configuration and tokenizer are used")
parser.add_argument("train", help="shards of JSON Lines or Parquet with a column `text`: a pattern or a URL")
parser.add_argument("held_out", help="the same, for validation")
parser.add_argument("--length", type=int, default=1024, help="tokens in a row")
parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
parser.add_argument("--shortest", type=int, default=200, help="documents with fewer characters are left out")
parser.add_argument("--rows", type=int, default=2**16, help="between two validations")
parser.add_argument("--epochs", type=int, default=10, help="how many times so many rows")
parser.add_argument("--held-out-rows", type=int, default=256)
options = parser.parse_args()
tokenizer = AutoTokenizer.from_pretrained(options.model)


def loader_of(shards: str, rows: int, **more: object) -> pyloader.Loader:
    documents = pyloader.stream(shards, columns=["text"]).filter(lambda row: len(row["text"]) >= options.shortest)
    packed = pyloader.pack(documents.tokenize(tokenizer), "input_ids", options.length, separator=tokenizer.eos_token_id)
    return pyloader.Loader(pyloader.repeat(packed, rows), options.batch_size, keep_on_host=["seq_lens"], **more)


def loss(model: torch.nn.Module, inputs: dict) -> torch.Tensor:
    return model(**inputs).loss


def targets(inputs: dict) -> torch.Tensor:
    return (inputs["labels"] != -100).sum()


@torch.no_grad()
def validate() -> None:
    model.eval()
    held_out.set_epoch(0)  # The same rows each time.
    sums = torch.zeros(2, dtype=torch.float64, device=job.device)
    for batch in held_out:
        inputs = causal_inputs(batch, mask_key="real")
        if count := targets(inputs):
            sums += torch.stack([loss(model, inputs) * count, count])
    dist.all_reduce(sums)
    if dist.get_rank() == 0:
        print(f"held-out loss {sums[0] / sums[1]:.4f} on {sums[1]:.0f} tokens", flush=True)


model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
check_isolation(model)
job = Job(model, options)
loader = loader_of(options.train, options.rows, shuffle=True, batch_transforms=[causal_inputs])
held_out = loader_of(options.held_out, options.held_out_rows, mask_key="real")  # Unshuffled, so no row repeats.
if job.place:
    loader.load_state_dict(job.place)
for _ in range(job.epoch, options.epochs):  # Each epoch goes on where the last one ended.
    job.train(loader, loss, targets)
    validate()
job.close()
