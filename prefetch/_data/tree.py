"""The structure of a sample or a result, as plain data that crosses processes without pickle.

`flatten` parts a value into a `Tree` and its leaves, and `unflatten` puts the two together again.
It is not optree, since samples hold any mapping, and their structure must travel without pickle.
"""

import functools
import json
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import msgspec
import numpy as np

from prefetch._data import classes

MAX_DEPTH = 32
MAX_LEAVES = 4096
MAX_BYTES = 2**31 - 1
MAX_ROWS = 2**26
_MAX_NODES = 4 * MAX_LEAVES
_MAX_LIST_ITEMS = 2**27
_NUMBERS = (int, float, complex, np.number, np.bool_)

# The types of the arguments that `args` passes to the model as they are.
CONSTANTS = frozenset([type(None), bool, int, float, str])

Path = tuple[str | int, ...]  # the keys and indices that lead to a part of a value


class Args(msgspec.Struct, frozen=True):
    """What `args` returns."""

    positional: tuple[Any, ...]
    named: dict[str, Any]


def args(*args: Any, **kwargs: Any) -> Args:
    """Makes a sample that reaches the model as several arguments: `model(*args, **kwargs)`.

    Python's own `None`, `bool`, `int`, `float` and `str` are constants: the model gets them as they
    are, and only calls with equal ones share a batch. Every other argument is batched, as a sample
    is. So pass a number or a text that differs from call to call as a NumPy scalar:

        engine.infer(prefetch.args(obs, np.int64(action), np.str_(prompt), deterministic=True))

    Args:
        *args: The model's positional arguments.
        **kwargs: The model's keyword arguments.

    Returns:
        A value to pass wherever a whole sample goes. It can't be a part of another sample.
    """
    return Args(args, kwargs)


class Tree(msgspec.Struct, frozen=True, array_like=True):
    """A node of a structure. Its fields and their order are part of the wire protocol."""

    kind: Literal[
        "leaf", "none", "tuple", "list", "dict", "named", "dataclass", "args", "constant", "whole"
    ]
    children: tuple["Tree", ...] = ()
    keys: Path = ()  # a dict's keys, a class's fields, or the positions and names of arguments
    module: str = ""  # of a class
    name: str = ""  # a class's name, a mark on a leaf, or a constant as JSON
    # A sample's keys are sorted. Unless they were written so, this lists their indices as written.
    order: tuple[int, ...] = ()


LEAF = Tree("leaf")
RAGGED = Tree("leaf", name="ragged")  # the bytes of one packed element of a ragged result
_NONE = Tree("none")


def whole(tree: Tree) -> Tree:
    """Marks a batched value whose leaves share no batch axis. It travels entire, as one row."""
    return Tree("whole", (tree,))


class UnsupportedValue(Exception):
    """A part of a value can't be turned into rows.

    Users never see this. Whoever catches it knows what the value is, such as a sample or an output,
    and raises the right error with the text from `describe`.
    """

    def __init__(self, reason: str, path: Path = ()) -> None:
        self.reason = reason
        self.path = path

    def describe(self, root: str) -> str:
        return f"{spell(root, self.path)} {self.reason}"


class TooLarge(UnsupportedValue):
    """The value is past a limit on bytes, so nobody should copy it."""


def check_size(size: int, served_limit: int = 0) -> None:
    """Raises `TooLarge` beyond the limit for any call, or beyond a served engine's, unless 0."""
    if 0 < served_limit < min(size, MAX_BYTES):
        raise TooLarge(too_large_to_serve(size, served_limit))
    if size > MAX_BYTES:
        raise TooLarge(f"has {size:,} bytes; the limit for a call is {MAX_BYTES:,}")


def too_large_to_serve(size: int, limit: int) -> str:
    return (
        f"needs {size:,} bytes, and so is larger than the {limit:,} that a served engine takes at "
        "once; send it in parts"
    )


def spell(root: str, path: Path) -> str:
    """Writes a path as Python would, such as `sample['ids'][0]`."""
    return root + "".join(f"[{key!r}]" for key in path)


def dotted(path: Path) -> str:
    """Writes a path as `pad` and `unpad` name a leaf, such as `ids.0`."""
    return ".".join(map(str, path))


