"""Decoding one token at a time, for several beams per sentence.

Nothing is copied when beams are reordered. A sentence's cache holds what every beam wrote at every
step, and a mask shows each beam its own ancestors. The source's keys are shared by all beams.
"""

from functools import partial

import torch
from torch import Tensor

import fusedformer as ff
from fusedformer.transformer.model.packing import Packed
from fusedformer.transformer.model.transformer import Transformer

_FIRST_CAPACITY = 16  # steps


class CachedDecoder:
    def __init__(self, model: Transformer, source: Packed, beam: int) -> None:
        self._model, self._source, self._beam = model, source, beam
        self._memory = model.encode(source)
        count, device = len(source.offsets) - 1, source.tokens.device
        self.active = torch.arange(count, device=device)  # the sentences still being decoded
        self._query_offsets = torch.arange(count + 1, device=device, dtype=torch.int32) * beam
        self._step = 0
        self._itself = torch.eye(beam, dtype=torch.bool, device=device)
        self._ancestors = self._itself.new_empty((count, beam, 0))
        # For each layer, keys and values as (sentences, heads, steps * beam, size).
        self._caches = [
            [x.new_empty((count, x.shape[1], _FIRST_CAPACITY * beam, x.shape[2])) for x in pair]
            for pair in self._memory
        ]

    def step(self, tokens: Tensor) -> Tensor:
        """Takes each beam's last token, (sentences, beam), and gives the next one's logits."""
        model, flat = self._model, tokens.flatten()
        self._ancestors = torch.cat((self._ancestors, self._itself.expand(len(tokens), -1, -1)), 2)
        x = model.embed(flat, torch.full_like(flat, self._step), self._step + 1)
        attends = [partial(self._attend_cache, cache) for cache in self._caches]
        features = model.decode(x, attends, self._memory, self._attend_source)
        self._step += 1
        return model.logits(features).unflatten(0, tokens.shape)

    def follow(self, parents: Tensor) -> None:
        """Beam j of sentence i now continues its beam parents[i, j]."""
        self._ancestors = self._ancestors.take_along_dim(parents[..., None], 1)

    def keep(self, rows: Tensor) -> None:
        """Goes on with only these of the active sentences."""
        self.active, self._ancestors = self.active[rows], self._ancestors[rows]
        for cache in self._caches:
            cache[:] = [x.index_select(0, rows) for x in cache]
        # A finished sentence has no queries, and its keys stay where they are.
        counts = torch.zeros_like(self._query_offsets).index_fill_(0, self.active + 1, self._beam)
        self._query_offsets = counts.cumsum(0, dtype=torch.int32)

    def _attend_cache(self, cache: list[Tensor], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        q, k, v = (x.view(-1, self._beam, *x.shape[1:]).transpose(1, 2) for x in (q, k, v))
        begin, end = self._step * self._beam, (self._step + 1) * self._beam
        if end > cache[0].shape[2]:
            cache[:] = [torch.cat((x, torch.empty_like(x)), 2) for x in cache]
        keys, values = cache
        keys.narrow(2, begin, self._beam).copy_(k)
        values.narrow(2, begin, self._beam).copy_(v)
        mask = self._ancestors.unsqueeze(1) if self._beam > 1 else None
        out = ff.attention(q, keys.narrow(2, 0, end), values.narrow(2, 0, end), mask=mask)
        return out.transpose(1, 2).flatten(0, 1)

    def _attend_source(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        source = self._source
        return ff.varlen_attention(
            q, k, v, self._query_offsets, source.offsets, self._beam, source.longest
        )
