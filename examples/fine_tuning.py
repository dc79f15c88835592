"""Fine-tunes DistilGPT-2 with cross-entropy and with the evidential loss, and compares them on held-out text.

Its logits lie near -80, where there is no evidence and no gradient. `center=True` removes that offset.
"""

import warnings
from functools import partial
from pydoc_data.topics import topics  # Python's language reference: text that every Python has

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import uqkernels
from uqkernels.integrations.transformers import linear_logits

NAME = "distilbert/distilgpt2"


def cross_entropy(logits, target):
    return -uqkernels.token_scores(logits, target).log_prob.mean()


LOSSES = {
    "cross-entropy": cross_entropy,
    "evidential, centred, no KL": partial(uqkernels.evidential_loss, center=True, kl_weight=0),
    "evidential, centred": partial(uqkernels.evidential_loss, center=True),
    "evidential": uqkernels.evidential_loss,
}


def sequences(topic, count, length):
    """Drawn from all over a chapter, without overlap."""
    tokenizer, text = AutoTokenizer.from_pretrained(NAME), " ".join(topics[topic].split())
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids[0].unfold(0, length, length)
    return ids[torch.randperm(len(ids), generator=torch.Generator().manual_seed(0))[:count]]


def next_token_loss(loss, model, ids):
    return loss(linear_logits(model, input_ids=ids)[:, :-1], ids[:, 1:])


def fine_tune(loss, steps=16, length=64):
    """The held-out cross-entropy before and after. The two texts are different chapters."""
    batches, held_out = (
        sequences("specialnames", 2 * steps, length).split(2),
        sequences("compound", 8, length),
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)

    @torch.no_grad()
    def evaluate():
        return next_token_loss(cross_entropy, model.eval(), held_out).item()

    before = evaluate()
    model.train()
    for ids in batches:
        next_token_loss(loss, model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()
    return before, evaluate()


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "every logit", uqkernels.UsageWarning)  # the last loss errs on purpose
    for name, loss in LOSSES.items():
        print("{:<26} held-out cross-entropy {:.3f} -> {:.3f}".format(name, *fine_tune(loss)))
