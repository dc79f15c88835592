"""`linear_logits` of a sharded model from transformers, against one process."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.testing import assert_close

import uqkernels as uq
from uqkernels.integrations.transformers import linear_logits

IDS = torch.arange(24).view(4, 6) + 3


def llama(*, tied=False, lora=False):
    from tests.integrations.test_linear_logits import LoraConfig, get_peft_model, tiny  # on two ranks only

    model = tiny("llama", tie_word_embeddings=tied)
    return (
        get_peft_model(model, LoraConfig(target_modules=["lm_head"], init_lora_weights=False))
        if lora
        else model
    )


def gradients(model, ids):
    for _ in range(2):  # the second step finds a backward pass that FSDP2 did not finish
        uq.evidential_loss(linear_logits(model, input_ids=ids)[:, :-1], ids[:, 1:], center=True).backward()
    return [x.grad.full_tensor() if isinstance(x.grad, DTensor) else x.grad for x in model.parameters()]


@pytest.mark.filterwarnings("ignore:FSDP2-wrapped module")
@pytest.mark.parametrize("case", ["tied", "head", "resharded", "lora"])
def test_fully_shard(two, case):
    plain, model = (llama(tied=case == "tied", lora=case == "lora") for _ in range(2))
    if case == "head":
        fully_shard(model.lm_head, mesh=two)
    fully_shard(model, mesh=two, reshard_after_forward=case in ("resharded", "lora"))
    assert_close(
        gradients(model, IDS.chunk(2)[two.get_local_rank()]), gradients(plain, IDS), rtol=1e-3, atol=1e-5
    )


@pytest.mark.parametrize("use_local_output", [False, True])
def test_a_colwise_parallel_head(two, use_local_output):
    model = parallelize_module(llama(), two, {"lm_head": ColwiseParallel(use_local_output=use_local_output)})
    assert_close(gradients(model, IDS), gradients(llama(), IDS), rtol=1e-3, atol=1e-5)
