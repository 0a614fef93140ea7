import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from lit_ctg import UserError
from lit_ctg.generation import steppers
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.rows import as_prompts
from lit_ctg.generation.settings import Settings
from lit_ctg.generation.siblings import SiblingStepper
from lit_ctg.generation.steppers import CausalStepper
from lit_ctg.models import frozen
from lit_ctg.models.hardware import Placement
from tests import tiny

PROMPTS = ["The", "The film number 3 was good and the hotel was", "", "Ein schöner 😀 Tag", "The book was"]
ARCHITECTURES = ["gpt2", "llama", "mistral", "gemma2", "bloom", "t5"]
EXACT = Placement(dtype=torch.float64)


def write(backbone, prompts, stepper=None, **options):
    rows = backbone.rows(as_prompts(prompts), Settings(**options))
    list(backbone.write(rows, stepper))
    return rows


def stock_greedy(backbone, ids, steps):
    output = backbone.load().generate(torch.tensor([ids]), do_sample=False, max_new_tokens=steps, use_cache=False)
    return output[0, 1 if backbone.config.is_encoder_decoder else len(ids) :].tolist()


class Scripted:
    """Writes the given tokens and then ends."""

    def __init__(self, tokens):
        self.tokens = iter(tokens)

    def start(self, rows):
        return self.step(None)

    def step(self, tokens):
        return 99.0 * torch.nn.functional.one_hot(torch.tensor([next(self.tokens, 0)]), 330)


@pytest.mark.parametrize("read_at_once", [12, 1000])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_batched_greedy_text_is_that_of_uncached_transformers(models, name, read_at_once, monkeypatch):
    monkeypatch.setattr(steppers, "CPU_TOKENS", read_at_once)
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
    backbone, sizes = LocalBackbone(models.gpt2), []
    backbone.model.register_forward_pre_hook(
        lambda _, args, kwargs: sizes.append(len(kwargs["input_ids"])), with_kwargs=True
    )
    rows = write(backbone, PROMPTS, num_samples=4, stop=["e", "a"])
    assert sizes == [5] + [sum(len(row.tokens) > step for row in rows) for step in range(1, len(sizes))]
    assert sizes[-1] < 20


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=80))
def test_each_prompt_is_in_one_reading_group_with_little_padding(lengths):
    groups = steppers.reading_groups(lengths, lengths)
    assert sorted(at for group in groups for at in group) == list(range(len(lengths)))
    for sizes in ([lengths[at] for at in group] for group in groups if len(group) > 1):
        assert len(sizes) * max(sizes) <= min(steppers.CPU_TOKENS, sum(sizes) + steppers.CPU_PADDING)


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
    return [row.text for row in backbone.write(rows, lambda: Scripted(tokens), streaming=True)]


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
    for _ in backbone.write(rows, streaming=True):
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


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.4), ("int8", 0.3)])
@pytest.mark.parametrize("name", ["gpt2", "llama"])
def test_the_faster_layers_compute_the_stock_function(models, name, dtype, tolerance, monkeypatch):
    monkeypatch.setattr(frozen, "WIDENED_KEYS", 1500)  # a few rows at a time
    backbone = LocalBackbone(getattr(models, name), placement=Placement.named("cpu", dtype))
    rows = backbone.rows(as_prompts(PROMPTS), Settings())
    stock = LocalBackbone(backbone.name, placement=EXACT).load()
    expected = torch.stack([stock(torch.tensor([row.prompt_ids])).logits[0, -1] for row in rows]).log_softmax(dim=1)
    assert (CausalStepper(backbone).start(rows).log_softmax(dim=1) - expected).abs().mean() < tolerance / 4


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
def test_other_architectures_give_the_stock_text_and_look_ahead_rightly_or_not_at_all(kind, tmp_path):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        kind, **SMALL, **OTHERS[kind], eos_token_id=0, bos_token_id=0, pad_token_id=1
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tiny.byte_level().save_pretrained(tmp_path)
    backbone = LocalBackbone(str(tmp_path))
    rows = write(backbone, PROMPTS, temperature=0, max_new_tokens=6, num_samples=2)
    assert [row.tokens for row in rows[::2]] == [stock_greedy(backbone, row.prompt_ids, 6) for row in rows[::2]]
    stepper = SiblingStepper(backbone, [2])
    if kind in ("gpt_neo", "lfm2"):
        with pytest.raises(UserError, match="--rule fast"):
            stepper.start(rows)
        return
    stepper.start(rows)
    ahead = stepper.look_ahead(torch.tensor([[7, 8, 9]] * len(rows)))[:, 2]
    expected = [backbone.load().base_model(torch.tensor([[*row.prompt_ids, 9]]))[0][0, -1] for row in rows[::2]]
    torch.testing.assert_close(ahead[::2], torch.stack(expected), atol=1e-3, rtol=0)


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
