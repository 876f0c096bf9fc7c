"""What a backend is told. Each kernel is described here once, and read everywhere by name.

The ops' schemas and the native libraries' argument lists follow from these fields. A new field
goes last, with a default, so that exported programs still load. `op` is a call's name in reports
and in the dispatch table. `seed`, `drop_threshold` and `keep_gain` are a `dropout.Dropout`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fusedformer.kernels.backends import step_calls

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A call's `activation` indexes this, as does `Activation` in csrc/common/params.h.
ACTIVATIONS = (None, "relu", "gelu", "gelu_tanh", "silu")
# Kernels count positions along a sequence or a row in 32 bits, and add two such counts.
MAX_LENGTH = (1 << 30) - 1


class AttentionCall(NamedTuple):
    """Tensors are (batch, head, row, column), or (token, head, column) if offsets are given."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    bias: Tensor | None
    sinks: Tensor | None
    query_offsets: Tensor | None
    key_offsets: Tensor | None
    max_queries: int  # exact without offsets; with them, only a hint
    max_keys: int
    left: int
    right: int
    align_end: bool
    scale: float
    softcap: float  # 0 turns it off
    with_lse: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float
    alibi_slopes: Tensor | None = None  # fp32, (heads,) or (sequences, heads)
    key_lengths: Tensor | None = None  # int32, (batch,)
    block_table: Tensor | None = None  # int32, (batch, blocks); the first axis of k and v is pages
    contiguous_out: bool = False  # otherwise the output is stored in the order of q

    @property
    def op(self) -> str:
        return "attention"


class AttentionBackwardInputs(NamedTuple):
    """The backward kernel takes these after the forward's call. It never sees a block table."""

    out: Tensor
    stats: Tensor
    d_out: Tensor
    d_lse: Tensor | None
    bias_gradient: bool


class SoftmaxCall(NamedTuple):
    """`x` has one to four axes."""

    x: Tensor
    mask: Tensor | None
    left: int
    right: int
    align_end: bool
    scale: float
    keep_undropped: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float

    @property
    def op(self) -> str:
        return "masked_softmax"


class SoftmaxBackwardCall(NamedTuple):
    probabilities: Tensor
    d_out: Tensor
    scale: float
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float


class LayerNormCall(NamedTuple):
    """Normalises the last axis. The residual has the dtype of `x`, or a wider one."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    eps: float
    keep_sum: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float
    rms: bool = False  # takes the mean to be zero, and saves it so

    @property
    def op(self) -> str:
        return "rms_norm" if self.rms else "layer_norm"


class LayerNormBackwardCall(NamedTuple):
    sum: Tensor
    weight: Tensor | None
    moments: Tensor
    d_out: Tensor
    d_sum_out: Tensor | None
    d_x_dtype: int  # indexes KERNEL_DTYPES; -1 where the gradient of x is that of the sum
    parameter_gradients: bool
    seed: Tensor | None
    drop_threshold: int
    keep_gain: float
    rms: bool = False


class LinearCall(NamedTuple):
    """activation(x @ weight.T + bias), over the last axis of `x`."""

    x: Tensor
    weight: Tensor
    bias: Tensor | None
    activation: int

    @property
    def op(self) -> str:
        return "linear"


class RotaryCall(NamedTuple):
    """`x` has one to four axes. `cos` and `sin` broadcast to all but its last, and count pairs."""

    x: Tensor
    cos: Tensor
    sin: Tensor
    interleaved: bool  # a pair is two neighbours, and otherwise a column from each half
    inverse: bool  # turns the other way, which is the backward pass

    @property
    def op(self) -> str:
        return "rotary"


class ActivationCall(NamedTuple):
    """activation(gate), times `up` if there is one."""

    gate: Tensor
    up: Tensor | None
    activation: int  # a GELU or SiLU

    @property
    def op(self) -> str:
        if self.up is None:
            return "activation"
        return "swiglu" if ACTIVATIONS[self.activation] == "silu" else "geglu"


class ActivationBackwardCall(NamedTuple):
    gate: Tensor
    up: Tensor | None
    d_out: Tensor
    activation: int


class LossCall(NamedTuple):
    """The op cuts this into matrix products and `CrossEntropyCall`s."""

    hidden: Tensor  # (rows, width)
    weight: Tensor  # (classes, width)
    bias: Tensor | None
    target: Tensor  # int64, (rows,)
    row_scales: Tensor | None  # each row's weight in the gradients
    smoothing: float
    ignore_index: int
    consistency: float  # if positive, the two halves of the rows are twins
    softcap: float
    summed: bool
    hidden_gradient: bool
    weight_gradient: bool
    bias_gradient: bool

    @property
    def op(self) -> str:
        return "linear_cross_entropy"


class CrossEntropyCall(NamedTuple):
    """Gives each row's loss, and with `scales` overwrites the logits with their gradient.

    All tensors are contiguous. A target that is no class gives a loss and gradients of NaN.
    """

    logits: Tensor  # (rows, classes), before the softcap
    target: Tensor  # int64, (rows,)
    scales: Tensor | None  # fp32, (rows,): multiplies a row's gradient
    smoothing: float
    softcap: float  # 0 turns it off


ForwardCall = (
    AttentionCall
    | SoftmaxCall
    | LayerNormCall
    | LinearCall
    | RotaryCall
    | ActivationCall
    | LossCall
)


class Description(NamedTuple):
    """A backend's method takes the call, the fields of `extras`, and then the buffers to fill."""

    call: Any
    buffers: tuple[str, ...]  # one that ends in "?" may be None
    extras: Any = None
    updates: tuple[str, ...] = ()  # the call's own tensors that it writes to

    @property
    def inputs(self) -> dict[str, Any]:
        return self.call.__annotations__ | (self.extras.__annotations__ if self.extras else {})


KERNELS = {
    "attention_forward": Description(AttentionCall, ("out", "stats")),
    "attention_backward": Description(
        AttentionCall, ("d_q", "d_k", "d_v", "d_bias?", "delta"), AttentionBackwardInputs
    ),
    "softmax_forward": Description(SoftmaxCall, ("out", "undropped?")),
    "softmax_backward": Description(SoftmaxBackwardCall, ("d_x",)),
    "layer_norm_forward": Description(LayerNormCall, ("out", "sum?", "moments")),
    "layer_norm_backward": Description(LayerNormBackwardCall, ("d_sum", "d_x?", "d_parameters?")),
    "linear": Description(LinearCall, ("out",)),
    "add_linear": Description(LinearCall, ("out",)),  # adds to what the buffer holds
    "rotary": Description(RotaryCall, ("out",)),
    "activation_forward": Description(ActivationCall, ("out",)),
    "activation_backward": Description(ActivationBackwardCall, ("d_gate", "d_up?")),
    "cross_entropy": Description(CrossEntropyCall, ("losses",)),
    "packing_layout": Description(step_calls.PackingLayoutCall, (), updates=("layout",)),
    "packed_linear": Description(step_calls.PackedLinearCall, ("out",)),
    "embed": Description(step_calls.EmbedCall, ("out",)),
    "store_tokens": Description(step_calls.StoreTokensCall, (), updates=("cache",)),
    "advance_beams": Description(step_calls.AdvanceBeamsCall, (), updates=step_calls.Beams._fields),
}
