"""Distils one tiny language model into another with tensor parallelism, and again with FSDP2.

    torchrun --nproc-per-node=2 examples/sharded_distillation.py

It prints each step's loss beside that of one process. The teacher has random weights, to spare a download.
"""

from pydoc_data.topics import topics  # Python's language reference: text that every Python has

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import uqkernels

VOCABULARY, BATCH, LENGTH = 1001, 12, 16


class LanguageModel(nn.Module):
    """It returns hidden states, and leaves its head to the loss."""

    def __init__(self, width):
        super().__init__()
        self.embedding, self.qkv = nn.Embedding(VOCABULARY, width), nn.Linear(width, 3 * width)
        self.up, self.down = nn.Linear(width, 6 * width), nn.Linear(6 * width, width)
        self.head = nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.embedding(ids)
        x = x + F.scaled_dot_product_attention(*self.qkv(x).chunk(3, -1), is_causal=True)
        return x + self.down(F.gelu(self.up(x)))


def tensor_parallel(model, mesh):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel(), "head": ColwiseParallel()}
    parallelize_module(model, mesh, plan)


def fsdp(model, mesh):
    for module in (model.embedding, model.head, model):
        fully_shard(module, mesh=mesh)


def token_ids():
    words, ids = topics["assignment"].split()[: BATCH * LENGTH], {}
    return torch.tensor([ids.setdefault(word, len(ids)) for word in words]).view(BATCH, LENGTH)


def distil(tp_mesh=None, dp_mesh=None, steps=5):
    """The loss of each step. With neither mesh it runs in one process."""
    torch.manual_seed(0)
    student, teacher, ids = LanguageModel(16), LanguageModel(32), token_ids()
    for model in (student, teacher):
        if tp_mesh is not None:
            tensor_parallel(model, tp_mesh)
        if dp_mesh is not None:
            fsdp(model, dp_mesh)
    if dp_mesh is not None:
        ids = ids.chunk(dp_mesh.size())[dp_mesh.get_local_rank()]
    optimizer, losses = torch.optim.Adam(student.parameters(), lr=0.01, foreach=False), []
    for _ in range(steps):
        with torch.no_grad():
            teacher_logits = uqkernels.LinearLogits.from_module(teacher(ids), teacher.head)
        student_logits = uqkernels.LinearLogits.from_module(student(ids), student.head)
        loss = uqkernels.kl_divergence(teacher_logits, student_logits)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

        loss = loss.detach() if tp_mesh is None else loss.detach().full_tensor()
        if dp_mesh is not None:  # FSDP2 has averaged the gradients, but each rank has its own loss
            dist.all_reduce(loss, group=dp_mesh.get_group())
            loss /= dp_mesh.size()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    runs = {"one process": distil(), "tensor parallel": distil(tp_mesh=mesh), "FSDP2": distil(dp_mesh=mesh)}
    if dist.get_rank() == 0:
        for name, losses in runs.items():
            print(f"{name:16}", *(f"{loss:.6f}" for loss in losses))
    dist.destroy_process_group()
