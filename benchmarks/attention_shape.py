"""The sizes and options of one attention case."""

from dataclasses import dataclass

MASKS = ("none", "causal", "padding", "window", "documents", "bias")


@dataclass(frozen=True)
class Shape:
    batch: int
    heads: int
    queries: int
    keys: int
    dim: int
    kv_heads: int = 0
    mask: str = "none"
    dropout_p: float = 0.0
    dtype: str = "fp32"
    backward: bool = True
    window: int = 256  # the keys in a window, or in a document

    @property
    def is_causal(self) -> bool:
        return self.mask == "causal" and self.queries >= self.keys

    @property
    def head_label(self) -> str:
        return f"{self.heads} on {self.kv_heads}" if self.kv_heads else str(self.heads)

    def gigaflops(self, scores_per_head: float) -> float:
        products = 7 if self.backward else 2
        return 2 * products * self.heads * scores_per_head * self.dim / 1e9

    def __str__(self) -> str:
        sizes = f"{self.batch}, {self.head_label}, {self.queries} x {self.keys}, {self.dim}"
        return f"{sizes}, {self.dtype}{'' if self.backward else ', forward'}"
