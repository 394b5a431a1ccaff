"""Ways to call each of NumPy's functions, ufuncs and methods on float arrays.

A form takes `a` and `b`, two 4 x 4 matrices, and `v`, a vector of 4. It counts if plain NumPy accepts it."""

import io

import numpy as np
import numpy.fft
import numpy.lib.recfunctions
import numpy.lib.scimath
import numpy.polynomial.polynomial

ROWS = np.array([2, 0, 3, 0])
MASK = np.array([True, False, True, True])
GRID = np.array([[1, 0, 3, 2]] * 4)
ROWS.flags.writeable = MASK.flags.writeable = GRID.flags.writeable = False


def operands():
    """Eighths that every 16-bit format holds exactly, and matrices that are well conditioned."""
    a = np.array([[15, 2, 3, 1], [2, 14, 1, 4], [3, 1, 13, 2], [1, 4, 2, 12]]) / 8
    b = np.array([[11, 5, 1, 2], [3, 10, 4, 1], [2, 6, 9, 3], [1, 2, 5, 13]]) / 8
    return [each.astype(np.float32) for each in (a, b, np.array([1, 3, 4, 7]) / 8)]


def written(write, read):
    file = io.BytesIO()
    write(file)
    file.seek(0)
    return read(file)


COMMON = [
    lambda f, a, b, v: f(a),
    lambda f, a, b, v: f(v),
    lambda f, a, b, v: f(a, b),
    lambda f, a, b, v: f(a, v),
    lambda f, a, b, v: f(v, v[::-1].copy()),
    lambda f, a, b, v: f(a, 1),
    lambda f, a, b, v: f(a, 2),
    lambda f, a, b, v: f(a, 0.75),
    lambda f, a, b, v: f(a, axis=0),
    lambda f, a, b, v: f(a, axis=-1, keepdims=True),
    lambda f, a, b, v: f(a, axis=(0, 1)),
    lambda f, a, b, v: f(a, axis=1, dtype=np.float64),
    lambda f, a, b, v: f(a, axis=0, out=v),
    lambda f, a, b, v: f(a, 0, None, v),
    lambda f, a, b, v: f(a, axis=0, where=MASK[:, None]),
    lambda f, a, b, v: f(a, axis=0, ddof=1),
    lambda f, a, b, v: f(a, out=b),
    lambda f, a, b, v: f(a, a.T, out=b),
    lambda f, a, b, v: f(a, 0, 1),
    lambda f, a, b, v: f(a, (2, 8)),
    lambda f, a, b, v: f(a, ROWS),
    lambda f, a, b, v: f(a, GRID, 1),
    lambda f, a, b, v: f(a, ROWS, v),
    lambda f, a, b, v: f(MASK, a),
    lambda f, a, b, v: f(MASK, a, b),
    lambda f, a, b, v: f(a, GRID > 1, b),
    lambda f, a, b, v: f(v, v, v),
    lambda f, a, b, v: f(a.reshape(2, 2, 4), 2),
    lambda f, a, b, v: f(a.reshape(2, 2, 4), b.reshape(2, 4, 2)),
    lambda f, a, b, v: f(a[:, :3], b[:, :3]),
    lambda f, a, b, v: f(a[:0]),
    lambda f, a, b, v: f(a[0, 0, ...]),
]

# NumPy looks for an `Array` inside a list only where it expects several arrays.
JOINS = [lambda f, a, b, v: f([a, b]), lambda f, a, b, v: f((a, b), axis=1), lambda f, a, b, v: f([a, v])]
JOINING = {"concatenate", "stack", "hstack", "vstack", "dstack", "column_stack", "block", "multi_dot"}

