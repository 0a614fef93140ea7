"""Topics, chats, several critics, the logits processor and explanations."""

import gc
import json

import pytest
import torch

import lit_ctg
from lit_ctg import UserError
from lit_ctg.engine.sampler import banned_tokens
from lit_ctg.methods.critic import topics
from lit_ctg.methods.critic.module import CriticControl
from lit_ctg.methods.critic.rollouts import Rollouts
from lit_ctg.methods.critic.settings import CriticSettings
from lit_ctg.scoring.rewards import Reward
from lit_ctg.training.shards import Shard
from tests.helpers import cli, randomised, refusal, rows_of, scores_along

PROMPTS = ["T", "The film number 3 was good and the hotel was", "The book was"]
CHAT = [
    {"role": "system", "content": "be brief."},
    {"role": "user", "content": "hi"},
    {"role": "assistant", "content": "hello"},
    {"role": "user", "content": "well"},
]


def critic(backbone, seed=0, code=None, **options):
    """With a code, even an empty one, it has topics."""
    topical = {"topics": ["law", "film"], "code": code, "reward": Reward(description="{control}")}
    settings = CriticSettings(**{"max_new_tokens": 8, "min_new_tokens": 8, "exponent": 3} | options)
    return randomised(
        CriticControl(backbone, width=16, generation=settings, **topical if code is not None else {}), seed
    )


def texts(results):
    return [result.text for result in results]


def first_scores(module, control=None, **options):
    rows = module.rows(PROMPTS, control, **options)
    return torch.cat(scores_along(module, rows, [[1]] * len(rows)))


@torch.no_grad()
def test_affinity_is_the_mean_log_ratio_of_separate_passes(models):
    module = critic(models.gpt2, code="")
    stock, tokenizer = module.backbone.load(), module.backbone.tokenizer

    def chances(probe, topic):
        return stock(torch.tensor([[0, *tokenizer.encode(probe.format(topic))]])).logits[0, -1].softmax(dim=0)

    ratios = [
        (chances(probe, "space") / torch.stack([chances(probe, other) for other in topics.BACKGROUND]).mean(0)).log()
        for probe in topics.PROBES
    ]
    torch.testing.assert_close(module.affinities.of("space"), torch.stack(ratios).mean(dim=0))


def test_the_code_is_read_but_never_shown_or_written(models):
    module = critic(models.gpt2, code="{Control}: ")
    plain, steered = module.rows(["The book"], "film", strength=[0, 1])
    decode = module.backbone.tokenizer.decode
    assert (decode(plain.prompt_ids), decode(steered.prompt_ids)) == ("The book", "Film: The book")
    for code in module.backbone.spellings("Film:"):
        steered.tokens = [9] * 8 + code[:-1]
        assert set(banned_tokens(steered)) == {code[-1]}
    result = module.generate("The book", "film")[0]
    assert (result.prompt, result.control) == ("The book", "film")


def test_truncation_spares_the_code_and_a_chat_gets_it_in_the_system_turn(models):
    module = critic(models.llama, code="on {control}.\n")
    decode = module.backbone.tokenizer.decode
    row = module.rows(["a b " * 200 + "end"], "law", truncate=True)[0]
    assert len(row.prompt_ids) == 96 - 8
    assert decode(row.prompt_ids, skip_special_tokens=True).startswith("on law.\n")
    assert decode(row.prompt_ids).endswith("end")
    assert "be brief. on law.\n<user>hi" in decode(module.rows([CHAT], "law")[0].prompt_ids)


@pytest.mark.parametrize("rule", ["fast", "exact"])
def test_each_row_follows_its_own_topic_whatever_its_batch(models, rule):
    module = critic(models.gpt2, code="", rule=rule, min_new_tokens=0, stop=["e", "a"], num_samples=9, strength=20)
    rows = [
        {"id": at, "prompt": prompt, "control": topic}
        for at, (prompt, topic) in enumerate(zip(PROMPTS, ["law", "an unseen one", "law"], strict=True))
    ]
    together = module.generate(rows)
    assert together == module.generate(rows, batch_size=1)
    assert texts(together) != texts(module.generate([row | {"control": "film"} for row in rows]))


@pytest.mark.parametrize(("control", "cause"), [(None, "--control"), (" ", "--control"), ("x " * 99, "at most")])
def test_a_missing_or_endless_topic_is_refused(models, control, cause):
    with pytest.raises(UserError, match=cause):
        critic(models.gpt2, code="").generate("The", control)


