"""Trees are read, linearised, scored and learned."""

import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runs import SMALL, run_cli, without_plots, write_text

from fusedformer.transformer import Parser, Translator
from fusedformer.transformer.data.tree_tags import source_text, target_text, tree_from_tags
from fusedformer.transformer.data.trees import read_trees
from fusedformer.transformer.decoding.brackets import score_brackets
from fusedformer.transformer.errors import InputError
from fusedformer.transformer.training import train


def trees_of(text):
    return list(read_trees(text.splitlines(), "text"))


def bracketed(children):
    labels = st.sampled_from(["S", "NP", "VP"])
    lists = st.lists(children, min_size=1, max_size=3)
    return st.builds(lambda label, inner: f"({label} {' '.join(inner)})", labels, lists)


FORESTS = st.lists(
    st.recursive(st.sampled_from(["(NN cat)", "(. .)", "(-LRB- -LRB-)"]), bracketed), min_size=1
).map(lambda trees: f"(ROOT {' '.join(trees)})")
TAGS = ["l(NN", "r(NN", "l(S(NP(NN", "r(NP(NN", "L(S", "R(S(VP", "R(NP", "R", "", "⁇", "L(", "(a)s"]


@given(text=FORESTS)
def test_a_tree_survives_its_tags(text):
    (tree,) = trees_of(text)
    tags = target_text(tree).split()
    assert len(tags) == len(source_text(tree.words).split())
    assert str(tree_from_tags(tree.words, tags)) == text


@given(count=st.integers(1, 12), tags=st.lists(st.sampled_from(TAGS), max_size=30))
def test_any_tags_give_a_well_formed_tree(count, tags):
    words = [f"w{index}" for index in range(count)]
    tree = tree_from_tags(words, tags)
    assert trees_of(str(tree)) == [tree]
    assert tree.words == words


def test_the_treebanks_own_layout_is_read():
    text = "( (S\n (NP-SBJ-1 (-NONE- *))\n (VP=2 (VB Go)\n (ADVP-DIR (RB home))) ))\n(NP (NN x))"
    assert list(map(str, trees_of(text))) == [
        "(ROOT (S (VP (VB Go) (ADVP (RB home)))))",
        "(ROOT (NP (NN x)))",
    ]


def test_depth_has_no_limit():
    text = "(ROOT " + "(S (NN a) " * 5000 + "(NN a)" + ")" * 5001
    (tree,) = trees_of(text)
    assert str(tree_from_tags(tree.words, target_text(tree).split())) == text


@pytest.mark.parametrize(
    "line", ["(S (NN a)", "(NN a))", "(NN a b)", "plain text", "(S (NN a) b)", "()", "(NN a (X y))"]
)
def test_a_broken_tree_is_refused_with_its_line(line):
    with pytest.raises(InputError, match="text, line 2"):
        trees_of(f"(NN fine)\n{line}")


def test_scores_follow_evalb():
    reference = "(TOP (S (NP-SBJ (NP (PRP I))) (VP (VB give) (PRT (RP up))) (PRN (, ,)) (. .)))"
    # The full stop moves, has another tag, and a particle is an adverb: none of these counts.
    same = "(ROOT (S (NP (NP (XX I))) (VP (XX give) (ADVP (XX up)) (XX ,) (XX .))))"
    assert score_brackets(trees_of(same), trees_of(reference)) == (100, 100, 100)
    # Of the five brackets, the S and one of the two NPs are found, and one more is wrong.
    other = "(S (NP (XX I)) (NP (XX give) (XX up)) (XX ,) (XX .))"
    assert score_brackets(trees_of(other), trees_of(reference)) == pytest.approx((200 / 3, 40, 50))
    with pytest.raises(InputError, match="tree 1 has other words"):
        score_brackets(trees_of("(NN you)"), trees_of(reference))


def sentence(generator):
    def noun_phrase():
        adjectives = "(JJ red) " * generator.randrange(3)
        return f"(NP (DT the) {adjectives}(NN {generator.choice(['cat', 'dog', 'owl'])}))"

    verb = generator.choice(["(VBZ sleeps)", f"(VBZ sees) {noun_phrase()}"])
    return f"(ROOT (S {noun_phrase()} (VP {verb}) (. .)))\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder, generator = tmp_path_factory.mktemp("parser"), random.Random(0)
    (folder / "trees").write_text("".join(sentence(generator) for _ in range(100)))
    settings = SMALL | {"checkpoint_every": 50, "word_dropout": 0.0, "max_length": 32}
    with without_plots():
        trees = folder / "trees"
        train(trees, folder / "run", valid=trees, trees=True, max_steps=300, **settings)
    return folder / "run"


def test_a_grammar_is_learned_through_the_command_line(run, tmp_path, capsys):
    trees, out = run.parent / "trees", tmp_path / "out"
    out.write_text(run_cli(capsys, "parse", run, "--trees", "--input", trees)[1])
    printed = run_cli(capsys, "score", "--trees", "--hyp", out, "--ref", trees)[1]
    assert float(printed.split()[2]) > 95
    with without_plots():
        arguments = ("train", "--out", run, "--trees", trees, "--resume", "--max-steps", 301)
        assert run_cli(capsys, *arguments)[0] == 0


def test_every_output_is_a_tree_over_the_given_words(run):
    lines = ["Zorp 犬 ▁x", "", "a (b) c)", "the cat " * 100]
    trees = Parser.load(run).parse(lines)
    words = [["Zorp", "犬", "▁x"], [], ["a", "-LRB-b-RRB-", "c-RRB-"], lines[3].split()]
    assert [tree.words for tree in trees] == words
    assert trees_of("\n".join(map(str, trees))) == [tree for tree in trees if tree.words]


def test_parsers_and_translators_are_not_mistaken_for_each_other(run, tmp_path, capsys):
    with pytest.raises(InputError, match="use parse"):
        Translator.load(run)
    with pytest.raises(InputError, match="for trees"):
        train(write_text(tmp_path), tmp_path / "tuned", init=run)
    export = ("export", run, "--format", "transformers", "--out", tmp_path / "exported")
    assert "holds a parser" in run_cli(capsys, *export)[2]
    with pytest.raises(InputError, match="use translate"):
        Parser.load(Path(__file__).parent / "data" / "run-v1")
