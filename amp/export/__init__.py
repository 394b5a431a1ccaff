"""Taking a policy to where it will run: Paddle, CANN, torchao, Megatron or an ONNX graph."""

from amp.export.ascend import to_ascend
from amp.export.megatron import to_megatron
from amp.export.onnx import to_onnx
from amp.export.paddle import to_paddle
from amp.export.torchao import to_torchao
from amp.export.translation import Translation

__all__ = ["Translation", "to_ascend", "to_megatron", "to_onnx", "to_paddle", "to_torchao"]