UFUNC = [
    lambda f, a, b, v: f(*[a, b, a][: f.nin]),
    lambda f, a, b, v: f(*[a.T, v, v][: f.nin]),
    lambda f, a, b, v: f(*[v, a, v][: f.nin]),
    lambda f, a, b, v: f(a, 2),
    lambda f, a, b, v: f(0.75, a),
    lambda f, a, b, v: f(a, [1, 2, 3, 4]),
    lambda f, a, b, v: f(a, MASK),
    lambda f, a, b, v: f(*[a, b][: f.nin], out=None if f is np.vecdot else a),
    lambda f, a, b, v: f(*[a, a.T][: f.nin], out=None if f is np.vecdot else a),
    lambda f, a, b, v: f(*[v, v][: f.nin], out=b),
    lambda f, a, b, v: f(*[a, b][: f.nin], out=b, where=MASK),
    lambda f, a, b, v: f(*[a, b][: f.nin], out=np.zeros((4, 4))),
    lambda f, a, b, v: f(*[a, b][: f.nin], dtype=np.float64),
    lambda f, a, b, v: f.reduce(a),
    lambda f, a, b, v: f.reduce(a, axis=1, keepdims=True),
    lambda f, a, b, v: f.reduce(a, initial=2.0, out=v),
    lambda f, a, b, v: f.accumulate(a),
    lambda f, a, b, v: f.reduceat(a, [0, 2]),
    lambda f, a, b, v: f.outer(v, a),
    lambda f, a, b, v: f.at(a, ROWS, *[b][: f.nin - 1]),
]

SPECIAL = {
    "apply_along_axis": [lambda f, a, b, v: f(np.sum, 0, a)],
    "apply_over_axes": [lambda f, a, b, v: f(np.sum, a, [0])],
    "astype": [lambda f, a, b, v: f(a, np.float64), lambda f, a, b, v: f(a, np.int32)],
    "bincount": [lambda f, a, b, v: f(np.array(ROWS), v)],
    "broadcast_to": [lambda f, a, b, v: f(v, (3, 4))],
    "polyfit": [lambda f, a, b, v: f(v, a, 1)],
    "can_cast": [lambda f, a, b, v: f(a, np.float64)],
    "choose": [lambda f, a, b, v: f(GRID % 2, [a, b])],
    "clip": [lambda f, a, b, v: f(a, 0.5, None, out=a), lambda f, a, b, v: f(a, max=1)],
    "compress": [lambda f, a, b, v: f(a, MASK, 0)],
    "einsum": [
        lambda f, a, b, v: f("ij,jk,k", a, b, v),
        lambda f, a, b, v: f("ii->i", a),
        lambda f, a, b, v: f(a, [2, 1], b, [1, 0]),
    ],
    "einsum_path": [lambda f, a, b, v: f("ij,jk", a, b)],
    "getfield": [lambda f, a, b, v: f(a, a.dtype)],
    "setfield": [lambda f, a, b, v: f(a, 2, a.dtype)],
    "piecewise": [lambda f, a, b, v: f(v, [MASK], [np.negative, 1])],
    "put_along_axis": [lambda f, a, b, v: f(a, GRID, b, 1)],
    "save": [lambda f, a, b, v: written(lambda file: f(file, a), np.load)],
    "savetxt": [lambda f, a, b, v: written(lambda file: f(file, a), np.loadtxt)],
    "savez": [lambda f, a, b, v: written(lambda file: f(file, w=a), lambda file: np.load(file)["w"])],
    "select": [lambda f, a, b, v: f([GRID > 1, GRID < 1], [a, b])],
    "dump": [
        lambda f, a, b, v: written(lambda file: f(a, file), lambda file: np.load(file, allow_pickle=True))
    ],
    "dumps": [lambda f, a, b, v: np.load(io.BytesIO(f(a)), allow_pickle=True)],
    "tensorinv": [lambda f, a, b, v: f(a, 1)],
    "to_device": [lambda f, a, b, v: f(a, "cpu")],
    "unstructured_to_structured": [lambda f, a, b, v: f(a)["f1"]],
}
SPECIAL["savez_compressed"] = SPECIAL["savez"]
# These would read an array as a file or a size, give bytes that vary, or corrupt it.
ONLY_SPECIAL = {"save", "savetxt", "savez", "savez_compressed", "dump", "dumps", "setfield", "getfield"}
