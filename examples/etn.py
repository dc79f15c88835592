"""Put ETN on a frozen DistilGPT-2 that answers sums, with two to four choices a question.

The model cannot add, yet its softmax has favourites. ETN, fitted on held-out questions, doubts them.
"""

import random

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from uqkernels import fit, metrics
from uqkernels.methods import ETN, LanguageModelAdapter

random.seed(0)
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained("distilbert/distilgpt2")
tokenizer.pad_token = tokenizer.eos_token
letters = [tokenizer.encode(f" {letter}")[-1] for letter in "ABCD"]
adapter = LanguageModelAdapter(AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), letters)


def questions(count):
    prompts, num_choices, answers = [], [], []
    for _ in range(count):
        choices = random.sample(range(10, 99), k=random.randint(2, 4))
        answer, term = random.randrange(len(choices)), random.randint(1, 9)
        listed = " ".join(f"{letter}. {choice}" for letter, choice in zip("ABCD", choices, strict=False))
        prompts.append(f"What is {choices[answer] - term} + {term}? {listed} Answer:")
        num_choices.append(len(choices))
        answers.append(answer)
    inputs = tokenizer(prompts, padding=True, return_tensors="pt")
    return {**inputs, "num_choices": num_choices}, torch.tensor(answers)


model = ETN(adapter.hidden_dim, adapter.num_classes, support=True)
fit(model, adapter.cache([questions(48)]), epochs=20)

inputs, answers = questions(48)
logits, hidden = adapter(inputs)
print(f"NLL of the frozen model {metrics.nll(logits.softmax(1), answers):.3f}")
print(f"NLL with ETN {metrics.nll(model.predict((logits, hidden)).probs, answers):.3f}")
