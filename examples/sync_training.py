"""Trains on handwritten digits, with BatchNorm's statistics shared between processes.

torchrun --standalone --nproc-per-node=2 examples/sync_training.py
"""

import os

import torch
from sklearn.datasets import load_digits
from torch import distributed, nn

import normkit.torch as nk

device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, ranks = distributed.get_rank(), distributed.get_world_size()

torch.manual_seed(0)
pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels, dtype=torch.float32, device=device), torch.tensor(labels, device=device)
held_out, training = torch.randperm(len(x)).split([389, 1408])
batches = training[rank::ranks][: len(training) // ranks].split(16)

model = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 10)).to(device)
model = nn.parallel.DistributedDataParallel(nk.convert(model, sync=True))
optimizer = torch.optim.Adam(model.parameters(), 3e-3)
for rows in batches * 5:
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(x[rows]), y[rows]).backward()
    optimizer.step()

nk.recalibrate(model, [x[rows] for rows in batches])
if rank == 0:
    correct = model.module.eval()(x[held_out]).argmax(1) == y[held_out]
    print(f"held-out accuracy: {correct.float().mean():.1%}")
distributed.destroy_process_group()
