"""`patch` on Hugging Face models, with the tools that are used around them."""

import copy
import pickle
from functools import cache
from unittest import mock

import architectures
import convergence
import pytest
import sweep
import torch
import transformers

import fusedformer as ff
from fusedformer.integrations import logits

pytestmark = pytest.mark.filterwarnings("error:fusedformer.patch")


@cache
def _stock(name):
    return sweep.twin(architectures.build(name), "sdpa")


def pair(name, **options):
    return copy.deepcopy(_stock(name)), ff.patch(copy.deepcopy(_stock(name)), **options)


def labelled(model):
    given = architectures.inputs(model, "right")
    return given | {"labels": given["input_ids"].masked_fill(given["attention_mask"] == 0, -100)}


def gradients(model, given):
    model.zero_grad()
    torch.manual_seed(0)
    model(**given).loss.backward()
    return [x.grad for x in model.parameters() if x.requires_grad]


def close(found, expected):
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@mock.patch.object(logits, "FEWEST_LOGITS", 0)
def test_a_llama_block_runs_on_the_kernels():
    patched = pair("llama")[1]
    with ff.report() as found, ff.use_backend("cpu"):
        out = patched(**labelled(patched))
    counts = {op: count for (op, backend), count in found.calls.items() if backend == "cpu"}
    assert counts.items() >= {"attention": 2, "rms_norm": 5, "rotary": 4, "swiglu": 2}.items()
    assert counts["linear"] >= 14
    assert out.logits.source.deferred


@pytest.mark.parametrize("name", ["llama", "bert", "gpt2", "t5"])
def test_skip_padding_runs_on_real_tokens_only(name):
    patched, rows = pair(name, skip_padding=True)[1], []
    given = architectures.inputs(patched, "right")
    body = patched.encoder if name == "t5" else patched.base_model
    layers = next(x for x in body.modules() if isinstance(x, torch.nn.ModuleList))
    attention = next(x for x in layers[-1].modules() if hasattr(x, "is_causal"))
    attention.register_forward_hook(lambda _, inputs, out: rows.append(out[0].shape[:2]))
    out = body(
        given["input_ids"], attention_mask=given["attention_mask"], output_hidden_states=True
    )
    assert rows == [(1, given["attention_mask"].sum())]
    assert not out.last_hidden_state[given["attention_mask"] == 0].any()
    assert {x.shape for x in out.hidden_states} == {out.last_hidden_state.shape}


def test_a_loss_that_counts_padded_positions_keeps_them():
    stock, patched = pair("llama", skip_padding=True)
    every_position = labelled(stock) | {"labels": labelled(stock)["input_ids"]}
    padded_on_the_left = {key: x.flip(1) for key, x in labelled(stock).items()}
    for given in (every_position, padded_on_the_left):
        close(gradients(patched, given), gradients(stock, given))


def test_a_pooler_that_reads_padding_keeps_it():
    stock = transformers.BertModel(copy.deepcopy(_stock("bert").config)).eval()
    patched, given = (
        ff.patch(copy.deepcopy(stock), skip_padding=True),
        architectures.inputs(stock, "left"),
    )
    close(patched(**given).pooler_output, stock(**given).pooler_output)


def test_a_model_whose_padding_reaches_real_tokens_is_left_padded():
    stock = copy.deepcopy(_stock("llama"))
    stock.model.norm.register_forward_pre_hook(lambda _, x: x[0] + x[0].mean(1, keepdim=True))
    with pytest.warns(UserWarning, match="left padded: padded positions reach real ones"):
        patched = ff.patch(copy.deepcopy(stock), skip_padding=True)
    close(patched(**labelled(stock)).logits + 0, stock(**labelled(stock)).logits)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["llama", "bert", "gpt2"])
def test_checkpointing_replays_dropout(name, reentrant):
    patched = pair(name, skip_padding=True)[1].train()
    for module in patched.modules():
        module.p = module.attention_dropout = 0.2
    expected = gradients(patched, labelled(patched))
    patched.activation_checkpointing_enable({"use_reentrant": reentrant})
    close(gradients(patched, labelled(patched)), expected)


@pytest.mark.parametrize("order", ["patch first", "LoRA first"])
def test_peft(order):
    import peft

    def with_lora(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    stock, patched = pair("llama", skip_padding=True)
    given, stock = labelled(stock), with_lora(stock)
    if order == "patch first":
        patched = with_lora(patched)
    else:
        patched = ff.patch(with_lora(ff.unpatch(patched)), skip_padding=True)
    close(gradients(patched, given), gradients(stock, given))
    close(*(x.merge_and_unload()(given["input_ids"]).logits for x in (patched, stock)))


@mock.patch.object(logits, "FEWEST_LOGITS", 0)
def test_trainer_follows_the_stock_curve(tmp_path):
    def curve(model):
        given = labelled(model)
        rows = [{key: x[row % 2] for key, x in given.items()} for row in range(8)]
        options = transformers.TrainingArguments(
            tmp_path, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=8,
            learning_rate=1e-3, logging_steps=1, use_cpu=True, disable_tqdm=True, report_to=[],
        )  # fmt: skip
        trainer = transformers.Trainer(model, options, train_dataset=rows)
        trainer.train()
        losses = [line["loss"] for line in trainer.state.log_history if "loss" in line]
        return [*losses, trainer.evaluate(rows)["eval_loss"]]

    found, expected = map(curve, reversed(pair("llama", skip_padding=True)))
    assert found == pytest.approx(expected, rel=1e-3)
    assert found[-1] < found[0]


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_saving_copying_and_unpatching(name, tmp_path):
    stock, patched = pair(name, skip_padding=True)
    given = architectures.inputs(stock, "right")
    for folder, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / folder)
    for file in (tmp_path / "stock").iterdir():
        assert file.read_bytes() == (tmp_path / "patched" / file.name).read_bytes()
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert torch.equal(twin(**given).logits, patched(**given).logits)
    ff.unpatch(patched)
    for ours, theirs in zip(patched.modules(), stock.modules(), strict=True):
        assert (type(ours), set(vars(ours))) == (type(theirs), set(vars(theirs)))
    assert torch.equal(patched(**given).logits, stock(**given).logits)


def test_compiling_whole():
    stock, patched = pair("llama", skip_padding=True)
    given = labelled(stock) | {"use_cache": False}
    compiled = torch.compile(patched, backend="eager", fullgraph=True)
    close(gradients(compiled, given), gradients(stock, given))


def test_tracing_gives_a_portable_model():
    stock, patched = pair("bert", skip_padding=True)
    given = architectures.inputs(stock, "right")
    patched.requires_grad_(False)
    traced = torch.jit._trace.trace(
        lambda *x: patched(*x, use_cache=False).logits, tuple(given.values()), check_trace=False
    )
    assert "fusedformer::" not in str(traced.inlined_graph)
    close(traced(*given.values()), stock(**given).logits)


@mock.patch.object(logits, "FEWEST_LOGITS", 0)
def test_200_steps_follow_the_stock_curve():
    tokens = (torch.randint(90, (200, 3, 1)) + torch.arange(8)) % 90
    masks = torch.arange(8) < torch.randint(2, 9, (200, 3, 1))
    batches = [{"input_ids": x, "attention_mask": y} for x, y in zip(tokens, masks, strict=True)]
    patched, stock = convergence.curves(pair("llama")[0], batches, 3e-3)
    torch.testing.assert_close(patched, stock, rtol=1e-3, atol=1e-3)
    assert stock[-20:].mean() < stock[:20].mean() / 2
