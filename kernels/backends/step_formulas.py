"""A decoding step's small ops in torch's own. None waits for a GPU, so a graph can hold them."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fusedformer.kernels.backends.step_calls import AdvanceBeamsCall, EmbedCall, StoreTokensCall


def embed(call: EmbedCall) -> Tensor:
    words = F.embedding(call.tokens, call.words)
    return F.embedding(call.positions, call.places).add_(words, alpha=call.gain)


def store_tokens(call: StoreTokensCall) -> None:
    pages = call.block_table.gather(1, call.lengths.long()[:, None] - 1)
    call.cache.index_copy_(0, pages.flatten().long(), call.fresh)


def advance_beams(call: AdvanceBeamsCall) -> None:
    sentences, beam, capacity = call.history.shape
    length, idle = call.positions[:, :1], call.going[:, None] == 0
    written = torch.arange(capacity, device=length.device) - length[..., None]

    def penalty(words: Tensor) -> Tensor:
        return ((6 + words) / 6) ** call.alpha

    def of_parents(rows: Tensor, parents: Tensor) -> Tensor:
        return rows.gather(1, parents[..., None].expand(-1, -1, capacity))

    # Each beam's candidates are its ending and then its likeliest words.
    log_p = call.logits.float().log_softmax(-1).unflatten(0, (sentences, -1))
    words = log_p[..., call.end + 1 :]
    words, choices = words.topk(min(beam, words.shape[-1]))
    full = length == call.limits[:, None]
    words = (words + call.log_p[..., None]).masked_fill((full | idle)[..., None], -torch.inf)
    endings = (log_p[..., call.end] + call.log_p).masked_fill((length == 0) | idle, -torch.inf)
    scores, places = words.flatten(1).topk(beam)
    # A beam with no word to take follows the first, the only one whose first page is written.
    parents = (places // choices.shape[-1]).masked_fill(scores == -torch.inf, 0)
    tokens = choices.expand(-1, beam, -1).flatten(1).gather(1, places) + (call.end + 1)

    # An ending counts if it is among the `beam` best of all candidates.
    endings, enders = endings.sort(descending=True)
    counts = endings > scores.flip(1)
    call.endings.add_(counts.sum(1, dtype=torch.int32))
    finals = (endings / penalty(length)).masked_fill(~counts, -torch.inf)
    ended = of_parents(call.history, enders).masked_fill(written >= 0, call.end)
    best, kept = torch.cat((call.best_scores, finals), 1).topk(call.best_scores.shape[1])
    call.best_tokens.copy_(of_parents(torch.cat((call.best_tokens, ended), 1), kept))
    call.best_scores.copy_(best)

    # No continuation can score more than its log p so far at the greatest length. Once a whole
    # beam has ended, a late winner is rare, and only one that could end at once is waited for.
    horizons = torch.where(call.endings[:, None] >= beam, length + 1, call.limits[:, None])
    going = scores[:, :1] / penalty(horizons) > best[:, -1:]
    if beam == 1:
        going &= best == -torch.inf

    table, history = (of_parents(x, parents) for x in (call.block_table, call.history))
    call.block_table.copy_(torch.where(written <= 0, table, call.block_table))
    call.history.copy_(torch.where(written == 0, tokens[..., None], history))
    call.log_p.copy_(scores)
    call.tokens.copy_(tokens)
    call.positions.add_(going)
    call.lengths.add_(going)
    call.going.copy_(going[:, 0])