def flatten(
    value: Any, *, sample: bool, batched: bool = False, least: int = 1
) -> tuple[Tree, list[Any]]:
    """Returns a value's structure and its leaves. Whatever is no container counts as a leaf.

    Args:
        sample: Whether the value is a sample, and not an output. A sample's keys are sorted, and
            an empty list in it is a leaf.
        batched: Whether a sample has many rows. In that and in an output, a list or a tuple of
            strings is a leaf, as is a list of equally long lists of them.
        least: The fewest leaves that the value may have.

    Raises:
        UnsupportedValue: The value has too few or too many leaves, or a structure that can't
            travel.
    """
    nodes: list[Any] = []
    batched = batched or not sample
    if sample and type(value) is Args:
        given = dict(enumerate(value.positional)) | value.named
        for key, x in given.items():
            if isinstance(x, str) and type(x) not in (str, np.str_):  # It could be meant as either.
                fix = "pass a plain str for a constant, or np.str_(text) for a text"
                raise UnsupportedValue(f"is a {type(x).__name__}; {fix}", (key,))
        marked = {key: _constant(x) if type(x) in CONSTANTS else x for key, x in given.items()}
        tree = _walk(marked, nodes, sample, batched, MAX_DEPTH)
        tree = msgspec.structs.replace(tree, kind="args")
    else:
        tree = _walk(value, nodes, sample, batched, MAX_DEPTH)
    leaves = [node for node in nodes if node is not None]
    if len(leaves) > MAX_LEAVES:
        raise UnsupportedValue(f"has {len(leaves)} leaves; the limit is {MAX_LEAVES}")
    if len(leaves) < least:
        fix = "; a str argument is a constant, so pass a text as np.str_(text)"
        has_text = type(value) is Args and str in map(type, given.values())
        raise UnsupportedValue(f"holds no array, tensor, number or text{fix if has_text else ''}")
    return tree, leaves


def _constant(value: Any) -> Tree:
    """The value is kept as JSON, since as keys of a dict 1, 1.0 and True would be equal."""
    return Tree("constant", name=json.dumps(value))


_value_of_constant = functools.lru_cache(1024)(json.loads)


def _walk(value: Any, nodes: list[Any], sample: bool, batched: bool, depth_left: int) -> Tree:
    """Appends each leaf to `nodes`, and `None` for every other node, to bound their number."""
    if value is None:
        nodes.append(None)
        return _NONE
    kind = type(value)
    if kind is Tree:  # a constant, which `flatten` has put in place
        return value  # type: ignore[no-any-return]
    if kind is Args:
        raise UnsupportedValue("is prefetch.args(...), which can only be a whole sample")
    is_dataclass = hasattr(kind, "__dataclass_fields__")
    if not isinstance(value, (dict, tuple, list, Mapping)):
        if not is_dataclass or hasattr(kind, "__array__"):
            nodes.append(value)
            return LEAF
    elif (isinstance(value, list) and (sample or value) and _holds_only_numbers(value)) or (
        batched and kind in (list, tuple) and _holds_only_text(value, sample)
    ):
        nodes.append(value)
        return LEAF
    nodes.append(None)
    if not depth_left:
        raise UnsupportedValue(f"is nested more than {MAX_DEPTH} deep, or contains itself")
    parts = value.keys() if isinstance(value, Mapping) else () if is_dataclass else value
    if len(nodes) + len(parts) > _MAX_NODES:  # before a huge container is copied or walked
        raise UnsupportedValue(f"has too many parts; the limit is {MAX_LEAVES} leaves")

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
            raise UnsupportedValue(
                f"is a dataclass with the attributes {lost}, which can't travel; {fix}"
            )
    else:
        pairs = [(key if type(key) is str else _plain_key(key), x) for key, x in value.items()]
        if sample:
            written = [key for key, _ in pairs]
            pairs.sort(key=lambda pair: (type(pair[0]) is str, pair[0]))
            places = {key: place for place, (key, _) in enumerate(pairs)}
            order = () if written == list(places) else tuple(map(places.__getitem__, written))
        keys, items = tuple(key for key, _ in pairs), [item for _, item in pairs]

    children: list[Tree] = []
    try:
        for item in items:
            children.append(_walk(item, nodes, sample, batched, depth_left - 1))
    except UnsupportedValue as problem:
        problem.path = (keys[len(children)] if keys else len(children), *problem.path)
        raise
    if isinstance(value, Mapping):
        # An output that is a dataclass too, as those of transformers are, keeps its class's name.
        if is_dataclass and not sample and set(keys) <= set(classes.fields_of(kind) or ()):
            return Tree("dict", tuple(children), keys, kind.__module__, kind.__qualname__)
        return Tree("dict", tuple(children), keys, order=order)
    if keys:
        classes.note(kind)
        record: Any = "named" if isinstance(value, tuple) else "dataclass"
        return Tree(record, tuple(children), keys, kind.__module__, kind.__qualname__)
    return Tree("tuple" if isinstance(value, tuple) else "list", tuple(children))


