"""Fine-tunes a model with and without `patch`, on the same batches and without dropout.

    python tests/convergence.py

does so with MiniLM as a language model of Multi30k's English side, and prints both loss curves.
"""

import copy

import torch
import transformers

import fusedformer as ff
from fusedformer.benchmarks import pretrained
from fusedformer.benchmarks.timing import Session

STEPS, SENTENCES = 200, 4


def _losses(model, batches, rate):
    optimiser, losses = torch.optim.AdamW(model.parameters(), rate, fused=True), []
    for batch in batches:
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        loss = model(**batch, labels=labels).loss
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        losses.append(loss.item())
    return torch.tensor(losses)


def curves(model, batches, rate):
    """The patched model's losses, and the stock one's."""
    patched = ff.patch(copy.deepcopy(model.eval()), skip_padding=True)
    return _losses(patched, batches, rate), _losses(model, batches, rate)


def main(name=pretrained.MINILM):
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = pretrained.lines(Session(torch.device("cpu"), quick=False), STEPS * SENTENCES)
    batches = [
        tokenizer(texts[step::STEPS], padding=True, return_tensors="pt") for step in range(STEPS)
    ]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, is_decoder=True)
    patched, stock = curves(model, batches, 1e-4)
    print("steps    patched  stock")
    for start in range(0, STEPS, 20):
        means = (f"{x[start : start + 20].mean():.5f}" for x in (patched, stock))
        print(f"{start + 1:3}-{start + 20:<3} ", *means, sep=" ")
    print(f"The largest difference at any step is {(patched - stock).abs().max():.1e}.")


if __name__ == "__main__":
    main()
