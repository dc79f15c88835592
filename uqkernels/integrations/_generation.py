"""A logits processor that reduces each step's logits to a few numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor

from ..ops.results import TokenScores
from ..ops.scores import token_scores
from ..runtime.checks import check_tensor, integer
from ..runtime.result import Result, register_result

_ONE_CALL = "ScoreRecorder follows one call of generate, by greedy search or sampling"


@register_result
@dataclass(frozen=True, eq=False)
class GenerationScores(Result):
    """The scores of a batch of generated sequences, in nats.

    Attributes:
        ids: `[B, T]`, the generated tokens, without the prompts.
        mask: `[B, T]`, true up to and including each sequence's last token.
        tokens: a `TokenScores` of `[B, T]`, whose fields are 0 where `mask` is false.
        log_prob: `[B]`, the log-probability of each whole sequence.
        perplexity: `[B]`, e to the minus mean log-probability of its tokens.
        mean_entropy, max_entropy: `[B]`, over its tokens.

    Example:
        >>> import torch
        >>> from uqkernels.integrations.transformers import ScoreRecorder
        >>> recorder = ScoreRecorder(eos_token_id=None)
        >>> _ = recorder(torch.tensor([[0]]), torch.zeros(1, 4))
        >>> recorder.finish(torch.tensor([[0, 3]])).perplexity
        tensor([4.])
    """

    ids: Tensor
    mask: Tensor
    tokens: TokenScores
    log_prob: Tensor
    perplexity: Tensor
    mean_entropy: Tensor
    max_entropy: Tensor


class ScoreRecorder:
    """A logits processor for `generate` that changes nothing, and keeps the `token_scores` of each step.

    It holds one step's logits at a time, and no step waits for the device. It sees them after the penalties
    and before sampling's temperature, top-k and top-p. Beam search and assisted decoding are refused.

    Args:
        eos_token_id: the tokens that end a sequence, as in the model's `generation_config`; or None.
        pad_token_id: what follows a sequence that ended otherwise, such as at a stop string.
        top_k: how many of each step's largest logits to keep.

    Example:
        >>> import torch, transformers
        >>> from uqkernels.integrations.transformers import ScoreRecorder
        >>> model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=1, n_embd=12))
        >>> recorder = ScoreRecorder(model.generation_config.eos_token_id)
        >>> sequences = model.generate(torch.tensor([[5, 6]]), max_new_tokens=3, logits_processor=[recorder])
        >>> recorder.finish(sequences).tokens.entropy.shape
        torch.Size([1, 3])
    """

    def __init__(
        self, eos_token_id: int | Sequence[int] | None, *, pad_token_id: int | None = None, top_k: int = 0
    ) -> None:
        self._eos = torch.as_tensor([] if eos_token_id is None else eos_token_id).long().flatten()
        self._pad = None if pad_token_id in self._eos.tolist() else pad_token_id
        self._top_k = integer("top_k", top_k, least=0)
        self._reset()

    def _reset(self) -> None:
        self._steps: list[TokenScores] = []
        self._pending: tuple[Tensor, Tensor] | None = None  # the last step's ids and logits
        self._reordered: Tensor | bool = False

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        """Scores the previous step, whose token is known only now.

        Args:
            input_ids: `[B, T]`, the sequences so far.
            scores: `[B, V]`, the logits of the next token.

        Returns:
            `scores`, unchanged.
        """
        if self._pending is not None:
            self._score_pending(input_ids)
        self._pending = input_ids.clone(), scores.detach().clone()  # later processors may write into these
        return scores

    def finish(self, sequences: Tensor) -> GenerationScores:
        """Scores the last step, and makes the recorder ready for another call of `generate`.

        Args:
            sequences: `[B, T]`, what `generate` returned, with the prompts.

        Returns:
            A `GenerationScores`.
        """
        check_tensor("sequences", sequences)
        if self._pending is None:
            raise ValueError("nothing was recorded; pass logits_processor=[recorder] to generate")
        if self._steps and sequences.shape == self._pending[0].shape:  # generate ran a step that it dropped
            self._reordered = self._reordered | (sequences != self._pending[0]).any()
        else:
            self._score_pending(sequences)
        steps, reordered = self._steps, self._reordered
        self._reset()
        if reordered:
            raise ValueError(f"{_ONE_CALL}, but the sequences changed places, as they do in beam search")

        ids = sequences[:, -len(steps) :]
        is_eos = torch.isin(ids, self._eos.to(ids.device))
        mask = is_eos.cumsum(1) - is_eos.long() == 0
        if self._pad is not None:
            mask &= (ids != self._pad).flip(1).cumsum(1).flip(1) > 0
        tokens = TokenScores(**{x.name: _stacked(steps, x.name, mask) for x in fields(TokenScores)})
        assert tokens.log_prob is not None
        log_prob, lengths = tokens.log_prob.sum(1), mask.sum(1).clamp_min(1)
        entropies = tokens.entropy.sum(1) / lengths, tokens.entropy.amax(1)
        return GenerationScores(ids, mask, tokens, log_prob, torch.exp(-log_prob / lengths), *entropies)

    def _score_pending(self, ids: Tensor) -> None:
        assert self._pending is not None
        before, logits = self._pending
        if ids.shape != (before.shape[0], before.shape[1] + 1):
            self._reset()
            raise ValueError(
                f"{_ONE_CALL}, but sequences of shape {list(before.shape)} became {list(ids.shape)}. "
                "It cannot follow beam search or assisted decoding, and needs finish() between two calls"
            )
        self._reordered = self._reordered | (ids[:, :-1] != before).any()
        # A padding token may lie beyond the head's classes.
        target = ids[:, -1].clamp(0, logits.shape[-1] - 1).to(logits.device)
        self._steps.append(token_scores(logits, target, top_k=self._top_k))


def _stacked(steps: list[TokenScores], name: str, mask: Tensor) -> Any:
    if getattr(steps[0], name) is None:
        return None
    values = torch.stack([getattr(step, name) for step in steps], 1)
    return values.masked_fill(~(mask if values.dim() == 2 else mask.unsqueeze(-1)), 0)
