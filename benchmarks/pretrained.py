"""Pretrained models from the Hugging Face Hub, in fp32, each with its inputs."""

from itertools import cycle, islice
from typing import Any

import torch

from fusedformer.benchmarks.race import Skipped
from fusedformer.benchmarks.timing import Session
from fusedformer.transformer.data import multi30k
from fusedformer.transformer.errors import InputError

BERT = "google-bert/bert-base-uncased"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
VIT = "google/vit-base-patch16-224"
WHISPER = "openai/whisper-tiny"
Loaded = tuple[Any, dict[str, Any]]


def lines(session: Session, count: int, default: str = "val.en") -> list[str]:
    """The first sentences of the user's file, or of a file of Multi30k."""
    path = session.text
    if path is None:
        try:
            multi30k.download(multi30k.default_folder())
        except InputError as error:
            raise Skipped(f"{error}; pass --text") from None
        path = multi30k.default_folder() / default
    with path.open(encoding="utf-8") as file:
        found = list(islice(filter(None, map(str.strip, file)), count))
    if not found:
        raise Skipped(f"{path} holds no text")
    return list(islice(cycle(found), count))


def _load(auto: str, name: str, **options: Any) -> Any:
    import transformers  # it is slow to import

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        return getattr(transformers, auto).from_pretrained(name, **options)
    except OSError:
        raise Skipped(f"cannot download {name}") from None


def _model(auto: str, name: str, session: Session) -> Any:
    return _load(auto, name, dtype=torch.float32).to(session.device)


def _tokens(
    name: str, texts: list[str], session: Session, length: int = 512, side: str = "right"
) -> dict:
    tokenizer = _load("AutoTokenizer", name, padding_side=side)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batch = tokenizer(texts, padding=True, truncation=True, max_length=length, return_tensors="pt")
    return dict(batch.to(session.device))


def encoder(name: str, count: int, length: int | None, session: Session) -> Loaded:
    """With a `length`, each text is many sentences, cut to that many tokens."""
    joined = length or 1
    sentences = lines(session, count * joined)
    texts = [" ".join(sentences[row * joined : (row + 1) * joined]) for row in range(count)]
    return _model("AutoModel", name, session), _tokens(name, texts, session, length or 512)


def for_fine_tuning(name: str, count: int, session: Session) -> Loaded:
    """BERT classifies, and the others predict the next token."""
    inputs = _tokens(name, lines(session, count), session)
    if name == BERT:
        inputs["labels"] = inputs["attention_mask"].sum(1) % 2
        return _model("AutoModelForSequenceClassification", name, session), inputs
    inputs["labels"] = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    return _model("AutoModelForCausalLM", name, session), inputs


def prompts(name: str, count: int, session: Session) -> Loaded:
    inputs = _tokens(name, lines(session, count), session, side="left")
    return _model("AutoModelForCausalLM", name, session), inputs


def vision(name: str, count: int, session: Session) -> Loaded:
    """Random pixels: the work does not depend on them."""
    pixels = torch.rand(count, 3, 224, 224, device=session.device)
    return _model("AutoModelForImageClassification", name, session), {"pixel_values": pixels}


def speech(name: str, encoder_only: bool, session: Session) -> Loaded:
    """Thirty seconds of noise."""
    model = _model("AutoModelForSpeechSeq2Seq", name, session)
    inputs = {"input_features": 0.3 * torch.randn(1, 80, 3000, device=session.device)}
    if encoder_only:
        return model.get_encoder(), inputs
    return model, inputs | {"language": "en", "force_unique_generate_call": True}
