"""Trains a small network on scikit-learn's digits twice, with PyTorch's convolutions and with convsmith's.

    pip install scikit-learn
    python examples/train_digits.py
    torchrun --standalone --nproc-per-node 2 examples/train_digits.py

The images are the UCI handwritten digits of E. Alpaydin and C. Kaynak (CC BY 4.0), which come with scikit-learn.
"""

import copy
import os
import sys

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

import convsmith.torch

EPOCHS, BATCH, HELD_OUT = 4, 64, 261
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.SiLU(),
        nn.ConvTranspose2d(16, 16, 4, stride=2, padding=1),
        nn.GroupNorm(4, 16),
        nn.SiLU(),
        nn.Conv2d(16, 16, 3, stride=2, padding=1, groups=16),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.GroupNorm(4, 32),
        nn.SiLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> list[float]:
    """This rank's loss at each step."""
    parallel = nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    optimiser, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.8), []
    for epoch in range(EPOCHS):
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(epoch))
        for batch in order.split(BATCH):
            own = batch[RANK::RANKS]
            loss = nn.functional.cross_entropy(parallel(images[own]), labels[own])
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            losses.append(loss.item())
    return losses


def main() -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))) if on_gpu else torch.device("cpu")
    if RANKS > 1:
        distributed.init_process_group("nccl" if on_gpu else "gloo")
    torch.backends.cudnn.allow_tf32 = False  # so that both sides compute in float32
    digits = load_digits()
    images = torch.tensor(digits.images[:, None] / 16, dtype=torch.float32, device=device)
    labels = torch.tensor(digits.target, device=device)

    torch.manual_seed(0)
    original = network().to(device)
    converted = convsmith.torch.convert(copy.deepcopy(original))
    theirs, ours = (torch.tensor(train(model, images[HELD_OUT:], labels[HELD_OUT:])) for model in (original, converted))
    with torch.no_grad():
        accuracy = (converted(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]).float().mean()
    if RANKS > 1:
        distributed.destroy_process_group()

    if RANK == 0:
        for epoch, (a, b) in enumerate(zip(theirs.chunk(EPOCHS), ours.chunk(EPOCHS), strict=True), 1):
            print(f"epoch {epoch}: loss {a.mean():.4f} with PyTorch, {b.mean():.4f} with convsmith")
        print(f"{accuracy:.1%} of the held-out digits are right, after training on {RANKS} x {device.type}.")
    if (gap := (theirs - ours).abs().max()) > 1e-3 or gap.isnan():
        sys.exit(f"the two losses part by {gap:.2g} on rank {RANK}")


if __name__ == "__main__":
    main()
