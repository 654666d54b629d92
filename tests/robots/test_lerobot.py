"""LeRobot's policies through `chunks`, against what their own `select_action` plays."""

import numpy as np
import pytest
import torch

from tests.product.support import run
from tests.support import either

pytestmark = pytest.mark.lerobot


@either
@pytest.mark.parametrize("kind", ["act", "diffusion"])
def test_the_actions_are_the_policys_own(kind, isolate):
    from examples import lerobot_policies as example

    policy = example.random_policy(kind).eval()
    before, after = example.processors_for(policy)
    steps = 2 * policy.config.n_action_steps + 3  # the later chunks are the ones with a history

    def own(step):
        obs = {name: torch.from_numpy(x) for name, x in example.observe(step).items()}
        obs |= {name: obs[name].permute(2, 0, 1) / 255 for name in example.CAMERAS}
        return after(policy.select_action(before(obs)))[0]

    with example.engine_for(policy, isolate=isolate, seed=1 if isolate else None) as engine:
        actions = engine.chunks(refill_at=0, history=example.history_of(policy))
        torch.manual_seed(1)
        played = [actions.step(example.observe(step)) for step in range(steps)]
    torch.manual_seed(1)
    np.testing.assert_allclose(played, torch.stack(list(map(own, range(steps)))), atol=2e-4)


def test_the_example_drives_both():
    out = run("examples/lerobot_policies.py", "--steps", 40).stdout
    assert all(f"{kind}: 40 actions of 6 joints" in out for kind in ["act", "diffusion"])
