import itertools

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from fusedformer.benchmarks.stock import StockTransformer, in_torch_names
from fusedformer.transformer import Packed, Transformer, TransformerConfig
from fusedformer.transformer.config import Recipe
from fusedformer.transformer.decoding.cache import CachedDecoder
from fusedformer.transformer.decoding.search import Search, _largest, beam_search
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.layers import dropout, sinusoids
from fusedformer.transformer.model.special_tokens import BEGIN, END, UNKNOWN
from fusedformer.transformer.training.trainer import learning_rate

VARIATIONS = [{}, {"norm": "pre"}, {"positions": "learned"}, {"heads": 3, "d_k": 5, "d_v": 12}]


def small_model(vocab_size=40, **changes):
    sizes = {"layers": 2, "d_model": 32, "d_ff": 48, "heads": 4, "dropout": 0.0}
    model = Transformer(TransformerConfig(vocab_size, **sizes | changes))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.15 * torch.randn_like(parameter)
    return model


def sentences(*lengths, vocab_size=40):
    return [
        [*torch.randint(END + 1, vocab_size, (length - 1,)).tolist(), END] for length in lengths
    ]


def test_logits_and_gradients_equal_torch_nn(backend):
    model = small_model()
    stock, device = StockTransformer(model), model.embedding.device
    source, labels = Packed.of(sentences(7, 2, 11), device), Packed.of(sentences(4, 9, 1), device)
    target = labels.shifted(BEGIN)
    expected = stock(source.pad(source.tokens), ~source.exists(), target.pad(target.tokens))[
        target.exists()
    ]
    torch.testing.assert_close(model(source, target), expected, rtol=1e-4, atol=1e-4)

    F.cross_entropy(expected, labels.tokens, label_smoothing=0.1).backward()
    (model.loss(source, target, labels.tokens, 0.1) / len(labels.tokens)).backward()
    found = in_torch_names({name: x.grad for name, x in model.named_parameters()})
    torch.testing.assert_close(found, {name: x.grad for name, x in stock.named_parameters()})


def test_pre_norm_equals_torchs_norm_first():
    model = small_model(norm="pre", layers=1)
    layer = torch.nn.TransformerEncoderLayer(32, 4, 48, 0.0, batch_first=True, norm_first=True)
    weights = {
        name.removeprefix("encoder.layers.0."): x
        for name, x in in_torch_names(model.state_dict()).items()
    }
    # Each of our norms follows a block, and so is the one that torch puts before the next.
    for kind in ("weight", "bias"):
        weights |= {
            f"norm1.{kind}": weights[f"encoder_norm.{kind}"],
            f"norm2.{kind}": weights[f"norm1.{kind}"],
        }
    layer.load_state_dict({name: weights[name] for name in layer.state_dict()})
    source, last = Packed.of(sentences(6)), model.encoder[0].feed_forward_norm
    encoded = F.layer_norm(
        layer(model.embed(source.tokens, source.positions, 6)), (32,), last.weight, last.bias
    )
    torch.testing.assert_close(model.encode(source)[0], model.decoder[0].cross.kv.split(encoded))


@pytest.mark.parametrize("changes", VARIATIONS, ids=str)
def test_attention_weights_come_with_the_same_logits(changes):
    model, source, target = (
        small_model(**changes),
        Packed.of(sentences(7, 2)),
        Packed.of(sentences(4, 9)),
    )
    logits, weights = model(source, target, return_attention=True)
    torch.testing.assert_close(logits, model(source, target))
    assert [len(layers) for layers in weights] == [2, 2, 2]
    assert weights.cross[0].shape == (2, model.config.heads, 9, 7)
    torch.testing.assert_close(weights.cross[1].sum(-1)[:, 0], target.exists().float())
    assert not weights.cross[0][1, :, :, 2:].any()
    assert not weights.decoder[0].triu(1).any()


@pytest.mark.parametrize("p", [0.0, 0.1, 0.9])
def test_embedding_dropout_has_its_rate_and_gain(p):
    out = dropout(torch.ones(333, 301), p)
    assert (out == 0).float().mean() == pytest.approx(p, abs=0.005)
    assert out[out != 0].unique() == pytest.approx(1 / (1 - p))


def test_word_dropout_swaps_in_the_unknown_token_only_in_training():
    model = Transformer(TransformerConfig.preset("tiny", dropout=0.0, word_dropout=0.25))
    tokens, positions = torch.full((8000,), 7), torch.zeros(8000, dtype=torch.int64)
    seen = model.embed(tokens, positions, 1)
    own, unknown = (model.eval().embed(x, positions, 1) for x in (tokens, tokens * 0 + UNKNOWN))
    swapped = (seen != own).any(1)
    assert swapped.float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(seen[swapped], unknown[swapped])


