"""CriticControl in the work pattern of its release, with that release's bugs mended.

This is the reference that the fast paths are timed and tested against. It runs stock models, one text at a time.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid


def _forward(model: Any, ids: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and last-layer states at every position, with no cache."""
    output = model(input_ids=ids, output_hidden_states=True, use_cache=False)
    return output.logits, output.hidden_states[-1]


@torch.no_grad()
def next_log_probabilities(model: Any, head: nn.Module, ids: list[int], candidates: int, exponent: float) -> Tensor:
    """log q, from one pass for the text and one more for each candidate."""
    logits, states = _forward(model, torch.tensor([ids]))
    scores, value = logits[0, -1].log_softmax(dim=0), head(states[0, -1])
    for token in scores.topk(candidates).indices.tolist():
        ahead = head(_forward(model, torch.tensor([[*ids, token]]))[1][0, -1])
        scores[token] += exponent * (logsigmoid(ahead) - logsigmoid(value)).item()
    return scores.log_softmax(dim=0)


def decode_greedily(
    model: Any, head: nn.Module, prompt: list[int], steps: int, candidates: int = 10, exponent: float = 1.0
) -> list[int]:
    """A fixed number of tokens, with no end of text and no 4-gram twice."""
    ids, seen = list(prompt), set()
    for _ in range(steps):
        scores = next_log_probabilities(model, head, ids, candidates, exponent)
        scores[[model.config.eos_token_id, *(gram[-1] for gram in seen if gram[:-1] == tuple(ids[-3:]))]] = -torch.inf
        ids.append(int(scores.argmax()))
        if len(ids) >= 4:
            seen.add(tuple(ids[-4:]))
    return ids[len(prompt) :]


def train_iteration(
    model: Any, reference: Any, head: nn.Module, optimizer: Any, reward: Any, prompts: list[list[int]], steps: int
) -> None:
    """One batch of rollouts and four passes over it. `reward` scores a batch of token sequences."""
    rollouts = [
        model.generate(
            torch.tensor([prompt]),
            attention_mask=torch.ones(1, len(prompt)),
            do_sample=True,
            temperature=2.0,
            top_k=0,
            min_new_tokens=steps,
            max_new_tokens=steps,
            pad_token_id=model.config.eos_token_id,
        )[0]
        for prompt in prompts
    ]
    batches = torch.stack(rollouts).split(32)  # the prompts are of one length
    states_before_steps = slice(-steps - 1, -1)
    with torch.no_grad():
        rewards = torch.cat([reward(batch) for batch in batches])
        old_values = []
        for batch in batches:
            logits, states = _forward(model, batch)
            logits.log_softmax(dim=-1)
            _forward(reference, batch)[0].log_softmax(dim=-1)  # for a KL penalty that is always zero
            old_values += head(states[:, states_before_steps])[..., 0]
    for _ in range(4):
        for index in torch.randperm(len(rollouts)).tolist():
            logits, states = _forward(model, rollouts[index][None])
            (logits.softmax(dim=-1) * logits.log_softmax(dim=-1)).sum()  # the entropy, which is only logged
            values, old = head(states[0, states_before_steps])[:, 0], old_values[index]
            returns = advantages(old, float(rewards[index]), 0.99, 0.95) + old
            errors = torch.maximum((values - returns) ** 2, (values.clamp(old - 0.2, old + 0.2) - returns) ** 2)
            optimizer.zero_grad()
            (0.05 * errors.mean()).backward()
            optimizer.step()


def advantages(values: Tensor, reward: float, gamma: float, lam: float) -> Tensor:
    """The slides' double sum."""
    deltas = torch.cat([gamma * values[1:], values.new_tensor([reward])]) - values
    weights = (gamma * lam) ** torch.arange(len(values), dtype=values.dtype)
    return torch.stack([(weights[: len(values) - step] * deltas[step:]).sum() for step in range(len(values))])
