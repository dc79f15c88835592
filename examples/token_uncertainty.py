"""How unsure two language models are before each token, and how much they disagree, in nats."""

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import uqkernels

TEXT = "The Eiffel Tower is in Paris, the capital of France. It was completed in 1889."

tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")  # the two share it
ids = tokenizer(TEXT, return_tensors="pt").input_ids


@torch.no_grad()
def next_token_logits(name):
    return AutoModelForCausalLM.from_pretrained(name)(ids).logits[0, :-1]


small, large = next_token_logits("distilbert/distilgpt2"), next_token_logits("openai-community/gpt2")
entropies = uqkernels.entropy(small), uqkernels.entropy(large)
disagreement = uqkernels.js_divergence(small, large, reduction="none")  # at most ln 2

print(f"{'next token':<14}{'H distilgpt2':>13}{'H gpt2':>13}{'JSD':>13}")
for token, *scores in zip(ids[0, 1:], *entropies, disagreement, strict=True):
    print(f"{tokenizer.decode(token)!r:<14}", *(f"{score:13.3f}" for score in scores), sep="")
