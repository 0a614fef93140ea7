"""Critic-guided decoding. B rows, K candidates, V tokens in the vocabulary."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import logsigmoid

from lit_ctg.generation.rows import Row
from lit_ctg.generation.siblings import SiblingStepper
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.methods.critic.networks import Reading
from lit_ctg.methods.critic.settings import CriticSettings


def boosts(value: Tensor, ahead: Tensor, logits: Tensor, settings: CriticSettings) -> Tensor:
    """log q - log p [B, K] at strength 1, from V(s) [B] and each candidate's V(s + x) and logit [B, K].

    The paper's rule is q(x) = p(x) · sigmoid(V(s + x)) / sigmoid(V(s)). Other tokens keep their p.
    """
    ratios = logsigmoid(ahead) - logsigmoid(value)[:, None]
    if settings.centre:  # a large exponent would magnify any error in V(s), and hand the draw to the tail or deny it
        ratios = ratios - (ratios * logits.softmax(dim=1)).sum(dim=1, keepdim=True)
    ratios = settings.exponent * ratios
    return ratios if settings.max_boost is None else settings.max_boost * torch.tanh(ratios / settings.max_boost)


class Steering:
    """One critic's part in writing one batch. It is given the backbone's states, and never runs the backbone."""

    reading: Reading  # at each row's last token

    def __init__(
        self,
        critic: nn.Module,
        keys: Tensor | None,
        settings: CriticSettings,
        ends: Tensor,
        affinities: Callable[[str], Tensor] | None = None,
        weight: float = 1.0,
    ) -> None:
        """`keys` [V, R + 1] are the fast head's. `affinities` gives a topic's [V], for a critic that has topics."""
        self.critic, self.keys, self.settings, self.ends = critic, keys, settings, ends
        self.affinities, self.weight = affinities, weight

    def start(self, states: Tensor, is_real: Tensor, controls: Sequence[str | None]) -> None:
        if self.affinities:
            topics = {topic: at for at, topic in enumerate(dict.fromkeys(controls))}
            self.table = torch.stack([self.affinities(str(topic)) for topic in topics])  # [topics, V]
            self.topics = torch.tensor([[topics[topic]] for topic in controls], device=states.device)
        self.written = torch.empty(len(states), 0, dtype=torch.long, device=states.device)
        self._read(self.critic(states, is_real))

    def step(self, hidden: Tensor, tokens: Tensor) -> None:
        self.written = torch.cat([self.written, tokens[:, None]], dim=1)
        affinity = self._affinity(tokens[:, None])
        self._read(self.critic(hidden[:, None], memory=self.reading.memory, affinity=affinity))

    def keep(self, index: Tensor) -> None:
        self.reading, self.written = Reading(*(part[index] for part in self.reading)), self.written[index]
        if self.affinities:
            self.topics = self.topics[index]

    def boosts(self, logits: Tensor, candidates: Tensor, states_ahead: Tensor | None = None) -> Tensor:
        """[B, K], by the exact rule where the candidates' states [B, K, F] are given."""
        value, query, memory = self.reading
        affinity = self._affinity(candidates)
        if states_ahead is None:
            assert self.keys is not None
            ahead = value[:, None] + (self.keys[candidates] @ query[..., None])[..., 0]
            if affinity is not None:
                ahead += self.critic.topic_gain(query, affinity)  # type: ignore[operator]
        else:
            ahead = self.critic(
                states_ahead.flatten(0, 1)[:, None],
                memory=memory.repeat_interleave(candidates.shape[1], dim=0),
                affinity=None if affinity is None else affinity.view(-1, 1),
            ).value.view_as(candidates)
        if not self.settings.steer_end:
            ahead = torch.where(torch.isin(candidates, self.ends), value[:, None], ahead)
        found = boosts(value, ahead, logits, self.settings)
        if self.settings.repeat_decay < 1:  # a model finds a repeated word ever likelier, and a boost would feed that
            written = self.written.sort().values
            ends = (torch.searchsorted(written, candidates, right=right) for right in (True, False))
            found = found.minimum(found * self.settings.repeat_decay ** torch.sub(*ends).to(found))
        return self.weight * found

    def _affinity(self, tokens: Tensor) -> Tensor | None:
        return self.table[self.topics, tokens] if self.affinities else None

    def _read(self, reading: Reading) -> None:
        self.reading = Reading(*(part[:, -1] for part in reading))


def steer(
    scores: Tensor, strengths: Tensor | float, critics: Sequence[Steering], look_ahead: Callable | None = None
) -> Tensor:
    """Add every critic's boosts to the scores [B, V], in place. Each critic sees the scores as they came."""
    counts = [min(critic.settings.candidate_count, scores.shape[1]) for critic in critics]
    likeliest = {count: scores.topk(count, sorted=False) for count in set(counts)}
    states_ahead = look_ahead(likeliest[counts[0]].indices) if look_ahead else None
    for critic, count in zip(critics, counts, strict=True):
        logits, candidates = likeliest[count]
        scores.scatter_add_(1, candidates, strengths * critic.boosts(logits, candidates, states_ahead))
    return scores


class CriticStepper:
    """Any number of critics on one backbone pass. A SiblingStepper makes it the exact rule."""

    def __init__(self, plain: CausalStepper, critics: Sequence[Steering]) -> None:
        self.plain, self.critics = plain, critics
        self.look_ahead = plain.look_ahead if isinstance(plain, SiblingStepper) else None

    def start(self, rows: Sequence[Row]) -> Tensor:
        scores = self.plain.start(rows)
        self.strengths = scores.new_tensor([[row.power] for row in rows])
        states = self.plain.prompt_states
        for critic in self.critics:
            critic.start(states, self.plain.is_real[:, -states.shape[1] :], [row.prompt.control for row in rows])
        return steer(scores, self.strengths, self.critics, self.look_ahead)

    def step(self, tokens: Tensor) -> Tensor:
        scores = self.plain.step(tokens)
        for critic in self.critics:
            critic.step(self.plain.hidden, tokens)
        return steer(scores, self.strengths, self.critics, self.look_ahead)

    def keep(self, index: Tensor) -> None:
        self.plain.keep(index)
        self.strengths = self.strengths[index]
        for critic in self.critics:
            critic.keep(index)
