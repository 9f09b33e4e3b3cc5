"""A model with a loss that is a mean over counted tokens, and the plain gradient to compare with."""

import torch
from torch import nn


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 4)).double()


def make_batch(token_counts, seed=0):
    x = torch.randn(len(token_counts), 100, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
    return {"x": x, "mask": torch.arange(100) < torch.tensor(token_counts, dtype=torch.int64)[:, None]}


def tokens(batch):
    return batch["mask"].sum()


def loss_of(model, batch):
    return ((model(batch["x"]) - batch["x"]).square().sum(-1) * batch["mask"]).sum() / tokens(batch)


def assert_gradient(model, *batches):
    """The model's gradient must be that of all the batches as one, in one process."""
    plain = make_model()
    loss_of(plain, {key: torch.cat([batch[key] for batch in batches]) for key in ("x", "mask")}).backward()
    for found, expected in zip(model.parameters(), plain.parameters(), strict=True):
        whole = found.grad.full_tensor() if hasattr(found.grad, "full_tensor") else found.grad
        torch.testing.assert_close(whole, expected.grad, rtol=0, atol=1e-10)
    model.zero_grad()
