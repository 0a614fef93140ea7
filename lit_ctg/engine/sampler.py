"""The one sampler: penalties, biases and bans, and then the draw. B rows, V tokens, L tokens of history."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from lit_ctg.engine.requests import Logprob, Request
from lit_ctg.engine.sampling import Sampling, choose
from lit_ctg.models.hardware import upload
from lit_ctg.models.language import LanguageModel


class Sampler:
    """Serves the same requests step after step. What it needs of them stays on the device."""

    def __init__(self, backbone: LanguageModel, requests: Sequence[Request], logits: Tensor) -> None:
        self.requests, self.device = requests, logits.device
        every = [request.settings for request in requests]
        self.top_k = min(max(settings.top_k for settings in every), logits.shape[1])
        self.temperatures = {settings.temperature for settings in every}
        self.banning = [
            (at, request) for at, request in enumerate(requests) if request.banned or every[at].no_repeat_ngram_size
        ]
        self.is_held = any(len(request.tokens) < request.settings.min_new_tokens for request in requests)
        counts = [
            (request.stream, len(request.tokens), min(own.top_k, self.top_k), min(own.min_new_tokens, 2**62))
            for request, own in zip(requests, every, strict=True)
        ]
        biases = {(at, token): bias for at, settings in enumerate(every) for token, bias in settings.logit_bias.items()}
        ends = [token for token in backbone.end_ids if token < logits.shape[1]]
        whole, self.end_ids, self.biased = upload([counts, ends, list(biases)], self.device)
        shares = [(settings.temperature, settings.top_p, settings.min_p) for settings in every]
        repetition = [backbone.repetition_penalty(settings) for settings in every]
        prices = [
            (first, own.presence_penalty, own.frequency_penalty) for first, own in zip(repetition, every, strict=True)
        ]
        parts, amounts, self.biases = upload([shares, prices, list(biases.values())], self.device, logits.dtype)
        *own_counts, self.fewest = whole.split(1, dim=1)
        self.sampling = Sampling(*own_counts, *parts.split(1, dim=1))
        is_penalised = any(price != (1, 0, 0) for price in prices)
        self.penalties = Penalties(requests, amounts, backbone.config.is_encoder_decoder) if is_penalised else None

    def __call__(self, logits: Tensor) -> Tensor:
        """A token [B] for each row. The logits become the log-weights that it was drawn by, before temperature."""
        step = self.sampling.step
        if len(self.biases):
            logits.index_put_(tuple(self.biased.T), self.biases, accumulate=True)
        if self.penalties:
            self.penalties.apply(logits, step)
        if self.is_held:
            logits[:, self.end_ids] = logits[:, self.end_ids].masked_fill(step < self.fewest, -math.inf)
        if bans := [at * logits.shape[1] + token for at, request in self.banning for token in banned_tokens(request)]:
            logits.view(-1).index_fill_(0, upload([bans], self.device)[0], -math.inf)
        tokens = choose(logits, self.sampling, self.top_k, self.temperatures)
        if self.penalties:
            self.penalties.note(tokens.clamp(min=0), step)
        step += 1
        return tokens


class Penalties:
    """Repetition counts the prompt too, as in transformers. Presence and frequency count new tokens, as at OpenAI."""

    def __init__(self, requests: Sequence[Request], amounts: Tensor, spares_prompts: bool) -> None:
        # An encoder-decoder's prompt is not among the tokens that its decoder reads.
        prompts = [[] if spares_prompts else request.prompt_ids for request in requests]
        texts = [prompt + request.tokens for prompt, request in zip(prompts, requests, strict=True)]
        width = max(request.longest for request in requests)
        self.history, self.starts = upload(
            [[text + [0] * (width - len(text)) for text in texts], [[len(prompt)] for prompt in prompts]],
            amounts.device,
        )
        self.repetition, self.presence, self.frequency = amounts.split(1, dim=1)

    def apply(self, logits: Tensor, step: Tensor) -> None:
        length, places = self.starts + step, torch.arange(self.history.shape[1], device=logits.device)
        last = self.history.gather(1, (length - 1).clamp(min=0))  # it stands in for padding: a set has it only once
        seen = self.history.where(places < length, last)
        scores, penalty = logits.gather(1, seen), self.repetition.where(length > 0, 1)
        logits.scatter_(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))
        written = self.history.where(is_written := (self.starts <= places) & (places < length), last)
        logits.scatter_(1, written, logits.gather(1, written) - self.presence * (step > 0))
        logits.scatter_add_(1, written, -self.frequency * is_written)

    def note(self, tokens: Tensor, step: Tensor) -> None:
        self.history.scatter_(1, self.starts + step, tokens[:, None])


def banned_tokens(request: Request) -> list[int]:
    tokens = request.tokens
    banned = [run[-1] for run in request.banned if tokens[len(tokens) - len(run) + 1 :] == list(run[:-1])]
    if n := request.settings.no_repeat_ngram_size:
        text = request.prompt_ids + tokens
        opening = text[len(text) - n + 1 :]
        # Only n-grams that end in a new token count, so the text may quote its prompt once.
        ends = range(max(len(request.prompt_ids), n - 1), len(text))
        banned += [text[end] for end in ends if text[end - n + 1 : end] == opening]
    return banned


def logprobs_of(logits: Tensor, tokens: Tensor, count: int) -> list[Logprob]:
    """Of a token [B] in each row, and of the row's `count` likeliest. One transfer brings them all."""
    logprobs = logits.log_softmax(dim=1)
    ids = torch.cat([tokens[:, None], logprobs.topk(min(count, logits.shape[1])).indices], dim=1)
    rows = torch.stack([ids.to(logprobs), logprobs.gather(1, ids)], dim=2).tolist()
    return [
        Logprob(int(token), own, [(int(other), value) for other, value in top if value > -math.inf])
        for (token, own), *top in rows
    ]
