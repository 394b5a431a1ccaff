"""Each op of the NumPy front end as ONNX nodes. Importing a module enters its ops in the table."""

from amp.export.onnx.lowerings import indexing, layers, losses, pointwise, reductions, windows  # noqa: F401
from amp.export.onnx.lowerings.table import TABLE as TABLE
from amp.export.onnx.lowerings.table import lower as lower
