"""Critic-guided decoding. B rows, K candidates, V tokens in the vocabulary."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, logsigmoid

from lit_ctg.engine.steering import Admission, Slots, Steering, Step, likeliest
from lit_ctg.methods.critic.settings import CriticSettings
from lit_ctg.methods.critic.view import View


def boosts(value: Tensor, ahead: Tensor, logits: Tensor, settings: CriticSettings) -> Tensor:
    """log q - log p [B, K] at strength 1, from V(s) [B] and each candidate's V(s + x) and logit [B, K].

    The paper's rule is q(x) = p(x) · sigmoid(V(s + x)) / sigmoid(V(s)). Other tokens keep their p.
    """
    ratios, limit = logsigmoid(ahead), settings.max_boost
    # A large exponent would magnify any error in V(s), and hand the draw to the tail or deny it.
    usual = torch.linalg.vecdot(ratios, logits.softmax(dim=1)) if settings.centre else logsigmoid(value)
    ratios = (ratios - usual[:, None]).mul_(settings.exponent / (limit or 1))
    return ratios.tanh_().mul_(limit) if limit else ratios


class Booster:
    """One critic's part in steering. It is given the backbone's states, and never runs the backbone."""

    def __init__(
        self,
        critic: nn.Module,
        keys: Tensor | None,
        settings: CriticSettings,
        is_end: Tensor,
        affinities: Callable[[str], Tensor] | None = None,
        weight: float = 1.0,
    ) -> None:
        """`keys` [V, R + 1] are the fast head's. `affinities` gives a topic's [V], for a critic that has topics."""
        self.critic, self.keys, self.settings, self.is_end = critic, keys, settings, is_end
        self.affinities, self.weight, self.state = affinities, weight, Slots()

    def admit(self, admission: Admission) -> None:
        """The prompt's last state is left for the first step."""
        slots, states, is_real = admission.slots, admission.states[:, :-1], admission.is_real[:, :-1]
        memory = self.critic(states, is_real).memory[:, -1] if states.shape[1] else states.flatten(1)
        self.state.put(slots, memory=memory)
        if self.affinities:
            table = torch.stack([self.affinities(str(topic)) for topic in admission.controls])  # [B, V]
            self.state.put(slots, affinities=table, last_affinity=torch.zeros_like(table[:, :1]))
        if self.settings.repeat_decay < 1:
            self.state.put(slots, written=self.is_end.new_zeros(len(slots), len(self.is_end), dtype=torch.int32))

    def observe(self, tokens: Tensor, slots: Tensor) -> None:
        if self.affinities:
            self.state["last_affinity"][slots] = self.state["affinities"][slots, tokens][:, None]
        if self.settings.repeat_decay < 1:
            self.state["written"][slots, tokens] += 1

    def boosts(self, logits: Tensor, candidates: Tensor, step: Step, states_ahead: Tensor | None = None) -> Tensor:
        """[B, K], by the exact rule where the candidates' states [B, K, F] are given."""
        state, slots, affinity, last = self.state, step.slots, None, None
        if self.affinities:
            affinity, last = state["affinities"][slots[:, None], candidates], state["last_affinity"][slots]
        reading = self.critic(step.states[:, None], memory=state["memory"].index_select(0, slots), affinity=last)
        value, query, memory = reading.value, reading.query, reading.memory.squeeze(1)  # [B, 1], [B, 1, R + 1], [B, W]
        state["memory"].index_copy_(0, slots, memory)
        if states_ahead is None:
            assert self.keys is not None
            ahead = query.bmm(embedding(candidates, self.keys).mT).squeeze(1).add_(value)
            if affinity is not None:
                ahead += self.critic.topic_gain(query[:, 0], affinity)  # type: ignore[operator]
        else:
            ahead = self.critic(
                states_ahead.flatten(0, 1)[:, None],
                memory=memory.repeat_interleave(candidates.shape[1], dim=0),
                affinity=None if affinity is None else affinity.view(-1, 1),
            ).value.view_as(candidates)
        if not self.settings.steer_end:
            ahead = torch.where(self.is_end.take(candidates), value, ahead)
        found = boosts(value.squeeze(1), ahead, logits, self.settings)
        if self.settings.repeat_decay < 1:  # a model finds a repeated word ever likelier, and a boost would feed that
            counts = state["written"][slots[:, None], candidates]
            found = found.minimum(found * self.settings.repeat_decay ** counts.to(found))
        return found if self.weight == 1 else self.weight * found


class CriticSteering(Steering):
    """Any number of critics on one pass of the backbone. Each sees the logits as they came, and their boosts add."""

    def __init__(self, view: View, boosters: Sequence[Booster] = ()) -> None:
        super().__init__()
        self.layers, self.prompt_window, self.boosters = view.layers, view.prompt_window, boosters

    def admit(self, admission: Admission) -> None:
        for booster in self.boosters:
            booster.admit(admission)

    def apply(self, logits: Tensor, step: Step) -> Tensor:
        best = {count: likeliest(logits, count) for count in {each.settings.candidate_count for each in self.boosters}}
        for booster in self.boosters:
            own, candidates = best[booster.settings.candidate_count]
            ahead = step.look_ahead(candidates) if step.look_ahead and booster.settings.rule == "exact" else None
            logits.scatter_add_(1, candidates, step.power * booster.boosts(own, candidates, step, ahead))
        return logits

    def observe(self, tokens: Tensor, step: Step) -> None:
        for booster in self.boosters:
            booster.observe(tokens, step.slots)
