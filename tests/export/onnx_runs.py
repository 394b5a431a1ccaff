import numpy as np
import onnx
import onnxruntime
from helpers import BF16, EPS, FP16, FP32, FP64

import amp

# One step of a 16-bit format. Wider results differ by the runtime's own exp, erf and order of summation.
TOLERANCE = {FP16: EPS[FP16], BF16: EPS[BF16], FP32: 1e-5, FP64: 1e-12}


def run_onnx(path, *inputs):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    return session.run(None, {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)})


def check_export(model, example, folder, policy, inputs, tolerance=None):
    """Export on `example`, run on `inputs`, and compare relative to the largest value."""
    path = folder / "model.onnx"
    amp.export.to_onnx(model, example, path, policy=policy)
    onnx.checker.check_model(path, full_check=True)
    with amp.auto_cast(policy=policy), amp.no_grad():
        expected = model(*map(amp.tensor, inputs)).numpy()
    (actual,) = run_onnx(path, *inputs)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    limit = (tolerance or TOLERANCE.get(expected.dtype, 0)) * np.abs(expected.astype(FP64)).max(initial=0)
    np.testing.assert_allclose(actual.astype(FP64), expected.astype(FP64), rtol=0, atol=limit)
    return onnx.load(path)
