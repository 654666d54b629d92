"""Every use of a private part of torch, and every test of torch's version.

Torch 2.7 to 2.16 are supported. Each entry names the versions that it is known to work on, so this
is the file to go through for a new release. The only private names that appear elsewhere are the
tables that every `nn.Module` has, such as `_modules`, `_buffers` and `_forward_hooks`, and the
prefix `_orig_mod.` in a state dict, which `_data/weights.py` strips without importing torch.

It is the only file here that imports torch. It lies this low because `_data/tensors.py` needs it.
"""

import collections
import contextlib
import functools
import getpass
import importlib
import io
import os
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, Self

import torch
from torch import nn
from torch.nn.utils import parametrize
from torch.utils._python_dispatch import TorchDispatchMode

from prefetch._system.process import keep_forever

# NVIDIA's containers have prereleases, such as "2.11.0a0". `_RELEASE` counts that as 2.11, while
# `torch.__version__` sorts it before 2.11. A prerelease may lack its release's fixes, so harmless
# workarounds compare the latter.
_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))

# ---- Tensors and modules (2.7 to 2.16)

# Torch's wrappers of a module by their class's name, each with the attribute that holds the module.
WRAPPERS = {
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
}
COMPILED_CALL = "_compiled_call_impl"  # the attribute that `module.compile()` sets
EXPORT_SPECS = "_in_spec", "_out_spec"  # the attributes that an exported module's code reads
VALIDATE_ARGS = "distributions.Distribution._validate_args"  # a setting without a public getter


def quantized_tensor(*parts: Any, per_channel: bool) -> torch.Tensor:
    """Builds one from its ints, its scales and zero points, and with `per_channel` its axis."""
    if per_channel:
        return torch._make_per_channel_quantized_tensor(*parts)
    return torch._make_per_tensor_quantized_tensor(*parts)


def may_have_been_written(tensor: torch.Tensor) -> bool:
    """Whether it may have been changed in place. An inference tensor keeps no count of that."""
    return tensor.is_inference() or tensor._version > 0


def cuda_storage_id(storage: Any) -> int | None:
    """Identifies the memory of a typed or untyped storage, if that is on a CUDA device."""
    untyped = getattr(storage, "_untyped_storage", storage)
    return int(untyped._cdata) if getattr(untyped, "is_cuda", False) else None


def storage_to_bytes(storage: Any) -> bytes:
    """Saves a storage as torch itself does to pickle one. `torch.load` reads it onto any device."""
    torch.save(storage, file := io.BytesIO(), _use_new_zipfile_serialization=False)
    return file.getvalue()


def restore_parametrizations(module: Any, state: dict[str, Any]) -> None:
    """Gives an unpickled module its state, and the class that torch makes for parametrized ones."""
    module.__setstate__(state)
    parametrize._inject_new_class(module)
    for name in module.parametrizations:
        parametrize._inject_property(module, name)


# ---- TorchScript (2.7 to 2.16, which has script functions but no public `save` or `load`)


def script_to_bytes(script: Any) -> bytes:
    torch.jit._serialization.save(script, file := io.BytesIO())
    return file.getvalue()


def script_from_bytes(saved: bytes) -> Any:
    device = None if torch.cuda.is_available() else "cpu"
    return torch.jit._serialization.load(io.BytesIO(saved), device)


def owner_of_script_method(method: Any) -> Any:
    return torch.jit._recursive.wrap_cpp_module(method.owner)


def is_frozen_script(module: nn.Module) -> bool:
    """Whether it comes from `torch.jit.freeze`, which removes the attribute `training`."""
    return isinstance(module, torch.jit.ScriptModule) and not module._c.hasattr("training")


def script_attributes(module: Any) -> dict[str, Any]:
    """A script module's attributes, which are not in `vars`, without its parameters and buffers."""
    listed = torch._C._jit_debug_module_iterators(module._c)["named_attributes"]  # type: ignore[attr-defined]
    left_out = {*module._parameters.keys(), *module._buffers.keys(), "_is_full_backward_hook"}
    return {name: value for name, value in listed if name not in left_out}


