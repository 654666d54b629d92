"""The structure of a sample or a result, as plain data that crosses processes without pickle."""

import collections
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
import numpy as np

MAX_DEPTH = 32
MAX_LEAVES = 4096
MAX_BYTES = 2**31 - 1
MAX_ROWS = 2**26
_MAX_NODES = 4 * MAX_LEAVES
_MAX_LIST_ITEMS = 2**27
_NUMBERS = (int, float, complex, np.number, np.bool_)

Path = tuple[str | int, ...]


class Tree(msgspec.Struct, frozen=True, array_like=True):
    kind: Literal["leaf", "none", "tuple", "list", "dict", "named"]
    children: tuple["Tree", ...] = ()
    keys: Path = ()  # of a dict, or the fields of a named tuple
    module: str = ""  # of a named tuple
    name: str = ""


LEAF = Tree("leaf")
_NONE = Tree("none")


class Unusable(Exception):
    """Part of a value is at fault. The caller knows whether that is a sample's or an output's."""

    def __init__(self, reason: str, path: Path = ()) -> None:
        self.reason = reason
        self.path = path

    def describe(self, root: str) -> str:
        return f"{spell(root, self.path)} {self.reason}"


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise Unusable(f"has {size:,} bytes; the limit for a call is {MAX_BYTES:,}")


def spell(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def dotted(path: Path) -> str:
    """A leaf's name in `pad` and `unpad`."""
    return ".".join(map(str, path))


def flatten(value: Any, *, sort_keys: bool) -> tuple[Tree, list[Any]]:
    """The structure, and whatever is not structure: the caller decides which leaves it takes."""
    nodes: list[Any] = []
    tree = _walk(value, nodes, sort_keys, MAX_DEPTH)
    leaves = [node for node in nodes if node is not None]
    if len(leaves) > MAX_LEAVES:
        raise Unusable(f"has {len(leaves)} leaves; the limit is {MAX_LEAVES}")
    if not leaves:
        raise Unusable("holds no array, tensor or number")
    return tree, leaves


def _walk(value: Any, nodes: list[Any], sort_keys: bool, depth_left: int) -> Tree:
    """Appends each leaf to `nodes`, and `None` for every other node, to bound their number."""
    if value is None:
        nodes.append(None)
        return _NONE
    if not isinstance(value, (dict, tuple, list, Mapping)) or (
        isinstance(value, list) and _holds_only_numbers(value)
    ):
        nodes.append(value)
        return LEAF
    nodes.append(None)
    if not depth_left:
        raise Unusable(f"is nested more than {MAX_DEPTH} deep, or contains itself")
    if len(nodes) + len(value if isinstance(value, (tuple, list)) else value.keys()) > _MAX_NODES:
        raise Unusable(f"has too many parts; the limit is {MAX_LEAVES} leaves")

    keys: Path = ()
    if isinstance(value, (tuple, list)):
        items = value
        if isinstance(value, tuple):  # torch's own return types have only __match_args__
            keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
            keys = keys if len(keys) == len(value) else ()
    else:
        pairs = [(key if type(key) is str else _plain(key), item) for key, item in value.items()]
        if sort_keys:
            pairs.sort(key=lambda pair: (type(pair[0]) is str, pair[0]))
        keys, items = tuple(key for key, _ in pairs), [item for _, item in pairs]

    children: list[Tree] = []
    try:
        for item in items:
            children.append(_walk(item, nodes, sort_keys, depth_left - 1))
    except Unusable as problem:
        problem.path = (keys[len(children)] if keys else len(children), *problem.path)
        raise
    if not isinstance(value, (tuple, list)):
        return Tree("dict", tuple(children), keys)
    if keys:
        return Tree("named", tuple(children), keys, type(value).__module__, type(value).__name__)
    return Tree("tuple" if isinstance(value, tuple) else "list", tuple(children))


def _plain(key: object) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, (int, np.integer)) and -(2**63) <= key < 2**63:
        return int(key)
    raise Unusable(f"has the key {key!r}; expected str or int keys")


def _holds_only_numbers(value: list[Any]) -> bool:
    """Level by level and each list once, so that shared or cyclic lists cost no extra."""
    level, size = [value], 1
    for _ in range(MAX_DEPTH):
        size *= max(map(len, level))
        kinds = {kind for part in level for kind in set(map(type, part))}
        if not all(issubclass(kind, (list, *_NUMBERS)) for kind in kinds):
            return False
        if not any(issubclass(kind, list) for kind in kinds):
            if size > _MAX_LIST_ITEMS:
                raise Unusable(f"is a list of over {_MAX_LIST_ITEMS} numbers; pass an array")
            return True
        level = list({id(x): x for part in level for x in part if isinstance(x, list)}.values())
    raise Unusable(f"is nested more than {MAX_DEPTH} deep, or contains itself")


def unflatten(tree: Tree, leaves: Iterator[Any]) -> Any:
    if tree.kind == "leaf":
        return next(leaves)
    if tree.kind == "none":
        return None
    children = [unflatten(child, leaves) for child in tree.children]
    if tree.kind == "dict":
        return dict(zip(tree.keys, children, strict=True))
    if tree.kind == "named":
        return tuple.__new__(_named_tuple(tree.module, tree.name, tree.keys), children)
    return tuple(children) if tree.kind == "tuple" else children


def paths(tree: Tree, prefix: Path = ()) -> Iterator[Path]:
    """Where each leaf is, in the order of `flatten`."""
    if tree.kind == "leaf":
        yield prefix
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from paths(child, (*prefix, key))


_named_tuples: dict[tuple[str, str, Path], type[tuple[Any, ...]]] = {}


def _named_tuple(module: str, name: str, fields: Path) -> type[tuple[Any, ...]]:
    """The user's own class if this process has it, else one like it. Nothing is imported."""
    identity = module, name, fields
    if identity not in _named_tuples:
        found, candidates = None, tuple.__subclasses__()
        for kind in candidates:
            if getattr(kind, "_fields", None) == fields:
                candidates.extend(kind.__subclasses__())
                if (kind.__module__, kind.__name__) == (module, name):
                    found = kind
        _named_tuples[identity] = found or _look_alike(module, name, fields)
    return _named_tuples[identity]


def _look_alike(module: str, name: str, fields: Path) -> type[tuple[Any, ...]]:
    make: Any = collections.namedtuple
    kind: Any = make(name, [str(field) for field in fields], rename=True, module=module)
    kind.__reduce__ = lambda self: (_rebuild, (module, name, fields, tuple(self)))
    return kind  # type: ignore[no-any-return]


def _rebuild(module: str, name: str, fields: Path, values: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple.__new__(_named_tuple(module, name, fields), values)
