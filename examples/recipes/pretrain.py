"""Pretrains a language model on a mix of token files, and then anneals it on other weights of the same sources.

torchrun --standalone --nproc-per-node 2 pretrain.py MODEL --out RUN \\
    --source web WEB_FILES 0.9 0.3 --source maths MATHS_FILES 0.1 0.7
"""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import pyloader
from pyloader.integrations.transformers import causal_inputs, check_isolation

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("model", help="a name on the Hub, or a folder; only its configuration is used")
parser.add_argument(
    "--source", nargs=4, action="append", required=True, metavar=("NAME", "FILES", "WEIGHT", "ANNEALED")
)
parser.add_argument("--dtype", help="for bare token files, such as uint16")
parser.add_argument("--separator", type=int, help="for files with no index: the token that ends a document")
parser.add_argument("--length", type=int, default=1024, help="tokens in a row")
parser.add_argument("--batch-size", type=int, default=8, help="for each rank")
parser.add_argument("--tokens", type=float, nargs=2, default=[9e8, 1e8], metavar=("MAIN", "ANNEALING"))
options = parser.parse_args()

sources, weights = {}, [{}, {}]
for name, files, main, annealed in options.source:
    documents = pyloader.token_files(files, dtype=options.dtype, separator=options.separator)
    sources[name] = pyloader.pack(documents, "tokens", options.length)
    weights[0][name], weights[1][name] = float(main), float(annealed)


def loss(model: torch.nn.Module, inputs: dict) -> torch.Tensor:
    return model(**inputs).loss


def targets(inputs: dict) -> torch.Tensor:
    return (inputs["labels"] != -100).sum()


def falling() -> float:
    place = loader.state_dict()
    return 1 - place["position"] / place["size"]


model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(options.model), dtype=torch.float32)
check_isolation(model)
job = Job(model, options)
for phase in range(job.epoch, 2):  # A phase is one epoch of its own mix.
    loader = pyloader.Loader(
        pyloader.mix(sources, weights[phase], length=int(options.tokens[phase]) // options.length),
        options.batch_size,
        shuffle=True,
        keep_on_host=["seq_lens"],
        batch_transforms=[lambda batch: causal_inputs(batch, "tokens")],
    )
    if job.place:
        loader.load_state_dict(job.place, carry_over=True)  # Each source goes on where it was.
    job.train(loader, loss, targets, falling if phase else None)
job.close()