# ---- Dispatch modes (2.7 to 2.16)

Operator = torch._ops.OpOverload  # as opposed to a higher-order one, such as `torch.cond`


class ThreadDispatchMode(TorchDispatchMode):
    """A dispatch mode that leaves other threads and compiled code as they are."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """To hide the mode from dynamo, torch would import dynamo, which takes seconds."""
        return False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Otherwise compiled code that is met here would run eagerly from then on, everywhere."""
        return True

    def __enter__(self) -> Self:
        # The base class would also set flags for the whole process, and so for the learner.
        torch._C._push_on_torch_dispatch_stack(self)
        return self

    def __exit__(self, *_: object) -> None:
        torch._C._pop_torch_dispatch_stack(None)


def arguments_of(operator: Any) -> Any:
    """The arguments in its schema. Each has a `name`, a `default_value` and an `alias_info`."""
    return operator._schema.arguments


# ---- The profiler (2.7 to 2.16)


def is_profiling() -> bool:
    """Whether a profiler runs on any thread. The public flag covers only the calling thread."""
    return torch.autograd.profiler._is_profiler_enabled


def profiler_config(all_threads: bool) -> Any:
    return torch._C._profiler._ExperimentalConfig(profile_all_threads=all_threads)


# ---- torch.compile (2.7 to 2.16, unless an entry names other versions)


def is_dynamo_loaded() -> bool:
    """Until it is, nothing in this process has been compiled."""
    return "torch._dynamo" in sys.modules


def compiled_parts(function: Any) -> tuple[Callable[[Any], Any], Any] | None:
    """Splits a function from `torch.compile` or its like into the decorator and the original.

    Returns `None` for any other function.
    """
    if "_torchdynamo_orig_callable" not in vars(function):
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    empty = types.CellType()
    decorator, original = cells.get("self", empty), cells.get("fn", empty)
    if decorator == empty or original == empty:
        return None
    return decorator.cell_contents, original.cell_contents


class _Compilations(threading.local):
    count = 0


compilations = _Compilations()  # on each thread, since the first `prepare_to_compile`


def _count_compilation(event: Any = None) -> None:
    if event is None or event.callback_trigger.name == "DYNAMO":  # 2.7 passes no event
        compilations.count += 1


def prepare_to_compile() -> None:
    """Imports dynamo, and sets it up for this thread. No two threads may do so at once."""
    try:
        getpass.getuser()
    except (KeyError, OSError):
        # 2.11 names its cache folder after the user, and fails if the uid has no name.
        os.environ["USER"] = f"uid_{os.getuid()}"
    from torch._dynamo.callback import callback_handler

    if _count_compilation not in callback_handler.start_callbacks:
        callback_handler.register_start_callback(_count_compilation)
    if _RELEASE >= (2, 12) and torch.__version__ < "2.13":
        # As on 2.11, compiled code raises while another thread compiles, unless it is told to run
        # eagerly. But on 2.12 the setting is per thread, so the compiling thread can't make it.
        torch._dynamo.config.error_on_nested_fx_trace = False


def compile_settings(most_compilations: int) -> Any:
    """A context for a call that may compile, with a higher limit on recompilations.

    On 2.11, it also has compiled calls on other threads run eagerly meanwhile. They would raise.
    """
    return torch._dynamo.config.patch(
        recompile_limit=most_compilations,
        accumulated_recompile_limit=most_compilations,
        error_on_nested_fx_trace=False,
    )


def dynamic_axis_marker() -> Any:
    """Returns the function that asks dynamo not to specialise code for one axis of a tensor."""
    return torch._dynamo.maybe_mark_dynamic


_GRAPH_TREES = "torch._inductor.cudagraph_trees"
_trees_serve_one_thread = torch.__version__ < "2.13"


