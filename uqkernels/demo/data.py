"""The demo's data, from the sets that scikit-learn ships and the text of Python's own `help`."""

import re
from collections import Counter
from functools import cache
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
from sklearn.datasets import load_diabetes, load_digits
from torch import Tensor

KNOWN_DIGITS = 7
VOCABULARY, CONTEXT = 1000, 2


class Split(NamedTuple):
    x: Tensor
    y: Tensor


class Digits(NamedTuple):
    """Digits 0 to 6 as 64 pixels in [0, 1]; `unseen` holds the images of 7, 8 and 9."""

    train: Split
    validation: Split
    test: Split
    unseen: Tensor


class Diabetes(NamedTuple):
    """Ten features, standardised by the training set; the target is in its own units."""

    train: Split
    validation: Split
    test: Split


class Words(NamedTuple):
    """Each word `y` with those before it, `x`. The rare words share the last id."""

    vocabulary: list[str]
    train: Split
    test: Split


def _split(x: Tensor, y: Tensor) -> list[Split]:
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    return [Split(x[part], y[part]) for part in order.tensor_split([int(0.6 * len(x)), int(0.75 * len(x))])]


@cache
def digits(device: torch.device | str = "cpu") -> Digits:
    pixels, labels = load_digits(return_X_y=True)
    x, y = torch.tensor(pixels, dtype=torch.float32).to(device) / 16, torch.tensor(labels).to(device)
    known = y < KNOWN_DIGITS
    train, validation, test = _split(x[known], y[known])
    return Digits(train, validation, test, unseen=x[~known])


@cache
def diabetes(device: torch.device) -> Diabetes:
    arrays = load_diabetes(return_X_y=True)
    splits = _split(*(torch.tensor(array, dtype=torch.float32, device=device) for array in arrays))
    std, mean = torch.std_mean(splits[0].x, 0)
    return Diabetes(*(Split((x - mean) / std, y) for x, y in splits))


@cache
def words(device: torch.device) -> Words:
    """Every tenth paragraph of prose is for the test. The topics repeat each other, so each counts once."""
    paragraphs = dict.fromkeys(x for text in topics.values() for x in text.split("\n\n") if x[:1].isalpha())
    split = [re.findall(r"[a-z]+|[.,]", paragraph.lower()) for paragraph in paragraphs]
    train = [word for index, paragraph in enumerate(split) if index % 10 for word in paragraph]
    test = [word for paragraph in split[::10] for word in paragraph]
    ids = {word: index for index, (word, _) in enumerate(Counter(train).most_common(VOCABULARY - 1))}

    def windows(text: list[str]) -> Split:
        rows = torch.tensor([ids.get(word, len(ids)) for word in text], device=device).unfold(
            0, CONTEXT + 1, 1
        )
        return Split(rows[:, :-1], rows[:, -1])

    return Words([*ids, "…"], windows(train), windows(test))
