"""The frozen models on which ETN is measured, and their cached outputs."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from experiments.data import load_images, load_rows, split_indices, take
from experiments.features import RESNET18_INPUT_SIZE, FrozenResNet18, cached, resnet18_features
from uqkernels.methods.etn.adapters import (
    Adapter,
    ImageClassifierAdapter,
    LanguageModelAdapter,
    SequenceClassifierAdapter,
)

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLAN_T5 = "google/flan-t5-small"
LETTERS = "ABCD"

Pair = tuple[Tensor, Tensor]
# An adapter, and the function that turns a list of raw inputs into its batch.
Frozen = tuple[Adapter, Callable[[Any], Any]]


@dataclass(frozen=True)
class Outputs:
    """A frozen model's (logits, hidden) on data that it was not trained on."""

    fitting: tuple[Pair, Tensor]
    test: tuple[Pair, Tensor]
    ood: Pair


@dataclass(frozen=True)
class Task:
    data: Path
    cache: Path

    def frozen(self) -> Frozen:
        raise NotImplementedError

    def test_inputs(self) -> Any:
        raise NotImplementedError

    def outputs(self) -> Outputs:
        raise NotImplementedError

    def unknown(self) -> dict[str, Pair]:
        """Every out-of-distribution set by name, that of `outputs` first."""
        raise NotImplementedError

    def _run_on_texts(self, key: str, *sets: list[str]) -> list[Pair]:
        def compute() -> list[Pair]:
            adapter, encode = self.frozen()
            pairs = []
            for texts in sets:
                by_length = torch.tensor([len(text) for text in texts]).argsort()
                batches = [adapter(encode([texts[row] for row in rows])) for rows in by_length.split(16)]
                logits, hidden = (torch.cat(part)[by_length.argsort()] for part in zip(*batches, strict=True))
                pairs.append((logits, hidden))
            return pairs

        return cached(self.cache, key, compute)


class Cifar(Task):
    """A linear head on frozen ResNet-18 features, trained on 8,000 images; ETN gets the other 2,000."""

    def frozen(self) -> Frozen:
        return ImageClassifierAdapter(nn.Sequential(FrozenResNet18(), self._head())), lambda images: images

    def test_inputs(self) -> Tensor:
        return load_images(self.data, "cifar10/test_5k")[0]

    def outputs(self) -> Outputs:
        adapter = ImageClassifierAdapter(self._head())
        (train, labels), (test, test_labels), (ood, _) = (
            resnet18_features(self.data, name, self.cache)
            for name in ("cifar10/train_10k", "cifar10/test_5k", "cifar100/test")
        )
        fitting = take((adapter(train), labels), self._split()[1])
        return Outputs(fitting, (adapter(test), test_labels), adapter(ood))

    def unknown(self) -> dict[str, Pair]:
        fashion = resnet18_features(self.data, "fashion_mnist/test", self.cache, rows=2000)[0]
        return {
            "CIFAR-100": self.outputs().ood,
            "Fashion-MNIST": ImageClassifierAdapter(self._head())(fashion),
        }

    def _split(self) -> Pair:
        return split_indices(10_000, 2_000, seed=0)

    def _head(self) -> nn.Linear:
        def train() -> dict[str, Tensor]:
            features, labels = resnet18_features(self.data, "cifar10/train_10k", self.cache)
            torch.manual_seed(0)
            head, rows = nn.Linear(512, 10), self._split()[0]
            optimizer = torch.optim.AdamW(head.parameters())
            for _ in range(30):
                for batch in rows[torch.randperm(len(rows))].split(128):
                    optimizer.zero_grad()
                    F.cross_entropy(head(features[batch]), labels[batch]).backward()
                    optimizer.step()
            return head.state_dict()

        head = nn.Linear(512, 10)
        head.load_state_dict(cached(self.cache, f"resnet18-{RESNET18_INPUT_SIZE}/cifar10-head", train))
        return head


class Sentiment(Task):
    """DistilBERT was fine-tuned on SST-2's training set, so the development set is halved: fit and test."""

    def frozen(self) -> Frozen:
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
        adapter = SequenceClassifierAdapter(AutoModelForSequenceClassification.from_pretrained(DISTILBERT))
        return adapter, lambda texts: tokenizer(texts, padding=True, return_tensors="pt")

    def test_inputs(self) -> list[str]:
        return [row["text"] for row in load_rows(self.data, "sst2/dev")]

    def outputs(self) -> Outputs:
        labels = torch.tensor([row["label"] for row in load_rows(self.data, "sst2/dev")])
        questions = [row["question"] for row in load_rows(self.data, "openbookqa/test")]
        reviews, ood = self._run_on_texts(DISTILBERT, self.test_inputs(), questions)
        fitting, test = split_indices(len(labels), len(labels) // 2, seed=0)
        return Outputs(take((reviews, labels), fitting), take((reviews, labels), test), ood)

    def unknown(self) -> dict[str, Pair]:
        questions = [row["question"] for row in load_rows(self.data, "mmlu/test_5_subjects")]
        reviews = [row["text"] for row in load_rows(self.data, "text_ood/customer_reviews")]
        mmlu, products = self._run_on_texts(f"{DISTILBERT}/untouched", questions, reviews)
        return {"OpenBookQA": self.outputs().ood, "MMLU": mmlu, "customer reviews": products}


class Questions(Task):
    """Flan-T5 answers with a letter. ETN is fitted on OpenBookQA's development set."""

    def frozen(self) -> Frozen:
        from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(FLAN_T5)
        answer_ids = [tokenizer.encode(letter, add_special_tokens=False)[-1] for letter in LETTERS]
        adapter = LanguageModelAdapter(AutoModelForSeq2SeqLM.from_pretrained(FLAN_T5), answer_ids)
        return adapter, lambda texts: tokenizer(texts, padding=True, return_tensors="pt")

    def test_inputs(self) -> list[str]:
        return [prompt(row) for row in load_rows(self.data, "openbookqa/test")]

    def outputs(self) -> Outputs:
        names = ("openbookqa/dev", "openbookqa/test", "mmlu/test_5_subjects")
        sets = [load_rows(self.data, name) for name in names]
        fitting, test, ood = self._run_on_texts(FLAN_T5, *([prompt(row) for row in rows] for rows in sets))
        fitting_labels, test_labels = (torch.tensor([row["answer"] for row in rows]) for rows in sets[:2])
        return Outputs((fitting, fitting_labels), (test, test_labels), ood)

    def unknown(self) -> dict[str, Pair]:
        return {"MMLU": self.outputs().ood}


def prompt(row: dict[str, Any]) -> str:
    choices = "\n".join(f"{letter}. {text}" for letter, text in zip(LETTERS, row["choices"], strict=True))
    return f"Question: {row['question']}\n{choices}\nAnswer:"


TASKS = {"cifar": Cifar, "sst2": Sentiment, "openbookqa": Questions}
