"""The order in which the model gets a mapping's keys: that of the first sample that had them."""

from msgspec.structs import replace

from prefetch._data.layout import Layout, layout_of
from prefetch._data.memo import make_room
from prefetch._data.tree import Path, Tree

_MAX_KEY_SETS = 16_384  # beyond these, a mapping keeps the order that it was written in


class KeyOrder:
    """Safe on any thread."""

    def __init__(self) -> None:
        self._first: dict[tuple[Path, Path], tuple[int, ...]] = {}  # by place and keys
        self._layouts: dict[Layout, Layout] = {}

    def applied(self, layout: Layout) -> Layout:
        """It has the same leaves in the same places, so it fits the same buffers."""
        if (known := self._layouts.get(layout)) is None:
            make_room(self._layouts)
            known = layout_of(self._arranged(layout.tree, ()), layout.leaves, layout.target)
            self._layouts[layout] = known
        return known

    def _arranged(self, tree: Tree, place: Path) -> Tree:
        order, identity = tree.order, (place, tree.keys)
        has_room = identity in self._first or len(self._first) < _MAX_KEY_SETS
        if tree.kind in ("dict", "args") and has_room:
            order = self._first.setdefault(identity, order)
        steps = zip(tree.keys or range(len(tree.children)), tree.children, strict=True)
        first = 0 if tree.kind == "args" else None  # that argument stands where a whole sample does
        places = [(place if step == first else (*place, step), child) for step, child in steps]
        children = tuple([self._arranged(child, inner) for inner, child in places])
        return replace(tree, children=children, order=order)