def test_two_passes_that_agree_pay_nothing_for_consistency():
    model = Transformer(TransformerConfig.preset("tiny", vocab_size=50))
    source, labels = Packed.of([[5, 6, 7, END], [8, END]]), Packed.of([[9, END], [10, 11, END]])

    def loss(consistency):
        torch.manual_seed(0)
        return model.loss(source, labels.shifted(BEGIN), labels.tokens, 0.1, consistency)

    assert loss(2.0) > loss(1.0)
    model.eval()
    torch.testing.assert_close(loss(2.0), loss(0.0))


def test_the_papers_sizes_and_formulas():
    with torch.device("meta"):
        counts = [
            sum(x.numel() for x in Transformer(TransformerConfig.preset(name)).parameters())
            for name in ("base", "big")
        ]
    assert counts == [63_082_496, 214_245_376]
    angle = torch.tensor(7 / 10000 ** (4 / 16))
    torch.testing.assert_close(
        sinusoids(8, 16, torch.zeros(1))[7, 4:6], torch.stack((angle.sin(), angle.cos()))
    )
    for step in (1, 4000, 100000):
        assert learning_rate(step, Recipe(), 512) == pytest.approx(
            512**-0.5 * min(step**-0.5, step * 4000**-1.5)
        )


@pytest.mark.parametrize(
    "changes",
    [{"heads": 7}, {"layers": 0}, {"dropout": 1.0}, {"norm": "none"}, {"d_ff": "8"}],
    ids=str,
)
def test_bad_settings_are_named(changes):
    with pytest.raises(InputError, match=next(iter(changes))):
        TransformerConfig(**changes)


@pytest.mark.parametrize("changes", VARIATIONS, ids=str)
@torch.no_grad()
def test_cached_decoding_equals_uncached(changes):
    model, sources, beam = small_model(**changes).eval(), sentences(5, 9, 3), 3
    decoder = CachedDecoder(model, Packed.of(sources), beam)
    history = torch.full((3, beam, 1), BEGIN)
    for step in range(20):
        repeated = Packed.of([sources[index] for index in decoder.active.repeat_interleave(beam)])
        uncached = model(repeated, Packed.of(history.flatten(0, 1).tolist())).view(
            *history.shape, -1
        )
        torch.testing.assert_close(
            decoder.step(history[..., -1]), uncached[:, :, -1], rtol=1e-4, atol=1e-4
        )
        parents = torch.randint(beam, history.shape[:2])
        decoder.follow(parents)
        history = torch.cat(
            (history.take_along_dim(parents[..., None], 1), torch.randint(40, (*parents.shape, 1))),
            2,
        )
        if step in (4, 17):
            rows = torch.tensor([0, 2] if step == 4 else [1])
            decoder.keep(rows)
            history = history[rows]


@given(seed=st.integers(0, 1000), alpha=st.sampled_from([0.0, 0.6, 3.0]))
@torch.no_grad()
def test_a_wide_beam_equals_exhaustive_search(seed, alpha):
    torch.manual_seed(seed)
    model, sources = small_model(vocab_size=6, layers=1).eval(), sentences(3, 2, vocab_size=6)
    search = Search(beam=110, alpha=alpha, extra_length=2, n_best=3)
    for source, found in zip(sources, beam_search(model, Packed.of(sources), search), strict=True):
        every = [
            [*words, END]
            for length in range(1, len(source) + 2)
            for words in itertools.product((3, 4, 5), repeat=length)
        ]
        labels = Packed.of(every)
        losses = F.cross_entropy(
            model(Packed.of([source] * len(every)), labels.shifted(BEGIN)),
            labels.tokens,
            reduction="none",
        )
        scores, best = (
            -labels.pad(losses).sum(1) / ((5 + labels.offsets.diff()) / 6) ** alpha
        ).topk(3)
        assert [hypothesis.tokens for hypothesis in found] == [every[index][:-1] for index in best]
        assert [hypothesis.score for hypothesis in found] == pytest.approx(
            scores.tolist(), abs=1e-4
        )


@pytest.mark.parametrize("beam", [1, 4, 21])
def test_results_do_not_depend_on_the_batch(beam):
    model, sources, search = (
        small_model().eval(),
        sentences(5, 12, 2, 8),
        Search(beam=beam, extra_length=4),
    )
    together = [found[0].tokens for found in beam_search(model, Packed.of(sources), search)]
    assert together == [
        beam_search(model, Packed.of([source]), search)[0][0].tokens for source in sources
    ]
    assert all(
        1 <= len(found) <= len(source) - 1 + 4
        for found, source in zip(together, sources, strict=True)
    )


@given(width=st.integers(1, 3000), count=st.integers(1, 12))
def test_the_grouped_top_k_is_exact(width, count):
    x = torch.randperm(3 * width).view(3, width).float()
    torch.testing.assert_close(tuple(_largest(x, count)), tuple(x.topk(min(count, width))))
