"""The replayed search, against plain formulas and against trying everything."""

import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from runs import run_cli
from small_models import VARIATIONS, sentences, small_model

import fusedformer as ff
from fusedformer.kernels.functional import replay
from fusedformer.transformer import Packed, Translator
from fusedformer.transformer.decoding import search as search_module
from fusedformer.transformer.decoding.search import Search, Searcher
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.model.special_tokens import BEGIN, END

RUN = Path(__file__).parent / "data" / "run-v1"
LINES = (RUN / "text.digits").read_text().splitlines()
# The first takes the kernel for one-token pages. In the others, axes of size 1 blur the strides.
SIZES = [
    {"heads": 2, "d_k": 16, "d_v": 48},
    {"d_model": 33, "heads": 3, "d_k": 1, "d_v": 1},
    {"d_ff": 1, "heads": 2, "d_k": 1, "d_v": 3},
    {"heads": 1, "d_k": 3, "d_v": 1},
]


def talkative_model(**changes):
    """Its sentences end at different steps."""
    model = small_model(**changes).eval()
    with torch.no_grad():
        model.embedding.mul_(0.5)
        model.embedding[END] = model.decoder[-1].feed_forward_norm.bias * 1.5
    return model


def uncached_scores(model, source, targets, alpha):
    labels = Packed.of([[*tokens, END] for tokens in targets])
    with torch.no_grad():
        logits = model(Packed.of([source] * len(targets)), labels.shifted(BEGIN))
    losses = F.cross_entropy(logits, labels.tokens, reduction="none")
    return -labels.pad(losses).sum(1) / ((5 + labels.offsets.diff()) / 6) ** alpha


def poisoned(*arguments, make=torch.Tensor.new_empty, **options):
    x = make(*arguments, **options)
    return x.fill_(torch.nan) if x.is_floating_point() else x


def assert_same(found, expected):
    assert [[x.tokens for x in row] for row in found] == [
        [x.tokens for x in row] for row in expected
    ]
    scores = [[x.score for row in rows for x in row] for rows in (found, expected)]
    assert scores[0] == pytest.approx(scores[1], rel=1e-4, abs=1e-4)


