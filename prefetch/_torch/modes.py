"""Modules whose `train()` and `eval()` do more than set a flag."""

import contextlib
from collections.abc import Iterator

import torch
from torch import nn

from prefetch._data import fitting
from prefetch._data.messages import Learner
from prefetch._torch import snapshots, tensors

_MERGES = (
    "prefetch: this model's weights change with its mode, and a state dict does not say which mode "
    "it was taken in, so it is loaded as eval mode's. Pass the module itself to update()."
)


def acts_on_its_mode(module: nn.Module) -> bool:
    return any(map(_has_its_own_modes, {type(each) for each in module.modules()}))


def _has_its_own_modes(kind: type[nn.Module]) -> bool:
    return kind.train is not nn.Module.train or kind.eval is not nn.Module.eval


@contextlib.contextmanager
def deriving_anew(
    module: nn.Module, learner: Learner | None, warnings: list[str]
) -> Iterator[None]:
    """Takes the module through `train()`, where it drops what it has derived from its weights.

    It loads in the learner's modes, since a module such as LoRA's keeps other weights in each.
    """
    if not acts_on_its_mode(module):
        yield
        return
    modes = [(each, each.training) for each in module.modules()]
    for name, each in module.named_modules() if learner else ():
        wanted = learner and learner.training.get(fitting.place_of(name), False)
        if _has_its_own_modes(type(each)) and each.training != wanted:
            set_mode(each, bool(wanted))
    yield
    loaded = None if learner else _glimpse(module)
    set_mode(module, True)
    if loaded is not None and loaded != _glimpse(module):
        warnings.append(_MERGES)
    set_mode(module, modes[0][1])
    for each, training in modes:
        each.training = training


def _glimpse(module: nn.Module) -> str:
    """Of one value in each matrix, which is enough to show a merge."""
    matrices = [x for x in module.parameters() if type(x) is nn.Parameter and x.ndim > 1]
    corners = [x[(0,) * x.ndim].float() for x in matrices if x.numel() and tensors.is_dense(x)]
    return (
        snapshots.digest(torch.stack([x.to(corners[0].device) for x in corners])) if corners else ""
    )


def set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train() if training else module.eval()
    except NotImplementedError:  # an exported module keeps the mode that it was exported in
        module.training = training
        for child in module.children():
            set_mode(child, training)
