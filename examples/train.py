"""Trains model.py's GPT on the bytes of a text, in a PyTorch loop: train.py book.txt"""

import argparse
import json
import time
from pathlib import Path
from types import SimpleNamespace

import torch
from model import build

import stoker
from stoker.torch import AdamW, Muon

HEAD_SIZE = 128


def main() -> None:
    started = time.perf_counter()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--precision", default="auto")
    sizes = {"steps": 200, "layers": 8, "heads": 4, "context": 512, "batch": 32}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = torch.frombuffer(bytearray(options.text.read_bytes()), dtype=torch.uint8)
    rows = text.unfold(0, options.context + 1, 1)
    width = options.heads * HEAD_SIZE
    shape = {"width": width, "head_size": HEAD_SIZE, "hidden": 4 * width, "vocab": 256}
    with torch.device(device):
        model = build(SimpleNamespace(**vars(options), **shape))

    compiled = stoker.compile(model, precision=options.precision)
    others = [{"params": [model.embedding.weight, model.recall], "lr": 0.1}]
    optimizers = [
        Muon(model.blocks.parameters(), lr=0.02),
        AdamW([*others, {"params": [model.head.weight]}], 0.004, (0.8, 0.95), weight_decay=0),
    ]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(one, lambda step: min(1, 2 - 2 * step / options.steps))
        for one in optimizers
    ]

    for step in range(1, options.steps + 1):
        batch = rows[torch.randint(len(rows), (options.batch,))].to(device).long()
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = compiled(batch[:, :-1].contiguous(), batch[:, 1:].contiguous())
        loss.backward()
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        model.zero_grad()
        if step in (1, options.steps) or step % 50 == 0:
            figures = {"step": step, "loss": loss.item(), "seconds": time.perf_counter() - started}
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main()
