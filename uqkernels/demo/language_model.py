"""A small language model, trained, distilled and scored from its hidden states, with no logits stored."""

from functools import cache

import torch
from torch import Tensor, nn

import uqkernels as uq
from uqkernels.demo.data import CONTEXT, Split, words

STEPS, BATCH = 150, 256


class NextWord(nn.Module):
    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Embedding(vocabulary, width), nn.Flatten(), nn.Linear(CONTEXT * width, width), nn.Tanh()
        )
        self.head = nn.Linear(width, vocabulary)

    def forward(self, context: Tensor) -> uq.LinearLogits:
        return uq.LinearLogits.from_module(self.body(context), self.head)


def _trained(width: int, device: torch.device, teacher: NextWord | None = None) -> NextWord:
    """By the next word's log-probability, or by the divergence from a teacher."""
    torch.manual_seed(0)
    vocabulary, train, _ = words(device)
    model = NextWord(len(vocabulary), width).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-2)
    for rows in torch.randint(len(train.y), (STEPS, BATCH), device=device):
        context = train.x[rows]
        if teacher is None:
            loss = -_log_prob(uq.token_scores(model(context), train.y[rows])).mean()
        else:
            loss = uq.kl_divergence(teacher(context), model(context))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model.requires_grad_(False)


@cache
def trained_teacher(device: torch.device) -> NextWord:
    return _trained(48, device)


def _log_prob(scores: uq.TokenScores) -> Tensor:
    assert scores.log_prob is not None
    return scores.log_prob


def _perplexity(model: NextWord, data: Split) -> Tensor:
    return _log_prob(uq.token_scores(model(data.x), data.y)).mean().neg().exp()


def run(device: torch.device) -> list[str]:
    vocabulary, train, test = words(device)
    by_frequency = (train.y.bincount()[test.y] / len(train.y)).log().mean().neg().exp()
    teacher = trained_teacher(device)
    student = _trained(16, device, teacher)
    scores = uq.token_scores(teacher(test.x), top_k=1)
    assert scores.top_ids is not None
    right = (scores.top_ids[:, 0] == test.y)[scores.entropy.argsort()].float()
    surest, *_, least_sure = right.chunk(5)
    return [
        f"perplexity over {len(vocabulary)} words of Python's reference: {_perplexity(teacher, test):.1f} "
        f"(by their frequencies alone: {by_frequency:.1f})",
        f"a student a third as wide, distilled from its hidden states: {_perplexity(student, test):.1f}",
        f"the next word is right for {surest.mean():.1%} of the fifth with the lowest entropy, "
        f"and {least_sure.mean():.1%} of that with the highest",
    ]