def allow_graph_trees_on_all_threads(load: bool = False) -> None:
    """Before 2.13, torch sets up `reduce-overhead` only for the thread that first imports it.

    That may be an engine's thread or the learner's, and the other then gets an `AssertionError`.
    This has each thread set up as it comes, as 2.13 does. The import takes seconds, so without
    `load` it does nothing until somebody has made that.
    """
    global _trees_serve_one_thread
    if not (_trees_serve_one_thread and (load or _GRAPH_TREES in sys.modules)):
        return
    trees: Any = importlib.import_module(_GRAPH_TREES)
    get_obj = trees.get_obj

    def set_up_and_get(local: Any, name: str) -> Any:
        if not (hasattr(local, name) or torch._C._is_key_in_tls(name)):
            local.tree_manager_containers = {}
            local.tree_manager_locks = collections.defaultdict(threading.Lock)
            for key, value in vars(local).items():  # Autograd's threads inherit them from there.
                torch._C._stash_obj_in_tls(key, value)
        return get_obj(local, name)

    trees.get_obj, _trees_serve_one_thread = set_up_and_get, False


_guard_lock = threading.Lock()


def keep_device_guard_alive() -> None:
    """Call this on a thread that may compile, and then end before its process does.

    A CUDA build of 2.11 that finds no device installs a stand-in for torch's device guard. The
    first thread to compile owns that, and frees it as it ends, so that the next use is a segfault.
    Before 2.13, a thread that never ends therefore installs it first.
    """
    exposed = torch.version.cuda and torch.__version__ < "2.13" and is_dynamo_loaded()
    if exposed and hasattr(torch._C, "_ensureCUDADeviceGuardSet") and not torch.cuda.is_available():
        with _guard_lock:
            _start_guard_thread()


@functools.cache
def _start_guard_thread() -> None:
    installed = threading.Event()

    def keep() -> None:
        try:
            torch._C._ensureCUDADeviceGuardSet()
        finally:
            installed.set()
        threading.Event().wait()

    threading.Thread(target=keep, name="torch-device-guard", daemon=True).start()
    installed.wait()


# ---- CUDA (2.7 to 2.16)


def is_on_a_side_stream(device: torch.device) -> bool:
    """Whether this thread has left the default stream. The public test takes microseconds."""
    return bool(torch._C._cuda_getCurrentRawStream(device.index))


def free_unused_pinned_memory() -> None:
    """Otherwise torch keeps every block that it has pinned, until the process ends."""
    torch._C._host_emptyCache()


# ---- CUDA graphs (2.11 to 2.16)

CAN_GRAPH = _RELEASE >= (2, 11)  # 2.7 lacks what captures need; 2.8 to 2.10 are untried
# From 2.15, each matrix product allocates and frees its own cuBLAS workspace, unless the user asks
# for the old way. During a capture it then comes from the graph's own pool, like any temporary.
KEEPS_CUBLAS_WORKSPACES = (
    torch.__version__ < "2.15" or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE", "0") != "0"
)


@contextlib.contextmanager
def allocating_from(pool: Any, device: torch.device) -> Iterator[None]:
    """Meanwhile this thread's memory comes from a graph pool, which is then never released."""
    torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
    try:
        yield
    finally:
        torch._C._cuda_endAllocateToPool(device.index, pool)


def clean_up_failed_capture(graph: torch.cuda.CUDAGraph, pool: Any, device: torch.device) -> None:
    """Takes the allocator out of capture mode, as torch itself does from 2.14 on.

    Otherwise 2.11 would never free any memory again, and 2.13 would never free this pool.
    """
    if _RELEASE >= (2, 14):
        return
    with contextlib.suppress(RuntimeError):  # 2.13 has done this step already
        torch._C._cuda_endAllocateToPool(device.index, pool)
    torch._C._cuda_releasePool(device.index, pool)
    keep_forever(graph)  # 2.11's pinned allocator still has a pointer to it
