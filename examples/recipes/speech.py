"""Fine-tunes Whisper on clips of any formats, rates and channels.

Each line of the manifest is like {"audio_filepath": "clips/1.mp3", "text": "good morning"}
A clip that is longer than the model's 30 seconds is an error, since its text could not be cut with it.

torchrun --standalone --nproc-per-node 2 speech.py MANIFEST.jsonl --out RUN
"""

import torch
import transformers

import pyloader
from pyloader.transforms import DecodeAudio, Pad

from training import Job, arguments

parser = arguments(__doc__)
parser.add_argument("manifest")
parser.add_argument("--model", default="openai/whisper-small", help="a name on the Hub, or a folder")
parser.add_argument("--language", default="en")
parser.add_argument("--batch-size", type=int, default=16, help="for each rank")
parser.add_argument("--epochs", type=int, default=3)
parser.set_defaults(lr=1e-5)
options = parser.parse_args()

processor = transformers.WhisperProcessor.from_pretrained(options.model, language=options.language, task="transcribe")
extractor, tokenizer = processor.feature_extractor, processor.tokenizer

clips = pyloader.Dataset(options.manifest, files={"audio": "{audio_filepath}"}, types={"text": str})
train, held_out = clips.split([0.9, 0.1])
reading = {
    "columns": ["audio", "text"],
    "transforms": {"audio": [DecodeAudio(extractor.sampling_rate), Pad(0, length=extractor.n_samples)]},
    "keep_on_host": ["audio"],  # The extractor takes it from there.
}
loader = pyloader.Loader(train, options.batch_size, shuffle=True, **reading)
checking = pyloader.Loader(held_out, options.batch_size, mask_key="real", **reading)


def losses(model: torch.nn.Module, batch: dict) -> torch.Tensor:
    """Each clip's mean over its tokens."""
    spectra = extractor(
        batch["audio"].numpy(), sampling_rate=extractor.sampling_rate, device=job.device, return_tensors="pt"
    )
    text = tokenizer(batch["text"], padding=True, return_tensors="pt").to(job.device)
    scores = model(spectra.input_features.to(job.device), decoder_input_ids=text.input_ids[:, :-1]).logits
    each = torch.nn.functional.cross_entropy(scores.transpose(1, 2), text.input_ids[:, 1:], reduction="none")
    return (each * text.attention_mask[:, 1:]).sum(1) / text.attention_mask[:, 1:].sum(1)


whisper = transformers.WhisperForConditionalGeneration.from_pretrained(options.model, dtype=torch.float32)
whisper.model.encoder.embed_positions.requires_grad_(False)  # They are fixed, and DDP would wait for their gradient.
job = Job(whisper, options)
if job.place:
    loader.load_state_dict(job.place)
for _ in range(loader.epoch, options.epochs):
    job.train(loader, lambda model, batch: losses(model, batch).mean())
    job.evaluate("loss", checking, losses)
job.close()
