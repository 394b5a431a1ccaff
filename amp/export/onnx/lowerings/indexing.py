"""Ops that move values: views, joins, padding, and reading and writing by index."""

from __future__ import annotations

import math
from typing import Any

from amp.export.onnx.graph import BOOL, INT64, Value
from amp.export.onnx.lowerings.table import Builder, lowers

Key = tuple[Any, ...]
_WHOLE = slice(None)

lowers("cast", "copy", roles="i")(lambda builder, x, to=None: x)  # every result is cast to its own dtype
lowers("reshape", roles="i")(lambda builder, x, shape: x.reshape(builder.shape))
lowers("transpose", roles="i")(lambda builder, x, dims: builder("Transpose", x, perm=dims) if dims else x)
lowers("expand", roles="i")(lambda builder, x, shape: builder("Expand", x, list(shape)))
lowers("concat", native=True)(lambda builder, *parts, dim: builder("Concat", *parts, axis=dim))
lowers("stack", native=True)(
    lambda builder, *parts, dim: builder("Concat", *(builder("Unsqueeze", x, [dim]) for x in parts), axis=dim)
)
lowers("embedding", roles="vi", native=True)(
    lambda builder, table, indices, padding_idx: builder("Gather", table, indices.to(INT64))
)
lowers("gather", roles="vi", native=True)(
    lambda builder, x, indices, dim: builder("GatherElements", x, indices.to(INT64), axis=dim)
)


@lowers("pad", native=True)
def _pad(builder: Builder, x: Value, widths: tuple[tuple[int, int], ...], value: float) -> Value:
    return builder("Pad", x, [pair[side] for side in (0, 1) for pair in widths], value)


@lowers("scatter", roles="vvi", native=True)
def _scatter(builder: Builder, x: Value, source: Value, indices: Value, dim: int) -> Value:
    shape = list(indices.shape)
    updates = (
        builder("Slice", source, [0] * len(shape), shape)
        if source.shape
        else builder("Expand", source, shape)
    )
    return builder("ScatterElements", x, indices.to(INT64), updates, axis=dim)


def _one_part_per_axis(builder: Builder, shape: tuple[int, ...], key: Key) -> tuple[list[Any], list[int]]:
    """Return the key as one slice or int64 value per axis, and the shape with the axes that None adds."""
    key = tuple(
        part
        if part is None or part is ... or isinstance(part, slice | Value)
        else builder.graph.constant(part)
        for part in key
    )
    masks = [part for part in key if isinstance(part, Value) and part.dtype == BOOL]
    if not all(mask.shape for mask in masks):
        raise NotImplementedError("the op 'index' has no lowering for a single True or False; use amp.where")
    named = sum(part is not None and part is not ... for part in key) + sum(len(m.shape) - 1 for m in masks)
    parts: list[Any] = []
    sizes = list(shape)
    for part in key:
        if part is None:
            sizes.insert(len(parts), 1)
            parts.append(_WHOLE)
        elif part is ...:
            parts += [_WHOLE] * (len(shape) - named)
        elif isinstance(part, slice):
            parts.append(part)
        elif part.dtype != BOOL:
            parts.append(part.to(INT64))
        elif part.constant is not None:
            parts += [builder.graph.constant(each, INT64) for each in part.constant.nonzero()]
        else:
            found = builder("NonZero", part)
            rows = (builder("Gather", found, builder.graph.constant(row)) for row in range(len(part.shape)))
            parts += [Value(builder.graph, row.name, INT64, (-1,)) for row in rows]
    return parts, sizes


def _apply_slices(builder: Builder, x: Value, parts: list[Any], sizes: list[int]) -> tuple[Value, list[int]]:
    """Apply the slices among `parts`, and return the result and its shape."""
    spans = {
        axis: range(sizes[axis])[part]
        for axis, part in enumerate(parts)
        if isinstance(part, slice) and part != _WHOLE
    }
    if spans:
        taken = [span or range(0) for span in spans.values()]
        # To ONNX a stop of -1 is the last element, not the place before the first.
        stops = [span.stop if span.stop >= 0 else -(2**62) for span in taken]
        x = builder(
            "Slice", x, [span.start for span in taken], stops, list(spans), [span.step for span in taken]
        )
    return x, [len(spans[axis]) if axis in spans else size for axis, size in enumerate(sizes)]


@lowers("index", roles="i")
def _index(builder: Builder, x: Value, key: Key) -> Value:
    parts, sizes = _one_part_per_axis(builder, x.shape, key)
    x, sizes = _apply_slices(builder, x if len(sizes) == len(x.shape) else x.reshape(sizes), parts, sizes)
    axes = [axis for axis, part in enumerate(parts) if isinstance(part, Value)]
    if not axes:
        return x
    # NumPy puts the indexed axes' result in their place if they are neighbours in the key, else first.
    places = [i for i, part in enumerate(key) if not (part is None or part is ... or isinstance(part, slice))]
    place = axes[0] if places[-1] - places[0] < len(places) else 0
    if len(axes) == 1:
        return builder("Gather", x, parts[place], axis=place)
    others = [axis for axis in range(len(sizes)) if axis not in axes]
    position: Any = 0
    for axis in axes:
        position = position * sizes[axis] + builder("Mod", parts[axis], sizes[axis])
    kept = [sizes[axis] for axis in others]
    merged = math.prod(sizes[axis] for axis in axes)
    x = builder("Transpose", x, perm=[*others[:place], *axes, *others[place:]])
    return builder("Gather", x.reshape([*kept[:place], merged, *kept[place:]]), position, axis=place)


@lowers("index_put", native=True)
def _index_put(builder: Builder, x: Value, values: Value, key: Key) -> Value:
    numbered = builder("Range", builder.graph.constant(0, INT64), math.prod(x.shape), 1)
    positions = _index(builder, numbered.reshape(x.shape), key)
    updates = builder("Expand", values, builder("Shape", positions)).reshape([-1])
    return builder("ScatterElements", x.reshape([-1]), positions.reshape([-1]), updates).reshape(x.shape)
