import math

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import lit_ctg
from lit_ctg import UserError
from lit_ctg.engine import attention, local, pages, probing, runner
from lit_ctg.engine.requests import Output, Request
from lit_ctg.engine.scheduler import Scheduler, Task, run
from lit_ctg.engine.steering import Steering
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.generator import generate_rows
from lit_ctg.generation.prompts import as_prompts
from lit_ctg.generation.settings import Settings
from lit_ctg.models import frozen
from lit_ctg.models.hardware import Placement
from tests import tiny
from tests.helpers import randomised

PROMPTS = ["The", "The film number 3 was good and the hotel was", "", "Ein schöner 😀 Tag", "The book was"]
ARCHITECTURES = ["gpt2", "llama", "mistral", "gemma2", "bloom", "t5"]
EXACT = Placement(dtype=torch.float64)


def write(backbone, prompts, **options):
    rows = backbone.rows(as_prompts(prompts), Settings(**options))
    generate_rows(rows)
    return rows


def stock_greedy(backbone, ids, steps):
    output = backbone.load().generate(torch.tensor([ids]), do_sample=False, max_new_tokens=steps, use_cache=False)
    return output[0, 1 if backbone.config.is_encoder_decoder else len(ids) :].tolist()


class Scripted:
    """Writes the given tokens and then ends."""

    def __init__(self, tokens):
        self.tokens = iter(tokens)

    def start(self, *_):
        return self.step()

    def step(self, *_):
        return Output(99.0 * torch.nn.functional.one_hot(torch.tensor([next(self.tokens, 0)]), 330), {})


def streamed(rows):
    return run((Task([row], (each for each in [[row]])) for row in rows), 64)


def passes_of(backbone):
    """How many tokens each forward pass reads, from now on."""
    sizes = []
    backbone.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel()))
    return sizes


def request(backbone, ids, tokens=4, **options):
    return Request(backbone, list(ids), Settings(temperature=0, max_new_tokens=tokens, logit_bias={0: -100}), **options)


def finish(engine):
    while engine.running or engine.waiting:
        engine.step()


@pytest.mark.parametrize("few_queries", [0, 1000])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_batched_greedy_text_is_that_of_uncached_transformers(models, name, few_queries, monkeypatch):
    monkeypatch.setattr(attention, "FEW_QUERIES", few_queries)
    monkeypatch.setattr(attention, "MOST_QUERIES", 5)
    backbone = LocalBackbone(getattr(models, name), placement=EXACT)
    rows = write(backbone, PROMPTS, temperature=0, max_new_tokens=12)
    assert [row.tokens for row in rows] == [stock_greedy(backbone, row.prompt_ids, 12) for row in rows]
    assert len({tuple(row.tokens) for row in rows}) > 1


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_text_is_the_same_alone_or_among_rows_that_stop_at_other_steps(models, name):
    backbone = LocalBackbone(getattr(models, name), placement=EXACT)
    options = {"max_new_tokens": 20, "num_samples": 3, "temperature": 3, "stop": list("aeiou123")}
    together, alone = write(backbone, PROMPTS, **options), write(backbone, PROMPTS, batch_size=1, **options)
    assert [row.tokens for row in together] == [row.tokens for row in alone]
    assert len({len(row.tokens) for row in together}) > 3


def test_finished_rows_leave_the_batch_and_samples_share_their_prompt(models):
    backbone = LocalBackbone(models.gpt2)
    sizes, rows = passes_of(backbone), write(backbone, ["The film was", "A book"], num_samples=8, stop=["e", "a"])
    assert sizes[0] == len(rows[0].prompt_ids) + len(rows[-1].prompt_ids)
    assert sizes[1:] == [sum(len(row.tokens) > step for row in rows) for step in range(1, len(sizes))]
    assert sizes[-1] < 16


def test_a_waiting_row_takes_a_finished_ones_place_at_the_next_step(models):
    backbone = LocalBackbone(models.gpt2)
    engine, sizes = local.Engine(backbone, batch_size=2), passes_of(backbone)
    for first, tokens in ((5, 2), (6, 5), (7, 2)):
        engine.submit(request(backbone, [first] * 3, tokens))
    finish(engine)
    assert sizes == [3 + 3, 2, 1 + 3, 2, 1]


