"""Every `transformers` architecture that can be built small, against its eager attention.

    python tests/sweep.py RESULTS [NAME...]

appends a line of JSON for each architecture to RESULTS and prints the counts. Without names, it
takes those that RESULTS lacks, so an interrupted sweep goes on.
"""

import inspect
import json
import os
import resource
import sys
import warnings
from collections import Counter
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from unittest import mock

if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # some default configurations name a backbone to fetch

import architectures
import torch
import transformers
from architectures import LENGTH, inputs

import fusedformer as ff
import fusedformer.huggingface
from fusedformer.integrations import logits

DOCUMENTS = (5, 7)
_WITH_PADDING = ("left", "right", "gradients", "loss", "padded cache", "padded static cache")
TOLERANCE = 1e-3  # of a tensor's largest value; a wrong mask errs by 1e-1


def _first_float(value):
    if isinstance(value, dict):
        value = [value[key] for key in value if "loss" not in key]
    if isinstance(value, list | tuple):
        return next((x for x in map(_first_float, value) if x is not None), None)
    return value if torch.is_tensor(value) and value.is_floating_point() else None


def _real_part(out, given):
    """The main output, at real positions only."""
    out, real = _first_float(out), given.get("attention_mask")
    if real is None or real.all() or "decoder_input_ids" in given:
        return out
    if out.shape[:2] == real.shape:
        return out[real.bool()]
    if out.dim() < 3:
        return out
    # The model has shortened the sequence, and we cannot tell where its padding begins.
    return torch.cat((out[0], out[1, :1]) if real[1, 0] else (out[0],))