@pytest.mark.parametrize("rule", ["fast", "exact"])
@torch.no_grad()
def test_decoding_training_and_values_agree_for_a_topic(models, rule, monkeypatch, tmp_path):
    module, seen = critic(models.gpt2, code="{control}:", rule=rule, candidates=330, steer_end=True), []
    monkeypatch.setattr("lit_ctg.methods.critic.decoding.boosts", lambda *args: seen.append(args[:2]) or 0 * args[1])
    module.invented_prompts, module.topics, module.scorer = 0, ["law"], lambda results, **_: torch.zeros(1)
    stored = Rollouts(**module.sample_step(Shard(tmp_path / "shard", lambda _: PROMPTS[1:2], 0)))
    reading = module.critic(stored.states, stored.is_real, affinity=stored.affinity_by_position)
    values, query = stored.steps(reading.value)[0], stored.steps(reading.query)
    torch.testing.assert_close(torch.cat([value for value, _ in seen]), values, atol=1e-5, rtol=0)
    gains = module.critic.topic_gain(query, stored.affinities[..., None])[0, :, 0]
    predicted = values + (query * module.keys(stored.tokens, module.backbone)).sum(dim=-1)[0] + gains
    assert gains.abs().sum() > 0
    for step, (_, ahead) in enumerate(seen[:-1]):
        assert (ahead - (predicted[step] if rule == "fast" else values[step + 1])).abs().min() < 1e-5


@torch.no_grad()
def test_a_written_tokens_boost_decays_and_its_penalty_does_not(models):
    module, tokens = critic(models.gpt2, candidates=330, exponent=1), [5, 5, 5, *range(20, 40)]

    def after(**options):
        rows = module.rows("The", max_new_tokens=30, **options)
        return scores_along(module, rows, [[*tokens, 1]])[0][-1]

    plain = after(candidates=0)
    full, uses = after() - plain, torch.tensor(tokens).bincount(minlength=330)
    assert full[20:40].min() < 0 < full[20:40].max()
    torch.testing.assert_close(after(repeat_decay=0.5) - plain, torch.where(full > 0, full * 0.5**uses, full))


def test_only_a_chats_reply_is_rewarded(trained, tmp_path):
    module, read = CriticControl.load_from_checkpoint(trained("critic/chat")), []
    module.scorer.parts[0].score = lambda texts, _: read.extend(texts) or torch.zeros(len(texts))
    stored = module.sample_step(Shard(tmp_path / "shard", lambda _: [CHAT], 0))
    assert read == [module.generate([{"id": f"{tmp_path.name}/shard/0", "messages": CHAT}], seed=module.seed)[0].text]
    assert stored["tokens"].shape == (1, 6)


def test_several_critics_add_their_boosts_on_one_pass(models):
    critics = [
        critic(models.gpt2, 0, candidates=50),
        critic(models.gpt2, 1, code=""),
        critic(models.gpt2, 2, strength_unit=2),
    ]
    plain = first_scores(critics[0], candidates=0)
    alone = [first_scores(each, "law" if each.topics else None) - plain for each in critics]
    panel, passes = critics[0].join(critics[1:]).place("cpu", "float64"), []
    mixed = first_scores(panel, "law", mix=[1, -0.5, 3], strength=2)
    torch.testing.assert_close(mixed, plain + 2 * (alone[0] - 0.5 * alone[1] + 3 * alone[2]))
    assert texts(panel.generate(PROMPTS, mix=[1, 0, 0])) == texts(critics[0].generate(PROMPTS))
    panel.generate("T", "law")
    panel.backbone.model.base_model.register_forward_hook(lambda *_: passes.append(1))
    panel.generate("T", "law")
    assert len(passes) == 8


def test_checkpoints_mix_from_the_shell(checkpoint, trained, tmp_path):
    both, output = ["--ckpt_path", checkpoint, trained("critic/topic"), "--prompt", "The"], tmp_path / "out.jsonl"
    cli("generate", *both, "--control", "law", "--mix", 2, 30, "--output", output)
    expected = lit_ctg.load(both[1:3]).generate("The", "law", mix=[2, 30])
    assert [row["text"] for row in rows_of(output)] == texts(expected)
    assert "one for each" in refusal("generate", *both, "--control", "law", "--mix", 1)
    for other, cause in (
        ("critic/chat", "different models"),
        ("critic/ppo", "cannot be mixed"),
        ("critic/sentiment-published", "no fast head"),
    ):
        assert cause in refusal("generate", "--ckpt_path", checkpoint, trained(other), "--prompt", "The")


