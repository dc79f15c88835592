"""The adapters on real pretrained models, which the first run downloads from the Hugging Face Hub."""

import copy
import functools

import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

from tests.methods.helpers import assert_identical
from uqkernels import fit
from uqkernels.methods import ETN, ImageClassifierAdapter, LanguageModelAdapter, SequenceClassifierAdapter

TEXTS = [
    "Dull.",
    "A warm, funny and altogether lovely film about two sisters.",
    "Which is red? A. blood B. snow",
]
CLOSE = {"rtol": 1e-4, "atol": 1e-3}


@functools.cache
def pretrained(kind, name):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name), tokenizer


def encode(tokenizer, texts, side="right"):
    return tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")


def test_a_timm_classifier_is_run_once_and_left_untouched():
    torch.manual_seed(0)
    model, images = (
        timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True),
        torch.rand(4, 3, 64, 64),
    )
    with torch.no_grad():
        expected = model.eval()(images), model.forward_head(model.forward_features(images), pre_logits=True)
    before, adapter = copy.deepcopy(model.train().state_dict()), ImageClassifierAdapter(model)
    assert_identical(adapter(images), expected)

    calls = []
    model.register_forward_hook(lambda *_: calls.append(None))
    loader = adapter.cache([(images, expected[0].argmax(1))] * 2)
    fit(ETN(adapter.hidden_dim, adapter.num_classes), loader, epochs=2, progress=False)
    assert len(calls) == 2
    assert_identical(model.state_dict(), before)
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert all(parameter.requires_grad and parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize(("name", "hidden_dim"), [("mobilenet_v3_small", 1024), ("squeezenet1_1", 512)])
def test_torchvision_classifiers_with_linear_and_convolutional_heads(name, hidden_dim):
    torch.manual_seed(0)
    model, images = torchvision.models.get_model(name, num_classes=5), torch.rand(2, 3, 64, 64)
    adapter = ImageClassifierAdapter(model)
    logits, hidden = adapter(images)
    assert hidden.shape == (2, hidden_dim) == (2, adapter.hidden_dim)
    assert_identical(logits, model.eval()(images))


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "name", ["distilbert/distilbert-base-uncased-finetuned-sst-2-english", "distilbert/distilgpt2"]
)
@torch.no_grad()
def test_a_padded_batch_gives_each_sequence_its_own_result(name, side):
    torch.manual_seed(0)  # distilgpt2 gets a fresh head.
    model, tokenizer = pretrained("SequenceClassification", name)
    model.config.pad_token_id = tokenizer.pad_token_id
    adapter = SequenceClassifierAdapter(model)
    logits, hidden = adapter(encode(tokenizer, TEXTS, side))
    alone = torch.cat([model(**encode(tokenizer, [text])).logits for text in TEXTS])
    torch.testing.assert_close(logits, alone, **CLOSE)
    torch.testing.assert_close(adapter.head(hidden), alone, **CLOSE)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    ("kind", "name"), [("CausalLM", "distilbert/distilgpt2"), ("Seq2SeqLM", "google/flan-t5-small")]
)
def test_a_language_model_gives_the_logits_of_its_first_generated_token(kind, name, side):
    model, tokenizer = pretrained(kind, name)
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    alone = torch.cat([model.generate(**encode(tokenizer, [text]), **options).logits[0] for text in TEXTS])
    inputs = encode(tokenizer, TEXTS, side)
    logits, hidden = LanguageModelAdapter(model)(inputs)
    torch.testing.assert_close(logits, alone, **CLOSE)
    torch.testing.assert_close(model.lm_head(hidden), alone, **CLOSE)

    letters = [tokenizer.encode(f" {letter}", add_special_tokens=False)[-1] for letter in "ABCD"]
    adapter = LanguageModelAdapter(model, letters)
    x = adapter({**inputs, "num_choices": [4, 3, 2]})
    absent = torch.arange(4) >= torch.tensor([[4], [3], [2]])
    torch.testing.assert_close(x[0], alone[:, letters].masked_fill(absent, -torch.inf), **CLOSE)
    etn = ETN(adapter.hidden_dim, adapter.num_classes, prior_from_temperature=False)
    assert_identical(etn.predict(x).probs == 0, absent)


def test_bad_input_is_named():
    model, tokenizer = pretrained("CausalLM", "distilbert/distilgpt2")
    with pytest.raises(ValueError, match="answer_ids must be distinct"):
        LanguageModelAdapter(model, [5, 5])
    with pytest.raises(TypeError, match="language-modelling head"):
        LanguageModelAdapter(model.transformer)
    with pytest.raises(TypeError, match="return_tensors"):
        LanguageModelAdapter(model)(tokenizer(TEXTS))
    with pytest.raises(ValueError, match="at least one token"):
        LanguageModelAdapter(model)(encode(tokenizer, ["", "a"]))
    with pytest.raises(ValueError, match="num_choices must hold 3 counts from 1 to 2"):
        LanguageModelAdapter(model, [5, 6])({**encode(tokenizer, TEXTS), "num_choices": [2, 2, 3]})
    with pytest.raises(TypeError, match="head must be"):
        ImageClassifierAdapter(nn.Identity())
    with pytest.raises(ValueError, match="needs a classification head"):
        ImageClassifierAdapter(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Flatten()))(torch.zeros(1, 3, 2, 2))


def test_numpy_images_and_a_collators_dicts_are_taken():
    torch.manual_seed(0)
    adapter, images = ImageClassifierAdapter(nn.Linear(4, 3)), torch.rand(5, 4)
    assert_identical(adapter(images.double().numpy()), adapter(images))

    model, tokenizer = pretrained("CausalLM", "distilbert/distilgpt2")
    adapter, tokens = LanguageModelAdapter(model, [32, 33]), encode(tokenizer, TEXTS[:1])
    batch = {**tokens, "labels": torch.tensor([1])}
    assert_identical(adapter(batch), adapter(tokens))
    assert_identical(next(iter(adapter.cache([batch]))), [list(adapter(tokens)), batch["labels"]])
