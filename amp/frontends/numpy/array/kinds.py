"""The NumPy functions that do not compute, and so take 16 bits as they are. Every other gets fp32."""

from __future__ import annotations

from typing import Any

import numpy as np


def _functions(names: str) -> frozenset[Any]:
    return frozenset(getattr(np, name) for name in names.split())


# The same values in another order, often as a view. The result is still the weight that went in.
REARRANGING = _functions(
    "reshape ravel transpose matrix_transpose swapaxes moveaxis rollaxis squeeze expand_dims broadcast_to "
    "atleast_1d atleast_2d atleast_3d flip fliplr flipud rot90 diagonal real copy astype "
    "split array_split hsplit vsplit dsplit unstack"
) | {np.linalg.diagonal, np.linalg.matrix_transpose, np.lib.stride_tricks.sliding_window_view}

# These tell of an array, or make others like it, so every dtype stays.
INSPECTING = _functions(
    "shape ndim size result_type can_cast min_scalar_type common_type iscomplexobj isrealobj imag "
    "shares_memory may_share_memory array2string array_repr array_str broadcast_arrays meshgrid "
    "empty_like zeros_like ones_like full_like tril_indices_from triu_indices_from diag_indices_from "
    "spacing nextafter"
)

# These pick values for a new array.
SELECTING = _functions(
    "take compress extract repeat tile roll resize delete diag diagflat tril triu trim_zeros take_along_axis "
    "concatenate stack hstack vstack dstack column_stack block positive conjugate"
)

# These write to an argument, which must therefore not be copied.
WRITING = _functions("copyto put putmask place put_along_axis fill_diagonal")

SAVING = _functions("save savez savez_compressed")
