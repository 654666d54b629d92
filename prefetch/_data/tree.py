"""The structure of a sample or a result, as plain data that crosses processes without pickle."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from prefetch._data import arguments, classes
from prefetch._data.arguments import CONSTANTS, Args

MAX_DEPTH = 32
MAX_LEAVES = 4096
MAX_BYTES = 2**31 - 1
MAX_ROWS = 2**26
_MAX_NODES = 4 * MAX_LEAVES
_MAX_LIST_ITEMS = 2**27
_NUMBERS = (int, float, complex, np.number, np.bool_)

Path = tuple[str | int, ...]


class Tree(msgspec.Struct, frozen=True, array_like=True):
    kind: Literal[
        "leaf", "none", "tuple", "list", "dict", "named", "dataclass", "args", "constant", "whole"
    ]
    children: tuple["Tree", ...] = ()
    keys: Path = ()  # of a dict; a class's fields; or arguments' places and names
    module: str = ""  # of a class
    name: str = ""  # of a class; a mark on a leaf; or a constant, spelled out
    order: tuple[int, ...] = ()  # of a sample's dict, whose keys are sorted: their written order


LEAF = Tree("leaf")
RAGGED = Tree("leaf", name="ragged")  # the bytes of a whole element
_NONE = Tree("none")


def whole(tree: Tree) -> Tree:
    """For a batched value whose leaves share no batch axis. It travels entire, as one row."""
    return Tree("whole", (tree,))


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


def flatten(value: Any, *, sample: bool, least: int = 1) -> tuple[Tree, list[Any]]:
    """The structure, and whatever is not structure: the caller decides which leaves it takes.

    A sample's keys are sorted, and its empty list is an array. An output's is structure.
    """
    nodes: list[Any] = []
    if sample and type(value) is Args:
        given = dict(enumerate(value.positional)) | value.named
        marked = {key: _constant(x) if type(x) in CONSTANTS else x for key, x in given.items()}
        tree = msgspec.structs.replace(_walk(marked, nodes, sample, MAX_DEPTH), kind="args")
    else:
        tree = _walk(value, nodes, sample, MAX_DEPTH)
    leaves = [node for node in nodes if node is not None]
    if len(leaves) > MAX_LEAVES:
        raise Unusable(f"has {len(leaves)} leaves; the limit is {MAX_LEAVES}")
    if len(leaves) < least:
        raise Unusable("holds no array, tensor or number")
    return tree, leaves


def _constant(value: Any) -> Tree:
    return Tree("constant", name=arguments.spelled(value))


def _walk(value: Any, nodes: list[Any], sample: bool, depth_left: int) -> Tree:
    """Appends each leaf to `nodes`, and `None` for every other node, to bound their number."""
    if value is None:
        nodes.append(None)
        return _NONE
    kind = type(value)
    if kind is Tree:
        return value  # type: ignore[no-any-return]
    if kind is Args:
        raise Unusable("is prefetch.args(...), which can only be a whole sample")
    is_dataclass = hasattr(kind, "__dataclass_fields__")
    if not isinstance(value, (dict, tuple, list, Mapping)):
        if not is_dataclass or hasattr(kind, "__array__"):
            nodes.append(value)
            return LEAF
    elif isinstance(value, list) and (sample or value) and _holds_only_numbers(value):
        nodes.append(value)
        return LEAF
    nodes.append(None)
    if not depth_left:
        raise Unusable(f"is nested more than {MAX_DEPTH} deep, or contains itself")
    parts = value.keys() if isinstance(value, Mapping) else () if is_dataclass else value
    if len(nodes) + len(parts) > _MAX_NODES:
        raise Unusable(f"has too many parts; the limit is {MAX_LEAVES} leaves")

    keys: Path = ()
    order: tuple[int, ...] = ()
    if isinstance(value, (tuple, list)):
        items = value
        if isinstance(value, tuple):  # torch's own return types have only __match_args__
            keys = getattr(value, "_fields", None) or getattr(value, "__match_args__", ())
            keys = keys if len(keys) == len(value) else ()
    elif not isinstance(value, Mapping):
        keys = classes.fields_of(kind) or ()
        items = [getattr(value, str(field), None) for field in keys]
        if lost := classes.attributes_beside(value, keys):
            fix = "declare them as fields, with field(init=False)"
            raise Unusable(f"is a dataclass with the attributes {lost}, which can't travel; {fix}")
    else:
        pairs = [(key if type(key) is str else _plain(key), item) for key, item in value.items()]
        if sample:
            written = [key for key, _ in pairs]
            pairs.sort(key=lambda pair: (type(pair[0]) is str, pair[0]))
            places = {key: place for place, (key, _) in enumerate(pairs)}
            order = () if written == list(places) else tuple(map(places.__getitem__, written))
        keys, items = tuple(key for key, _ in pairs), [item for _, item in pairs]

    children: list[Tree] = []
    try:
        for item in items:
            children.append(_walk(item, nodes, sample, depth_left - 1))
    except Unusable as problem:
        problem.path = (keys[len(children)] if keys else len(children), *problem.path)
        raise
    if isinstance(value, Mapping):
        if is_dataclass and not sample and set(keys) <= set(classes.fields_of(kind) or ()):
            return Tree("dict", tuple(children), keys, kind.__module__, kind.__qualname__)
        return Tree("dict", tuple(children), keys, order=order)
    if keys:
        classes.note(kind)
        form: Any = "named" if isinstance(value, tuple) else "dataclass"
        return Tree(form, tuple(children), keys, kind.__module__, kind.__qualname__)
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


def unflatten(tree: Tree, leaves: Iterator[Any], own_mappings: bool = False) -> Any:
    """With `own_mappings`, a mapping that was also a dataclass gets its class back."""
    if (kind := tree.kind) == "leaf":
        return next(leaves)
    if kind == "constant":
        return arguments.constant(tree.name)
    if kind == "none":
        return None
    children = [unflatten(child, leaves, own_mappings) for child in tree.children]
    if kind == "whole":
        return children[0]
    if kind == "tuple":
        return tuple(children)
    if kind == "list":
        return children
    if kind == "named":
        return classes.named_tuple(tree.module, tree.name, tree.keys, children)
    if kind == "dataclass":
        return classes.dataclass(tree.module, tree.name, tree.keys, children)
    items: dict[Any, Any] = dict(zip(tree.keys, children))  # noqa: B905 (a keyword is slow)
    if tree.order:
        items = {tree.keys[place]: children[place] for place in tree.order}
    if kind == "args":
        return Args(tuple([items.pop(key) for key in tree.keys if type(key) is int]), items)
    return classes.mapping(tree.module, tree.name, items) if own_mappings and tree.name else items


def paths(tree: Tree, prefix: Path = ()) -> Iterator[Path]:
    """Where each leaf is, in the order of `flatten`."""
    if tree.kind == "leaf":
        yield prefix
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from paths(child, prefix if tree.kind == "whole" else (*prefix, key))


def without_order(tree: Tree) -> Tree:
    """Or `ValueError`, for a peer's order that is none."""
    if not (tree.children or tree.order):
        return tree
    if tree.order and sorted(tree.order) != list(range(len(tree.keys))):
        raise ValueError("its keys have no such order")
    children = tuple(map(without_order, tree.children))
    return Tree(tree.kind, children, tree.keys, tree.module, tree.name)


def outline(tree: Tree) -> Tree:
    """Without the order of its keys, and with only those constants that may be switches.

    These are a flag, `None`, a zero, and a single word such as "mean".
    """
    if tree.kind == "constant":
        is_a_switch = tree.name in ("0", "0.0") or tree.name.strip('"').isidentifier()
        return Tree("constant", name=tree.name if is_a_switch else "")
    return Tree(tree.kind, tuple(map(outline, tree.children)), tree.keys, tree.module, tree.name)


def nodes_of(tree: Tree) -> Iterator[Tree]:
    yield tree
    for child in tree.children:
        yield from nodes_of(child)


def has_keys_to_order(tree: Tree) -> bool:
    if tree.kind == "args":
        return sum(type(key) is str for key in tree.keys) > 1
    return tree.kind == "dict" and len(tree.keys) > 1