def stock_generate(model, tokenizer, prompts, processor, **options):
    tokenizer.pad_token = tokenizer.eos_token
    inputs = tokenizer(prompts, return_tensors="pt", padding=True, padding_side="left")
    output = model.generate(
        **inputs, logits_processor=[processor], max_new_tokens=8, min_new_tokens=8, pad_token_id=0, **options
    )
    return output[:, -8:].tolist()


@pytest.mark.parametrize("name", ["gpt2", "llama", "mistral"])
@pytest.mark.parametrize("options", [{}, {"use_cache": False}])
def test_the_processor_writes_what_our_own_loop_does(models, name, options):
    module = critic(getattr(models, name), code="", temperature=0)
    model = module.backbone.load()
    processor = module.logits_processor(model, control="law")
    found = [stock_generate(model, module.backbone.tokenizer, PROMPTS, processor, **options) for _ in range(2)]
    assert "model" not in vars(module.backbone)  # no second copy was loaded
    plain, steered = (module.rows(PROMPTS, "law", strength=strength) for strength in (0, 1))
    list(module.write(plain + steered))
    assert found[0] == found[1] == [row.tokens for row in steered] != [row.tokens for row in plain]
    del processor
    gc.collect()
    assert not any(
        part._forward_hooks or part._forward_pre_hooks for part in model.modules() if part is model.base_model
    )


def test_the_processor_follows_beams_as_they_change_places(models):
    module = critic(models.gpt2, candidates=330, centre=False)
    model, tokenizer = module.backbone.load(), module.backbone.tokenizer
    processor, checked = module.logits_processor(model), []

    def compared(ids, scores):
        found = processor(ids, scores)
        for row, row_ids in enumerate(ids):  # each beam again, alone and from its start
            rows = module.rows(PROMPTS[2:])
            (alone,) = scores_along(module, rows, [[*row_ids[len(rows[0].prompt_ids) :], 1]])
            torch.testing.assert_close(
                found[row, 1:].double().log_softmax(0), alone[-1, 1:].log_softmax(0), atol=1e-4, rtol=0
            )
        checked.append(ids.clone())
        return found

    stock_generate(model, tokenizer, PROMPTS[2:], compared, num_beams=3)
    assert any(not torch.equal(before, after[:, :-1]) for before, after in zip(checked, checked[1:], strict=False))  # noqa: RUF007


def test_the_processor_refuses_another_model(models):
    with pytest.raises(UserError, match="another model_type"):
        critic(models.gpt2).logits_processor(critic(models.llama).backbone.load())


@torch.no_grad()
def test_values_are_those_that_decoding_sees_and_keep_the_text(models):
    module, text = critic(models.gpt2, code="{control}:"), " was good é日"
    rows = module.rows(PROMPTS[1:2], "law", max_new_tokens=9)
    seen = []
    with module.critic.register_forward_hook(lambda _, __, reading: seen.append(reading.value[0, -1].sigmoid().item())):
        scores_along(module, rows, [[*module.backbone.tokenizer.encode(text), 1]])
    del seen[:2]  # of the prompt
    pieces = module.values(text, PROMPTS[1], "law")
    assert [piece.text for piece in pieces] == [" was", " good", " ", "é", "日"]
    assert [piece.score for piece in pieces] == pytest.approx([seen[at] for at in (0, 1, 2, 4, 7)])


def test_the_table_ranks_words_by_what_the_critic_adds(models):
    module = critic(models.gpt2, candidates=330)
    encode, keys = module.backbone.tokenizer.encode, torch.zeros(330, 33, dtype=torch.float64)
    keys[encode(" good"), -1], keys[encode(" bad"), -1] = 1, -1  # a token's effect in any context
    module.vocabulary_keys = keys
    words = module.words()
    assert (words[0].text, words[-1].text) == ("good", "bad")
    assert words[0].score > 0 > words[-1].score


def test_explain_from_the_shell(checkpoint, trained):
    found = json.loads(cli("explain", "--ckpt_path", checkpoint, "--top", 3, "--json"))
    assert found["favoured"] == [list(word) for word in lit_ctg.load(checkpoint).words()[:3]]
    assert "' good'" in cli("explain", "--ckpt_path", trained("critic/sentiment-published"), "--text", "It was good")
    assert "favoured" in cli("explain", "--ckpt_path", trained("critic/topic-published"), "--control", "law")
    assert "only a critic" in refusal("explain", "--ckpt_path", trained("critic/ppo"))
