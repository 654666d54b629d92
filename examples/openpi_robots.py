"""Robots that speak openpi's protocol each drive to the block that their prompt names.

Start openpi_policy.py first. This program knows nothing of prefetch or torch. It needs
`pip install msgpack typing-extensions websockets`, and `pip install --no-deps openpi-client`.
"""

import argparse
import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

COLOURS = "red", "green", "blue"
PROMPTS = "go to the {} block", "Find the {} one.", "{}, please"
SIDE = 16  # of the table, in pixels
REACH = 1.0  # pixels from a block at which a robot has arrived
MOST_CHUNKS = 10  # that a robot asks for before it gives up


def new_task(random: np.random.Generator) -> tuple[dict[str, Any], np.ndarray]:
    """Returns the first observation of a table with three blocks, and the place of the goal."""
    rows, columns = np.divmod(random.choice(SIDE * SIDE, 3, replace=False), SIDE)
    image = np.zeros((SIDE, SIDE, 3), np.uint8)
    image[rows, columns, range(3)] = 255
    wanted = random.integers(3)
    observation = {
        "image": image,
        "state": random.uniform(0, SIDE, 2).astype(np.float32),
        "prompt": PROMPTS[random.integers(len(PROMPTS))].format(COLOURS[wanted]),
    }
    return observation, np.array([rows[wanted], columns[wanted]], np.float32)


def work(address: str, tasks: int, seed: int) -> int:
    """One robot's shift. Returns how many of its goals it has reached."""
    from openpi_client.websocket_client_policy import WebsocketClientPolicy

    policy = WebsocketClientPolicy(address, api_key=os.environ.get("PREFETCH_SECRET"))
    random, reached = np.random.default_rng(seed), 0
    for _ in range(tasks):
        observation, goal = new_task(random)
        for _ in range(MOST_CHUNKS):
            for action in policy.infer(observation)["actions"]:
                observation["state"] += action  # A real robot would send it to its motors.
            if np.linalg.norm(observation["state"] - goal) < REACH:
                reached += 1
                break
    return reached


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--address", default="ws://127.0.0.1:8000")
    parser.add_argument("--robots", type=int, default=8)
    parser.add_argument("--tasks", type=int, default=50, help="for each robot")
    given = parser.parse_args()
    with ThreadPoolExecutor(given.robots) as pool:
        shifts = [pool.submit(work, given.address, given.tasks, n) for n in range(given.robots)]
    reached = sum(shift.result() for shift in shifts)
    print(f"{given.robots} robots reached {reached} of {given.robots * given.tasks} goals")


if __name__ == "__main__":
    main()
