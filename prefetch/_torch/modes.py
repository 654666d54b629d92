"""Eval mode, also for modules whose `train()` and `eval()` do more than set a flag."""

import contextlib
from collections.abc import Iterator

from torch import nn

from prefetch._torch.description import unwrapped
from prefetch._torch.holders import memory_of
from prefetch._torch.scratch import Scratch
from prefetch._torch.watch import Watch


def put_in_eval_mode(module: nn.Module) -> None:
    """One that is in it already keeps its layers' modes, such as a dropout that is switched on."""
    if getattr(unwrapped(module), "training", True):
        _set_mode(module, False)


def acts_on_its_mode(module: nn.Module) -> bool:
    kinds = {type(each) for each in module.modules()}
    return any(x.train is not nn.Module.train or x.eval is not nn.Module.eval for x in kinds)


def weights_that_follow_the_mode(module: nn.Module) -> set[str]:
    """The names of those that `train()` changes, as when LoRA takes its product out of them."""
    scratch = Scratch(module)
    with Watch(scratch.shared) as watch:
        _set_mode(scratch.root, True)
    return {name for name, x in module.named_parameters() if memory_of(x) in watch.written}


@contextlib.contextmanager
def in_training_mode(module: nn.Module) -> Iterator[None]:
    """There a module drops what it has derived from its weights, and afterwards derives it anew."""
    modes = [(each, getattr(each, "training", False)) for each in module.modules()]
    _set_mode(module, True)
    yield
    _set_mode(module, False)
    for each, training in modes:
        each.training = training


def _set_mode(module: nn.Module, training: bool) -> None:
    try:
        module.train() if training else module.eval()
    except NotImplementedError:  # an exported module keeps the mode that it was exported in
        module.training = training
        for child in module.children():
            _set_mode(child, training)
