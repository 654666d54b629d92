"""The loop of examples/control.py at 50 Hz, with 100 ms of inference and 30 actions a chunk."""

import argparse
from functools import partial

import from_examples
import numpy as np
import torch

import prefetch

control = from_examples.load("control")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, default=3000)
    ticks = parser.parse_args().ticks
    torch.set_num_threads(1)
    start = partial(prefetch.Engine, control.trained_policy(0.1), example=np.zeros(3), threads=1)
    print("| loop | steps that waited | missed ticks | return |\n| --- | --: | --: | --: |")
    with start(device="cpu", isolate=True) as isolated, start(device="cpu") as in_process:
        loops = {
            "`isolate=True`": isolated.chunks,
            "in-process": in_process.chunks,
            "`isolate=True`, `refill_at=10`": partial(isolated.chunks, refill_at=10),
        }
        for steps in 30, 15, 6:
            name = f"blocking, a new chunk every {steps} steps"
            loops[name] = partial(control.Blocking, in_process, steps=steps)
        for name, make_queue in loops.items():
            run = control.control(make_queue, ticks)
            figures = f"{run.waits:,} | {len(run.missed):,} | {run.total_reward:,.0f}"
            print(f"| {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