def test_a_long_prompt_is_read_in_pieces_while_others_keep_moving(models):
    backbone = LocalBackbone(models.gpt2, placement=EXACT)
    engine, sizes = local.Engine(backbone, 8, runner.Pace(30, 30, 0)), passes_of(backbone)
    engine.submit(running := request(backbone, [3], 9))
    engine.step()
    engine.submit(long := request(backbone, range(10, 90)))
    assert engine.step() == [running]
    engine.submit(short := request(backbone, [4, 5]))
    assert engine.step() == [running, short]
    finish(engine)
    assert sizes[:5] == [1, 1 + 30, 1 + 2, 2 + 30, 2 + 20]
    assert long.tokens == stock_greedy(backbone, long.prompt_ids, 4)


def test_a_shared_prefix_is_read_once(models):
    backbone = LocalBackbone(models.llama)
    engine, sizes, system = local.Engine(backbone, 8), passes_of(backbone), range(10, 80)
    for wave in ((1, 2, 3), (4,)):
        for last in wave:
            engine.submit(request(backbone, [*system, last, last], 1))
        finish(engine)
    assert sizes == [70 + 3 * 2, 2]


@pytest.fixture(scope="module")
def windowed(models):
    backbone = LocalBackbone(models.mistral, placement=EXACT)
    return backbone, backbone.load()