def _plain_key(key: object) -> str | int:
    if isinstance(key, str):
        return str.__str__(key)
    if isinstance(key, (int, np.integer)) and -(2**63) <= key < 2**63:
        return int(key)
    raise UnsupportedValue(f"has the key {key!r}; expected str or int keys")


def _holds_only_numbers(value: list[Any]) -> bool:
    """Whether a list, however nested, is an array of numbers and not a structure.

    It goes level by level and visits each list once, so shared or cyclic lists cost no extra.
    """
    level, size = [value], 1
    for _ in range(MAX_DEPTH):
        size *= max(map(len, level))
        kinds = {kind for part in level for kind in set(map(type, part))}
        if not all(issubclass(kind, (list, *_NUMBERS)) for kind in kinds):
            return False
        if not any(issubclass(kind, list) for kind in kinds):
            if size > _MAX_LIST_ITEMS:
                raise UnsupportedValue(
                    f"is a list of over {_MAX_LIST_ITEMS} numbers; pass an array"
                )
            return True
        level = list({id(x): x for part in level for x in part if isinstance(x, list)}.values())
    raise UnsupportedValue(f"is nested more than {MAX_DEPTH} deep, or contains itself")


def _holds_only_text(value: Any, sample: bool) -> bool:
    """Whether it has a string for each row, or a list of equally many.

    A sample's list counts even with gaps, such as a table's `None` or NaN, so that reading it can
    say where they are.
    """
    kinds = set(map(type, value))
    if kinds == {list} and type(value) is list and len(set(map(len, value))) == 1:
        if len(value) * len(value[0]) > _MAX_LIST_ITEMS:
            return False
        kinds = {kind for row in value for kind in set(map(type, row))}
    elif sample and type(value) is list:
        kinds -= {type(None), float, int}
    return bool(kinds) and all(issubclass(kind, str) for kind in kinds)


def unflatten(tree: Tree, leaves: Iterator[Any], own_mappings: bool = False) -> Any:
    """Builds the value that has this structure and these leaves.

    With `own_mappings`, a mapping that was also a dataclass gets its class back.
    """
    if (kind := tree.kind) == "leaf":
        return next(leaves)
    if kind == "constant":
        return _value_of_constant(tree.name)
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
    """Yields the path of each leaf, in the order of `flatten`."""
    if tree.kind == "leaf":
        yield prefix
    for key, child in zip(tree.keys or range(len(tree.children)), tree.children, strict=True):
        yield from paths(child, prefix if tree.kind == "whole" else (*prefix, key))


def without_order(tree: Tree) -> Tree:
    """Returns the tree without the order in which its keys were written.

    Raises:
        ValueError: An order is no permutation of its keys, which only a faulty peer would send.
    """
    if not (tree.children or tree.order):
        return tree
    if tree.order and sorted(tree.order) != list(range(len(tree.keys))):
        raise ValueError("its keys have no such order")
    children = tuple(map(without_order, tree.children))
    return Tree(tree.kind, children, tree.keys, tree.module, tree.name)


def outline(tree: Tree) -> Tree:
    """Returns the tree without its order of keys, and without most of its constants' values.

    It keeps those that may switch the model to other code: a flag, `None`, a zero, and a single
    word such as "mean".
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
