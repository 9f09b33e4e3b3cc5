"""Fine-tunes a chat model on the last answer of each conversation. They are packed whole, with almost no padding.

Each line of the file is like {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hi!"}]}

torchrun --standalone --nproc-per-node 2 chat.py MODEL CONVERSATIONS.jsonl --out RUN
"""

import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import pyloader
from pyloader.integrations.transformers import causal_inputs, check_isolation

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("model", help="a name on the Hub, or a folder; it needs a chat template")
parser.add_argument("conversations", type=Path)
parser.add_argument("--length", type=int, default=2048, help="tokens in a row; longer conversations are dropped")
parser.add_argument("--batch-size", type=int, default=4, help="rows for each rank")
parser.add_argument("--epochs", type=int, default=3)
parser.set_defaults(lr=2e-5)
options = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(options.model)


def tokenize(line: bytes) -> dict:
    messages = json.loads(line)["messages"]
    tokens = tokenizer.apply_chat_template(messages, return_dict=False)
    prompt = tokenizer.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
    if tokens[: len(prompt)] != prompt:
        raise ValueError("this chat template does not begin a conversation with its prompt")
    return {"input_ids": tokens, "labels": [-100] * len(prompt) + tokens[len(prompt) :]}


# One rank tokenizes while the others wait. Later runs find the tokens there, and refuse other conversations.
with options.conversations.open("rb") as lines:
    examples = pyloader.optimize(tokenize, filter(bytes.strip, lines), options.out / "data", mode="resume")
rows = pyloader.pack(examples, ["input_ids", "labels"], options.length, split=False, too_long="drop")
print(f"{len(examples)} conversations in {len(rows)} rows; {len(rows.overlong)} are too long")
loader = pyloader.Loader(
    rows, options.batch_size, shuffle=True, keep_on_host=["seq_lens"], batch_transforms=[causal_inputs]
)


def loss(model: torch.nn.Module, inputs: dict) -> torch.Tensor:
    return model(**inputs).loss


def targets(inputs: dict) -> torch.Tensor:
    return (inputs["labels"] != -100).sum()


model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
check_isolation(model)
job = Job(model, options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, loss, targets)
job.close()
