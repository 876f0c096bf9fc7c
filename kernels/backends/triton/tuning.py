"""Chooses tile sizes: from a table, cut down for short sequences and until they fit the chip."""

import json
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from triton.runtime.errors import OutOfResources

from fusedformer.kernels.backends.calls import AttentionCall
from fusedformer.kernels.backends.triton import interpreting, philox
from fusedformer.kernels.backends.triton.launch import Miscompiled, Plan, next_power_of_two

SHIPPED_TABLE = Path(__file__).with_name("tilings.json")
TABLE_VARIABLE = "FUSEDFORMER_TILINGS"
# The smallest side of a tensor-core product.
_SMALLEST = 16
WARP_GROUP_CHIPS = ("sm_90", "sm_100", "sm_103")
# Here bf16 tensor cores are about 15 times as fast as fp32 arithmetic, or more, so six products of
# bf16 terms beat one of fp32. On workstation and consumer chips the ratio is 2 to 4.
_FAST_TENSOR_CORES = ("sm_80", *WARP_GROUP_CHIPS)


class Tiling(NamedTuple):
    rows: int
    keys: int
    columns: int  # of a head; a wider one is cut into chunks
    warps: int
    stages: int


@cache
def table() -> dict[str, dict[str, list[int]]]:
    """Tilings by chip and then by `format_key`. The chip "any" has every key."""
    merged = json.loads(SHIPPED_TABLE.read_bytes())
    if path := os.environ.get(TABLE_VARIABLE):
        for chip, tilings in json.loads(Path(path).read_bytes()).items():
            merged.setdefault(chip, {}).update(tilings)
    return merged


def format_key(kernel: str, bits: int, width: int, kind: str) -> str:
    return f"{kernel} {bits}-bit {width} {kind}"


def _table_key(kernel: str, call: AttentionCall) -> str:
    """Each option on the scores takes registers and shared memory, and so other tiles."""
    width = min(max(next_power_of_two(max(call.q.shape[-1], call.v.shape[-1])), 64), 256)
    options = (call.mask, call.bias, call.seed, call.alibi_slopes, call.softcap or None)
    kind = "plain" if all(option is None for option in options) else "rich"
    return format_key(kernel, 8 * call.q.dtype.itemsize, width, kind)


def precision_for(plan: Plan, call: AttentionCall, tf32_allowed: bool) -> str:
    """How tiles are multiplied. In 16 bits there is only one way."""
    if call.q.dtype.itemsize == 4 and plan.chip.name.startswith("sm_") and not interpreting():
        if tf32_allowed:
            return "tf32"
        if plan.chip.name in _FAST_TENSOR_CORES:
            return "bf16x6"
    return "ieee"


def _tiling_for(key: str, chip: str, rows: int, keys: int, on_tensor_cores: bool) -> Tiling:
    full = Tiling(*table().get(chip, {}).get(key) or table()["any"][key])
    # Lengths matter only through a power of two, so a few compilations serve them all.
    cut = full._replace(
        rows=min(full.rows, max(next_power_of_two(rows), _SMALLEST)),
        keys=min(full.keys, max(next_power_of_two(keys), philox.GROUP)),
    )
    # A warp takes 16 of the rows that the program owns.
    owned = cut.keys if key.startswith("keys") else cut.rows
    return cut._replace(warps=4) if cut != full and on_tensor_cores and owned < 128 else cut


def _ever_smaller(tiling: Tiling) -> Iterator[Tiling]:
    while True:
        yield tiling
        if tiling.stages > 2:
            tiling = tiling._replace(stages=2)
        elif tiling.rows >= tiling.keys and tiling.rows > 32:
            tiling = tiling._replace(rows=tiling.rows // 2, warps=min(tiling.warps, 4))
        elif tiling.keys > philox.GROUP:
            tiling = tiling._replace(keys=tiling.keys // 2, warps=min(tiling.warps, 4))
        elif tiling.stages > 1:
            tiling = tiling._replace(stages=1)
        elif tiling.columns > _SMALLEST:
            tiling = tiling._replace(columns=tiling.columns // 2)
        else:
            return


_fitted: dict[tuple, Tiling] = {}


def plan_fitting(
    plan: Plan,
    with_tiling: Callable[[Tiling], None],
    kernel: str,
    call: AttentionCall,
    precision: str,
    rows: int,
) -> None:
    """Calls `with_tiling` with ever smaller tilings until one fits the GPU's shared memory.

    Only the compiler knows what a kernel needs. A miscompiled one is passed over too.
    """
    key = _table_key(kernel, call)
    on_tensor_cores = call.q.dtype.itemsize == 2 or precision != "ieee"
    tiling = _tiling_for(key, plan.chip.name, rows, call.max_keys, on_tensor_cores)
    bias_dtype = None if call.bias is None else call.bias.dtype
    sizes = call.q.shape[-1], call.v.shape[-1]
    situation = (key, tiling, plan.chip, precision, sizes, call.mask is None, bias_dtype)
    steps_before = len(plan.steps)
    for candidate in _ever_smaller(_fitted.get(situation, tiling)):
        try:
            with_tiling(candidate)
        except (OutOfResources, Miscompiled) as error:
            refusal = error
            del plan.steps[steps_before:]
        else:
            _fitted[situation] = candidate
            return
    raise refusal