@pytest.mark.parametrize("changes", VARIATIONS + SIZES, ids=str)
@settings(max_examples=settings().max_examples // 4 + 1)
@given(
    seed=st.integers(0, 1000),
    beam=st.sampled_from([1, 2, 4, 7]),
    alpha=st.sampled_from([0.0, 0.6, 2.0]),
    count=st.sampled_from([1, 3, 20]),
    thread_count=st.sampled_from([1, 3]),
)
def test_a_replay_equals_the_plain_search_and_the_uncached_model(
    threads, seed, changes, beam, alpha, count, thread_count
):
    torch.manual_seed(seed)
    threads(thread_count)
    model, sources = talkative_model(**changes), sentences(*torch.randint(2, 9, (count,)).tolist())
    search = Search(beam=beam, alpha=alpha, extra_length=seed % 5, n_best=1 + seed % beam)
    searcher = Searcher(model)
    found = searcher(sources, search)
    with ff.use_backend("reference"):
        assert_same(found, searcher(sources, search))
    scores, targets = zip(*found[-1], strict=True)
    assert scores == pytest.approx(uncached_scores(model, sources[-1], targets, alpha), abs=1e-3)


@pytest.mark.parametrize("backend_name", ["cpu", "reference"])
@given(seed=st.integers(0, 1000), alpha=st.sampled_from([0.0, 0.6, 3.0]))
def test_a_wide_beam_equals_exhaustive_search(backend_name, seed, alpha):
    torch.manual_seed(seed)
    model, sources = small_model(vocab_size=6, layers=1).eval(), sentences(3, 2, vocab_size=6)
    # Most of these beams have no word to take, and must not read what was never written.
    unwritten = mock.patch.object(torch.Tensor, "new_empty", poisoned)
    with ff.use_backend(backend_name), unwritten:
        results = Searcher(model)(sources, Search(beam=110, alpha=alpha, extra_length=2, n_best=3))
    for source, found in zip(sources, results, strict=True):
        every = [
            list(words)
            for length in range(1, len(source) + 2)
            for words in itertools.product((3, 4, 5), repeat=length)
        ]
        scores, best = uncached_scores(model, source, every, alpha).topk(3)
        assert [hypothesis.tokens for hypothesis in found] == [every[index] for index in best]
        assert [hypothesis.score for hypothesis in found] == pytest.approx(scores, abs=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.parametrize("beam", [1, 4, 21])
def test_results_do_not_depend_on_the_batch_or_on_earlier_ones(beam, precision):
    searcher, sources = Searcher(talkative_model(), precision), sentences(5, 40, 2, 8, 3, 6)
    search = Search(beam=beam, extra_length=4)
    together = searcher(sources, search)
    assert_same(together, [searcher([source], search)[0] for source in sources])
    for (best,), source in zip(together, sources, strict=True):
        assert 1 <= len(best.tokens) <= len(source) - 1 + 4


@pytest.mark.parametrize(("positions", "length"), [("sinusoidal", 2 + 120), ("learned", 109)])
def test_a_sentence_may_outgrow_the_first_cache(positions, length):
    model = small_model(layers=1, positions=positions, max_length=110).eval()
    with torch.no_grad():
        model.decoder[-1].feed_forward_norm.bias += 1
        model.embedding[END] = -1
    (source,) = sentences(3)
    ((best,),) = Searcher(model)([source], Search(beam=2, extra_length=120))
    assert len(best.tokens) == length
    assert best.score == pytest.approx(uncached_scores(model, source, [best.tokens], 0.6), rel=1e-4)


def test_heads_that_no_kernel_takes_are_searched_without_a_recording():
    model, (source,) = talkative_model(layers=1, heads=1, d_k=520), sentences(4)
    ((best,),) = Searcher(model)([source], Search(extra_length=2))
    assert best.score == pytest.approx(uncached_scores(model, source, [best.tokens], 0.6), rel=1e-4)


@pytest.mark.parametrize("context", [torch.autocast("cpu"), torch.profiler.profile(), ff.report()])
def test_a_step_is_recorded_under_torchs_machinery(context):
    model, sources, search = talkative_model(), sentences(5, 3), Search(extra_length=3)
    with context:
        found = Searcher(model)(sources, search)
    assert_same(found, Searcher(model)(sources, search))


def test_graphs_go_on_with_finished_and_unused_sentences():
    """A graph's size is rounded up. Here a stand-in repeats the calls, and a capture runs none."""
    captured = []

    class Graph:
        def replay(self):
            self.step(self.state)

    @contextmanager
    def capture(graph, *_):
        captured.append(graph)
        yield

    def record(step, state, *_):
        def maybe_captured(state):
            if captured and not hasattr(captured[-1], "step"):
                captured[-1].step, captured[-1].state = step, state
            else:
                step(state)

        return replay._GraphReplay(maybe_captured, state)

    model, search = talkative_model(), Search(beam=3, n_best=2, extra_length=3, batch_size=7)
    sources = sentences(*range(2, 14))
    cuda = {"CUDAGraph": Graph, "graph": capture, "Stream": object, "device": nullcontext}
    with mock.patch.object(replay, "record", record), mock.patch.multiple(torch.cuda, **cuda):
        found = Searcher(model)(sources, search)
    assert {len(graph.state[0]) for graph in captured} == {1, 2, 4, 7}
    assert_same(found, Searcher(model)(sources, search))


def test_a_kernel_that_cannot_be_recorded_says_so():
    x = torch.randn(2, 8)
    with pytest.raises(RuntimeError, match="cannot be recorded"):
        replay.record(lambda _: ff.masked_softmax(x), [], 1, x)
    torch.testing.assert_close(ff.masked_softmax(x), x.softmax(-1))


def test_a_step_is_recorded_once_and_its_buffers_are_given_back():
    made = []

    class Counted(search_module.Decoder):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            made.append(weakref.ref(self._memory[0][0].untyped_storage()))

    translator = Translator.load(RUN, "cpu")
    with mock.patch.object(search_module, "Decoder", Counted):
        translator.translate(LINES, batch_size=8)
        for line in LINES[:5]:
            translator.translate(line)
        assert len(made) == 1
        translator.translate(LINES[0], beam=2)
    assert [storage() is None for storage in made] == [True, False]


def test_threads_share_a_translator():
    translator = Translator.load(RUN, "cpu")
    jobs = [(LINES[start : start + 1 + start % 9], 1 + start % 3) for start in range(60)]

    def translate(job):
        return translator.translate(job[0], beam=job[1])

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(translate, jobs)) == list(map(translate, jobs))


def test_a_translator_follows_its_model_and_can_be_pickled():
    translator = Translator.load(RUN, "cpu")
    before = translator.n_best(LINES[:3])
    assert pickle.loads(pickle.dumps(translator)).n_best(LINES[:3]) == before
    with torch.no_grad():
        translator.model.decoder[0].feed_forward.output.weight.mul_(0.5)
    fresh = Translator(translator.model, translator.tokenizer)
    assert before != translator.n_best(LINES[:3]) == fresh.n_best(LINES[:3])


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_damaged_weights_are_named_at_every_precision(precision):
    translator = Translator.load(RUN, "cpu", precision=precision)
    with torch.no_grad():
        translator.model.decoder[0].feed_forward.inner.weight[0, 0] = torch.nan
    with pytest.raises(InputError, match="not finite"):
        translator.translate(LINES[0])


@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_narrow_weights_translate_nearly_alike(capsys, precision):
    arguments = ("translate", RUN, "--input", RUN / "text.digits", "--device", "cpu")
    exact, narrow = (run_cli(capsys, *arguments, "--precision", x)[1] for x in ("fp32", precision))
    same = [a == b for a, b in zip(exact.splitlines(), narrow.splitlines(), strict=True)]
    assert sum(same) >= 0.9 * len(LINES)


def test_a_precision_that_cannot_be_had_is_named():
    with pytest.raises(InputError, match="one of fp32, bf16, int8"):
        Translator.load(RUN, precision="fp8")
    with pytest.raises(InputError, match="int8 needs the cpu"):
        small_model().to("meta").for_inference("int8")