def _sample(gradients):
    return torch.cat([x.flatten()[:: x.numel() // 4096 | 1] for x in gradients])


def forward(padding, model):
    given = inputs(model, padding)
    with torch.no_grad():
        return [_real_part(model(**given), given)]


def no_mask(model):
    given = {key: x for key, x in inputs(model, "none").items() if key != "attention_mask"}
    with torch.no_grad():
        return [_first_float(model(**given))]


def gradients(model):
    given = inputs(model, "right")
    out = model(**given)
    if _first_float(out).dim() < 3:  # it may have been pooled from a padded position
        given = inputs(model, "none")
        out = model(**given)
    out = _real_part(out, given)
    torch.manual_seed(2)
    leaves = [x for x in model.parameters() if x.requires_grad]
    found = torch.autograd.grad(out, leaves, torch.randn(out.shape), materialize_grads=True)
    return [_sample(found)]


def loss(model):
    given = inputs(model, "right")
    labels = given.get("decoder_input_ids")
    if labels is None:
        labels = given["input_ids"].masked_fill(given["attention_mask"] == 0, -100)
    out = model(**given, labels=labels)
    leaves = [x for x in model.parameters() if x.requires_grad]
    found = torch.autograd.grad(out.loss, leaves, materialize_grads=True)
    scores = _real_part([out.logits], given)
    return [out.loss.detach(), scores.detach(), _sample(found)]


def generation(padding, model, **options):
    given = {key: x for key, x in inputs(model, padding).items() if key != "decoder_input_ids"}
    if "prompt_lookup_num_tokens" in options:
        given = {key: x[:1].repeat(1, 2) for key, x in given.items()}
    options |= {"do_sample": False, "disable_compile": True, "pad_token_id": 0, "num_beams": 1}
    out = model.generate(
        **given, max_new_tokens=3, output_logits=True, return_dict_in_generate=True, **options
    )
    return list(out.logits)


def inner_outputs(model):
    given = inputs(model, "none")
    with torch.no_grad():
        out = model(**given, output_attentions=True, output_hidden_states=True)
    return [x for key in out if key.endswith(("attentions", "hidden_states")) for x in out[key]]


def last_logits(model):
    with torch.no_grad():
        return [model(inputs(model, "none")["input_ids"], logits_to_keep=2).logits]


def packed(use_cache, model):
    tokens = inputs(model, "none")["input_ids"][:1]
    offsets = torch.tensor([0, DOCUMENTS[0], LENGTH], dtype=torch.int32)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    options = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "use_cache": use_cache}
    options |= {"max_length_q": max(DOCUMENTS), "max_length_k": max(DOCUMENTS)}
    with torch.no_grad():
        return [model(tokens, position_ids=positions, **options).logits]


def each_alone(model):
    """What `packed` should give, where transformers itself can keep documents apart."""
    with torch.no_grad():
        documents = inputs(model, "none")["input_ids"][:1].split(DOCUMENTS, 1)
        alone = [torch.cat([model(tokens).logits for tokens in documents], 1)]
    if not _error(packed(False, model), alone) <= TOLERANCE:
        raise architectures.NotBuilt("it cannot pack documents")
    return alone


def scenarios(model):
    given, parameters = inputs(model, "none"), inspect.signature(model.forward).parameters
    found = {"no padding": partial(forward, "none"), "gradients": gradients}
    if "attention_mask" in given:
        found |= {side: partial(forward, side) for side in ("left", "right")} | {"no mask": no_mask}
    if model.can_generate():
        found |= {
            "loss": loss,
            "cache": partial(generation, "none"),
            "padded cache": partial(generation, "left"),
            "static cache": partial(generation, "none", cache_implementation="static"),
            "padded static cache": partial(generation, "left", cache_implementation="static"),
        }
    if model.can_generate() and "input_ids" in given and "decoder_input_ids" not in given:
        found["prompt lookup"] = partial(generation, "none", prompt_lookup_num_tokens=2)
        found |= {"last logits": last_logits} if "logits_to_keep" in parameters else {}
        found |= {"packed": partial(packed, False), "packed with a cache": partial(packed, True)}
    return found


def _error(found, expected):
    if [x.shape for x in found] != [x.shape for x in expected]:
        return float("inf")
    pairs = zip(found, expected, strict=True)
    errors = [(a - b).abs().max() / b.abs().max().clamp(min=1e-6) for a, b in pairs]
    return torch.stack(errors).max().item()


def _run(scenario, model):
    torch.manual_seed(3)
    return scenario(model)


def _results(table, model):
    """Leaves out what the stock model itself cannot do."""
    found = {}
    for name, scenario in table.items():
        try:
            result = _run(scenario, model)
        except Exception:
            continue
        if result and all(torch.is_tensor(x) and x.isfinite().all() for x in result):
            found[name] = result
    return found


def _passes_arguments_on(model):
    try:
        model(inputs(model, "none")["input_ids"], unheard_of=1)
    except NotImplementedError:
        return True
    return False


def _verdict(make, table, expected):
    """One of "equal", "refused", "silent" or "differs", with a detail after a colon."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        step, report = "construction", None
        try:
            model = make()
            for step, wanted in expected.items():
                if "packed" in step and not _passes_arguments_on(model):
                    continue  # then no implementation learns where the documents begin
                with ff.report() if step == next(iter(expected)) else nullcontext(report) as report:
                    error = _error(_run(table[step], model), wanted)
                if not error <= TOLERANCE:
                    return f"differs: by {error:.1e} in {step}"
        except Exception as error:
            named = "fusedformer" in str(error)
            return f"{'refused' if named else 'differs'}: in {step}, {error!r:.300}"
    said = " ".join(str(warning.message) for warning in caught)
    if "left padded" in said:
        return "equal: left padded"
    if any(op == "attention" for op, _ in report.calls):
        return "equal"
    return "equal: own attention" if "attention" in said and "fusedformer" in said else "silent"


def twin(eager, attention):
    model = architectures.construct(type(eager), eager.config, attention)
    model.load_state_dict(eager.state_dict())
    return model


def check(name):
    """The verdict on each way of putting the kernels into one architecture."""
    fusedformer.huggingface.register()
    with warnings.catch_warnings(action="ignore"):
        try:
            eager = architectures.build(name)
        except architectures.NotBuilt as error:
            return {"all": f"not built: {error!s:.200}"}
        table = scenarios(eager)
        expected = _results(table | {key: each_alone for key in table if "packed" in key}, eager)
    if not expected:
        return {"all": "not built: its eager outputs are not finite"}
    found = {"attn_implementation": _verdict(partial(twin, eager, "fusedformer"), table, expected)}

    # `patch` must give what the model gave, so the reference is the model as users load it.
    table = {key: x for key, x in table.items() if "packed" not in key} | {"inner": inner_outputs}
    with warnings.catch_warnings(action="ignore"), mock.patch.object(logits, "FEWEST_LOGITS", 0):
        stock = twin(eager, None)
        usual = _results(table, stock)
        found["patch"] = _verdict(partial(ff.patch, stock), table, usual)
        padded = {key: x for key, x in usual.items() if key in _WITH_PADDING} or usual
        found["skip_padding"] = _verdict(partial(ff.patch, stock, skip_padding=True), table, padded)
        if stock.config._attn_implementation != "eager":
            expected = {key: expected[key] for key in ("no padding", "left") if key in expected}
            expected |= _results({"inner": inner_outputs}, eager)
            found["patch, eager"] = _verdict(partial(ff.patch, eager), table, expected)
    return found


def main(results, *names):
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    resource.setrlimit(resource.RLIMIT_DATA, (5 << 30, 5 << 30))
    path = Path(results)
    path.touch()
    done = dict(map(json.loads, path.read_text().splitlines()))
    for name in names or [name for name in architectures.NAMES if name not in done]:
        done[name] = check(name)
        with path.open("a") as file:
            print(json.dumps([name, done[name]]), file=file)
    verdicts = [(way, x, name) for name in done for way, x in done[name].items()]
    counts = Counter(
        (way, x if x.startswith("equal") else x.split(":")[0]) for way, x, _ in verdicts
    )
    for (way, verdict), count in sorted(counts.items()):
        print(f"{way:20} {verdict:24} {count}")
    wrong = [row for row in verdicts if row[1].startswith(("differs", "silent"))]
    for row in wrong:
        print(*row)
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
