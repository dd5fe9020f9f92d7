"""ResNet-50 trained from scratch, converted and not, on scikit-learn's digits at 224 pixels. It times nothing."""

import copy
from typing import Any

import torch
import torchvision
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.nn import functional as F

import normkit.torch as nk
from gpu import card

DTYPES = (torch.bfloat16, torch.float16)
STEPS, BATCH, SIDE = (3, 4, 32) if card.REHEARSAL else (200, 256, 224)
_MOST_BEHIND = 0.015


def _enlarged(digits: Tensor, jitter: float, generator: torch.Generator | None = None) -> Tensor:
    affine = torch.eye(2, 3) + jitter * torch.randn(len(digits), 2, 3, generator=generator)
    grid = F.affine_grid(affine.to(digits.device), [len(digits), 1, SIDE, SIDE], align_corners=False)
    images = F.grid_sample(digits, grid, align_corners=False).expand(-1, 3, -1, -1)
    return images.contiguous(memory_format=torch.channels_last)


def _train(model: nn.Module, dtype: torch.dtype, digits: Tensor, labels: Tensor) -> dict[str, Any]:
    """On the even images. The odd ones test it, with the running statistics."""
    optimizer, generator = torch.optim.AdamW(model.parameters(), fused=True), torch.Generator().manual_seed(0)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, total_steps=STEPS)
    scaler, losses = torch.amp.GradScaler(card.DEVICE.type, enabled=dtype == torch.float16), []
    for batch in 2 * torch.randint(len(digits) // 2, (STEPS, BATCH), generator=generator):
        images = _enlarged(digits[batch], 0.1, generator)
        with torch.autocast(card.DEVICE.type, dtype):
            loss = F.cross_entropy(model(images), labels[batch])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss.detach())
    with torch.no_grad(), torch.autocast(card.DEVICE.type, dtype):
        guesses = torch.cat([model.eval()(_enlarged(part, 0)).argmax(1) for part in digits[1::2].split(BATCH)])
    means = [round(float(part.mean()), 4) for part in torch.stack(losses).chunk(8)]
    return {"accuracy": float((guesses == labels[1::2]).float().mean()), "losses": means}


def compare(dtype: torch.dtype) -> dict[str, Any]:
    torch.manual_seed(0)
    data, count = load_digits(), 2 * BATCH if card.REHEARSAL else None
    digits = torch.tensor(data.images[:count, None] / 16, dtype=torch.float32, device=card.DEVICE)
    labels, found = torch.tensor(data.target[:count], device=card.DEVICE), {}
    original = torchvision.models.resnet50(num_classes=10, zero_init_residual=True)
    original = original.to(card.DEVICE, memory_format=torch.channels_last)

    def train() -> None:
        for name, model in {"normkit": nk.convert(copy.deepcopy(original)), "eager": original}.items():
            found[name] = _train(model, dtype, digits, labels)

    if card.REHEARSAL:
        card.runtime.rehearse(train)
        return found
    train()
    return found | {"failed": not found["normkit"]["accuracy"] >= found["eager"]["accuracy"] - _MOST_BEHIND}
