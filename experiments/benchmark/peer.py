"""The PyTorch peer: the same model and step, with fused attention and fused AdamW.

It takes a jaxgpt config, so that the two cannot drift apart. Batches are made before the clock
starts, and a list's batches are padded only to their longest line where that is faster.
"""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable

import numpy as np
import torch
from timing import in_turns
from torch import Tensor, nn
from torch.nn import functional as F

import jaxgpt
from jaxgpt.config import Config, Model

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
}


def make_norm(model: Model) -> nn.Module:
    if model.norm == "none":
        return nn.Identity()
    if model.norm == "layer":
        return nn.LayerNorm(model.width, elementwise_affine=model.norm_gain, bias=model.norm_bias)
    return nn.RMSNorm(model.width, eps=1e-5, elementwise_affine=model.norm_gain)


class Block(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        width, hidden = model.width, round(model.mlp_ratio * model.width)
        self.heads, self.activation = model.heads, ACTIVATIONS[model.activation]
        self.first_norm, self.second_norm = make_norm(model), make_norm(model)
        self.qkv = nn.Linear(width, 3 * width, model.attention_bias)
        self.project = nn.Linear(width, width, model.attention_bias)
        self.up = nn.Linear(width, hidden, model.mlp_bias)
        self.down = nn.Linear(hidden, width, model.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.first_norm(x)).unflatten(-1, (3, self.heads, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4), is_causal=True)
        x = x + self.project(mixed.transpose(1, 2).flatten(2))
        return x + self.down(self.activation(self.up(self.second_norm(x))))


class Peer(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.token = nn.Embedding(model.vocab_size, model.width)
        self.position = nn.Embedding(model.context, model.width)
        self.body = nn.Sequential(
            make_norm(model) if model.embedding_norm else nn.Identity(),
            *(Block(model) for _ in range(model.layers)),
            make_norm(model) if model.final_norm else nn.Identity(),
        )
        self.output = nn.Linear(model.width, model.vocab_size, model.output_bias)
        if model.tied:
            self.output.weight = self.token.weight
        for table in (self.token, self.position):
            nn.init.normal_(table.weight, std=model.init_std)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.body(self.token(inputs) + self.position.weight[: inputs.shape[1]])
        return F.cross_entropy(self.output(x).flatten(0, 1), targets.flatten(), ignore_index=-1)


def make_batches(config: Config, steps: int, trim: bool) -> list[tuple[Tensor, Tensor]]:
    dataset = jaxgpt.load_dataset(config)
    if config.data.has_answers:
        batches = itertools.islice(jaxgpt.batches(config, dataset), steps)
        return [tuple(torch.tensor(x).long().to(DEVICE) for x in batch[:2]) for batch in batches]
    tokens, boundaries = dataset.train.tokens, dataset.train.boundaries
    random, context = np.random.default_rng(0), config.model.context
    made = []
    for _ in range(steps):
        if boundaries is None:
            starts = random.integers(len(tokens) - context, size=config.train.batch)
            lengths = np.full_like(starts, context)
        else:
            chosen = random.integers(len(boundaries) - 1, size=config.train.batch)
            starts, lengths = boundaries[chosen], np.diff(boundaries)[chosen].clip(max=context)
        width = lengths.max() if trim else context
        spans = tokens.take(starts[:, None] + np.arange(width + 1), mode="clip").astype(np.int64)
        targets = np.where(np.arange(width) < lengths[:, None], spans[:, 1:], -1)
        made.append((torch.tensor(spans[:, :-1]).to(DEVICE), torch.tensor(targets).to(DEVICE)))
    return made


def stepper(config: Config, steps: int, compiled: bool) -> Callable[[], float]:
    """A function that takes `steps` steps and gives the seconds per step."""
    peer, optim = Peer(config.model).to(DEVICE), config.optim
    parameters = list(peer.parameters())
    if sum(p.numel() for p in parameters) != jaxgpt.count_parameters(config.model):
        sys.exit("the peer does not have this model's parameters")
    optimizer = torch.optim.AdamW(
        parameters, optim.lr, (optim.b1, optim.b2), optim.eps, optim.weight_decay, fused=True
    )
    loss_of = torch.compile(peer, dynamic=False) if compiled else peer
    batches = make_batches(config, steps, trim=not compiled)

    half = config.train.dtype == "bfloat16"

    def run() -> float:
        began = time.perf_counter()
        for batch in batches:
            with torch.autocast(DEVICE, torch.bfloat16) if half else contextlib.nullcontext():
                loss = loss_of(*batch)
            loss.backward()
            if optim.clip:
                nn.utils.clip_grad_norm_(parameters, optim.clip, foreach=True)
            optimizer.step()
            optimizer.zero_grad()
        loss.item()  # Wait for a GPU.
        return (time.perf_counter() - began) / steps

    return run


def tuned(config: Config, steps: int) -> tuple[Callable[[], float], str]:
    """The faster of one thread and all, then the faster of eager and compiled; and which it is."""
    cores = torch.get_num_threads()

    def variant(threads: int, compiled: bool, steps: int) -> Callable[[], float]:
        run = stepper(config, steps, compiled)

        def on_threads() -> float:
            torch.set_num_threads(threads)
            try:
                return run()
            finally:
                torch.set_num_threads(cores)

        return on_threads

    def faster(*choices: tuple[int, bool]) -> tuple[int, bool]:
        times = in_turns(6, *(variant(*choice, max(steps // 10, 2)) for choice in choices))
        return min(zip(map(min, times), choices, strict=True))[1]

    torch.compiler.reset()
    threads, _ = faster((1, False), (cores, False))
    _, compiled = faster((threads, False), (threads, True))
    best = variant(threads, compiled, steps)
    return best, f"{'compiled' if compiled else 'eager'}, {threads} of {cores} threads"
