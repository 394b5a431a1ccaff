"""Taking a policy to where it will run: Paddle's `auto_cast`, CANN's mixlist, or an ONNX graph."""

from amp.export.ascend import to_ascend
from amp.export.lists import Translation
from amp.export.onnx import to_onnx
from amp.export.paddle import to_paddle

__all__ = ["Translation", "to_ascend", "to_onnx", "to_paddle"]