@given(
    st.lists(
        st.tuples(
            st.integers(0, 70),
            st.lists(st.integers(5, 6), min_size=1, max_size=3),
            st.integers(0, 3),
            st.integers(1, 9),
        ),
        min_size=1,
        max_size=8,
    ),
    st.integers(1, 80),
    st.integers(1, 4),
)
@torch.no_grad()
def test_any_schedule_of_joining_sharing_and_aborting_gives_the_stock_tokens(windowed, arrivals, budget, batch_size):
    (backbone, stock), requests = windowed, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pages, "SPARE", 2)  # so that pages are forgotten
        engine = local.Engine(backbone, batch_size, runner.Pace(budget, budget, 0))
        for shared, own, pause, tokens in arrivals:
            requests.append(request(backbone, [*range(10, 10 + shared), *own], tokens))
            engine.submit(requests[-1])
            for _ in range(pause):
                engine.step()
            if tokens == 9:
                engine.abort(requests[len(requests) // 2])
        finish(engine)
    assert not any(engine.runner.pages.users.values())
    for each in requests:
        logits = stock(torch.tensor([each.prompt_ids + each.tokens])).logits[0, len(each.prompt_ids) - 1 : -1]
        assert each.tokens == (logits[:, 1:].argmax(dim=1) + 1).tolist()


def test_requests_wait_for_memory_and_one_that_exceeds_it_runs_alone(models, monkeypatch):
    backbone = LocalBackbone(models.gpt2)
    monkeypatch.setattr(local, "free_memory", lambda _: 25 * backbone.bytes_per_token / local.CACHE_SHARE)
    engine = local.Engine(backbone, 8)
    for size in (9, 9, 9, 40):
        engine.submit(request(backbone, [size] * size, 1))
    assert [len(engine.step()) for _ in range(3)] == [2, 1, 1]


def test_a_row_that_fails_spoils_no_later_one(models):
    backbone = LocalBackbone(models.llama, placement=EXACT)
    backbone.model.get_input_embeddings().weight[9] = math.nan
    engine = local.Engine(backbone, 1)
    engine.submit(failing := request(backbone, [5, 5, 5, 9]))
    engine.submit(later := request(backbone, [5, 6]))
    finish(engine)
    assert (failing.finish_reason, later.tokens) == ("error", stock_greedy(backbone, [5, 6], 4))


@pytest.mark.parametrize(
    "config", ["critic/topic", "scope/sentiment", "gspt_cvae/arxiv", "baselines/pseudo-attention", "baselines/gedi"]
)
def test_rows_that_join_at_any_step_get_the_text_that_they_get_alone(trained, config):
    module = randomised(lit_ctg.load(trained(config)))
    options = {"control": "law" if module.takes_control else None, "max_new_tokens": 10, "strength": [0, 0.5, 1]}
    scheduler, rows = Scheduler(64, runner.Pace(5, 5, 0)), []
    for prompt in PROMPTS[:3]:
        rows += (own := module.rows(prompt, **options))
        for task in module.tasks(own):
            scheduler.start(task)
            scheduler.step()
    while scheduler.tasks:
        scheduler.step()
    assert [row.result() for row in rows] == [
        result for prompt in PROMPTS[:3] for result in module.generate(prompt, batch_size=1, **options)
    ]


def test_a_stray_byte_spoils_no_character_before_it(spelling):
    prompt = spelling.tokenizer.encode("The")
    wide, rest = (spelling.tokenizer.encode(f"The{text}")[len(prompt) :] for text in ("東", " was"))
    (row,) = spelling.rows(as_prompts(["The"]), Settings(temperature=0))
    row.batch = lambda: Scripted([*wide, wide[-1], *rest, *rest])
    generate_rows([row])
    assert row.text == "東\ufffd was was"


def test_the_cache_grows_past_its_first_allocation(models):
    backbone = LocalBackbone(models.bloom, placement=EXACT)
    (row,) = write(backbone, ["The"], temperature=0, max_new_tokens=270)
    assert len(row.tokens) == 270
    assert row.tokens == stock_greedy(backbone, row.prompt_ids, 270)


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def spelling(request, models):
    """A backbone of each kind of tokenizer."""
    return LocalBackbone(getattr(models, request.param))


def scripted(backbone, text, cut=None, opening="The 東", **options):
    """The row's text after each step."""
    prompt = backbone.tokenizer.encode(opening)
    tokens = backbone.tokenizer.encode(opening + text)[len(prompt) :][:cut]
    rows = backbone.rows(as_prompts([opening]), Settings(temperature=0, max_new_tokens=76, **options))
    rows[0].batch = lambda: Scripted(tokens)
    return [row.text for row in streamed(rows)]


@given(st.text("ab é😀東京👩‍💻\n", max_size=12), st.text("x é😀", max_size=3))
def test_streamed_text_only_grows_and_comes_out_whole(spelling, text, middle):
    shown = scripted(spelling, text, opening=f"The{middle}東")
    assert shown[-1] == text
    assert all(text.startswith(part) for part in shown)


def test_a_character_cut_off_by_the_limit_is_left_out(spelling):
    assert scripted(spelling, " a😀😀", cut=-1)[-1] == " a😀"


@given(st.text("ab ", max_size=14), st.text("ab ", min_size=1, max_size=3))
def test_no_part_of_a_stop_string_is_ever_shown(spelling, text, stop):
    shown = scripted(spelling, text, stop=stop)
    assert shown[-1] == text.partition(stop)[0]
    assert all(shown[-1].startswith(part) for part in shown)


def test_a_cancelled_row_stops_and_the_others_go_on(models):
    backbone = LocalBackbone(models.gpt2, placement=EXACT)
    options = {"min_new_tokens": 25}
    rows = backbone.rows(as_prompts(PROMPTS), Settings(**options))
    for _ in streamed(rows):
        assert torch.is_grad_enabled()
        rows[1].cancel()
    whole = write(backbone, PROMPTS, **options)
    assert [row.tokens == other.tokens for row, other in zip(rows, whole, strict=True)] == [
        True,
        False,
        True,
        True,
        True,
    ]
    assert rows[1].finish_reason == "cancelled"


def test_an_overlong_prompt_is_refused_by_row_before_the_model_loads(models):
    backbone = LocalBackbone(models.gpt2)
    prompts = as_prompts(["The", "The film " * 60])
    with pytest.raises(UserError, match=r"Row 2 .* 25 new ones exceed .* 96 tokens.*--truncate"):
        backbone.rows(prompts, Settings())
    assert "model" not in vars(backbone)
    cut = backbone.rows(prompts, Settings(truncate=True))[1].prompt_ids
    assert cut == backbone.encode(prompts[1])[-71:]
    with pytest.raises(UserError, match="Lower --max_new_tokens"):
        backbone.rows(prompts, Settings(truncate=True, max_new_tokens=96))


def test_messages_go_through_the_chat_template(models):
    backbone = LocalBackbone(models.llama)
    turns = [{"role": "system", "content": "be kind"}, {"role": "user", "content": "hi"}]
    texts = [backbone.tokenizer.decode(row.prompt_ids) for row in write(backbone, [turns, "hi"], chat=True)]
    assert texts == ["<system>be kind\n<user>hi\n<assistant>", "<user>hi\n<assistant>"]
    with pytest.raises(UserError, match="no chat template"):
        write(LocalBackbone(models.gpt2), [turns])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.4)])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_faster_layers_compute_the_stock_function(models, name, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(frozen, "WIDENED_KEYS", 1500)  # a few rows at a time
    backbone = LocalBackbone(getattr(models, name), placement=Placement.named("cpu", dtype))
    rows = backbone.rows(as_prompts(PROMPTS), Settings())
    stock = LocalBackbone(backbone.name, placement=EXACT).load()
    expected = torch.stack([stock(torch.tensor([row.prompt_ids])).logits[0, -1] for row in rows]).log_softmax(dim=1)
    for batching in ("paged", "padded"):
        own = probing.runner_for(backbone, batching)
        for row in rows:
            own.add(row)
        with torch.no_grad():
            reading = own.run(runner.AT_ONCE)
        found = reading.logits[[reading.requests.index(row) for row in rows]]
        assert (found.log_softmax(dim=1) - expected).abs().mean() < tolerance / 4


@pytest.mark.download
def test_smollm2_answers_in_its_chat_template_as_transformers_does():
    backbone = LocalBackbone("HuggingFaceTB/SmolLM2-135M-Instruct")
    turns = [{"role": "user", "content": "What is the capital of France?"}]
    rows = write(backbone, [turns, "Il était une fois"], temperature=0, max_new_tokens=10)
    assert "Paris" in rows[0].text
    assert [row.tokens for row in rows] == [stock_greedy(backbone, row.prompt_ids, 10) for row in rows]


SMALL = {
    "vocab_size": 330,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
}
OTHERS = {
    "gpt_neox": {"intermediate_size": 48},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16, "init_std": 0.3},
    "qwen3": {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8},
    "phi": {"intermediate_size": 48},
    "falcon": {},
    "mixtral": {"intermediate_size": 48, "num_key_value_heads": 2, "num_local_experts": 2},
    "lfm2": {"intermediate_size": 48, "num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
}


@pytest.mark.parametrize("kind", OTHERS)
def test_other_architectures_give_the_stock_text_and_look_ahead_rightly(kind, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SMALL, **OTHERS[kind], eos_token_id=0, bos_token_id=0, pad_token_id=1
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.byte_level().save_pretrained(tmp_path)
    backbone = LocalBackbone(str(tmp_path))
    rows = write(backbone, PROMPTS, temperature=0, max_new_tokens=6, num_samples=2)
    assert [row.tokens for row in rows[::2]] == [stock_greedy(backbone, row.prompt_ids, 6) for row in rows[::2]]
    steering, rows, found = (
        Steering(),
        backbone.rows(as_prompts(PROMPTS), Settings(max_new_tokens=1, num_samples=2)),
        {},
    )

    def admit(admission):
        found["prompts"] = admission.prompts

    def apply(logits, step):
        found["ahead"] = step.look_ahead(torch.tensor([[7, 8, 9]] * len(logits)))[:, 2]
        return logits

    steering.layers, steering.admit, steering.apply = [2], admit, apply
    for row in rows:
        row.steering = steering
    generate_rows(rows)
    expected = [backbone.load().base_model(torch.tensor([[*ids, 9]]))[0][0, -1] for ids in found["prompts"]]
    torch.testing.assert_close(found["ahead"], torch.stack(expected), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("t5", {"d_kv": 8, "d_ff": 48, "num_decoder_layers": 3, "initializer_factor": 3.0}),
        ("bart", {"decoder_layers": 3, "decoder_attention_heads": 4, "init_std": 0.3, "forced_eos_token_id": None}),
    ],
)
def test_an_encoder_decoder_whose_decoder_is_deeper_gives_the_stock_text(kind, sizes, tmp_path):
    torch.manual_seed(0)
    ids = {"eos_token_id": 0, "pad_token_id": 1, "decoder_start_token_id": 1}
    config = transformers.AutoConfig.for_model(kind, **SMALL, **sizes, **ids)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(tmp_path)
    tiny.byte_level().save_pretrained(tmp_path)
    backbone = LocalBackbone(str(tmp_path), placement=EXACT)
    rows = write(backbone, PROMPTS, temperature=0, max_new_tokens=6)
    assert [row.tokens for row in rows] == [stock_greedy(backbone, row.prompt_ids, 6) for row in rows]


def test_an_encoder_is_refused_as_a_backbone(models, tmp_path):
    config = transformers.AutoConfig.from_pretrained(models.encoder)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path)
    tiny.word_piece().save_pretrained(tmp_path)
    with pytest.raises(UserError, match="is an encoder"):
        write(LocalBackbone(str(tmp_path)), ["The"])
