"""Each family gives the text of stock `generate`, or is refused."""

import peft
import pytest
import torch
import transformers as tf

import lit_ctg
from lit_ctg import UserError
from lit_ctg.baselines.untrained import Prompting, WeightedDecoding
from lit_ctg.engine import probing
from lit_ctg.generation.backbone import LocalBackbone
from lit_ctg.generation.prompts import Prompt
from lit_ctg.generation.settings import Settings
from lit_ctg.methods.critic.module import CriticControl
from lit_ctg.models.hardware import Placement
from tests import families, tiny
from tests.helpers import VOWELS, cli, randomised, refusal, tiny_recipe, weights

PROMPTS = ["The", "The film number 3 was good and the hotel was", "The book was"]
PAGED = (
    "qwen3",
    "qwen3_moe",
    "gemma3_text",
    "gemma3n_text",
    "gemma4_text",
    "phi3",
    "deepseek_v3",
    "smollm3",
    "mistral3",
)
REFUSED = ("rwkv", "recurrent_gemma")


def assert_stock(controller, stock, **options):
    rows = controller.rows(PROMPTS, temperature=0, max_new_tokens=8, **{"strength": 0} | options)
    list(controller.write(rows))
    for row in rows:
        ids = torch.tensor([row.prompt_ids])
        output = stock.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=8)
        assert row.tokens == output[0, 1 if stock.config.is_encoder_decoder else ids.shape[1] :].tolist()


@pytest.mark.parametrize("kind", families.FAMILIES)
def test_a_family_trains_and_writes_the_stock_text(kind, models, reviews, tmp_path):
    folder, run = families.save(kind, tmp_path / "backbone"), tmp_path / "run"
    backbone = LocalBackbone(folder)
    config = "baselines/fine-tuned-t5" if backbone.config.is_encoder_decoder else "critic/sentiment"
    small = {"model.backbone": folder, "trainer.max_epochs": 1, "trainer.limit_val_batches": 0}
    command = [
        "fit",
        *tiny_recipe(config, models, reviews, run, **small | ({"data.prompts": 4} if "critic" in config else {})),
    ]
    if kind in REFUSED:
        assert "cannot run as transformers does" in refusal(*command)
        return
    cli(*command)
    controller = lit_ctg.load(run)
    assert_stock(controller, backbone.load())
    assert (probing.batching_of(controller.backbone) == "paged") == (kind in PAGED)
    alone, together = (controller.generate(PROMPTS, temperature=0, batch_size=size) for size in (1, 8))
    assert alone == together


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_next", "deepseek_v3", "mamba"])
def test_ppo_tunes_a_model_with_fused_experts_or_says_why_not(kind, models, reviews, tmp_path):
    folder, run = families.save(kind, tmp_path / "backbone"), tmp_path / "run"
    small = {"model.backbone": folder, "trainer.max_epochs": 1, "data.prompts": 8, "trainer.limit_val_batches": 0}
    command = ["fit", *tiny_recipe("critic/ppo", models, reviews, run, **small | VOWELS)]
    if kind == "mamba":
        assert "Set lora_rank to 0" in refusal(*command)
        command.append("--model.lora_rank=0")
    cli(*command)
    assert_stock(lit_ctg.load(run), tf.AutoModelForCausalLM.from_pretrained(run / "model"), strength=1)
    assert kind == "mamba" or any("lora_B" in name and weight.any() for name, weight in weights(run).items())


def test_a_model_that_we_would_run_wrongly_is_refused_and_a_verdict_is_remembered(tmp_path, monkeypatch):
    monkeypatch.setenv("LIT_CTG_CACHE", str(tmp_path / "cache"))
    folder = families.save("qwen3", tmp_path / "backbone")
    with monkeypatch.context() as patch:
        odd = LocalBackbone(folder)
        usual = odd.model.prepare_inputs_for_generation
        patch.setattr(odd.model, "prepare_inputs_for_generation", lambda ids, **given: usual(ids + 1, **given))
        patch.setattr(odd.model, "_validate_model_kwargs", lambda _: None)
        with pytest.raises(UserError, match="cannot run as transformers does"):
            probing.batching_of(odd)
    assert probing.batching_of(LocalBackbone(folder)) == "paged"
    monkeypatch.delattr(probing, "_probe")
    assert probing.batching_of(LocalBackbone(folder)) == "paged"


@pytest.mark.parametrize(
    "defaults",
    [{"repetition_penalty": 5.0}, {"suppress_tokens": list(range(2, 200))}, {"no_repeat_ngram_size": 1}],
    ids=lambda defaults: next(iter(defaults)),
)
def test_a_models_generation_config_applies_as_in_transformers(defaults, tmp_path):
    folder = families.save("gemma3_text", tmp_path, **defaults)
    controller = Prompting([], folder)
    assert_stock(controller, controller.backbone.load())
    texts = [controller.generate(PROMPTS, temperature=0, strength=0, model_defaults=on) for on in (True, False)]
    assert texts[0] != texts[1]


def test_a_long_text_changes_no_other_ones_rotation(tmp_path, monkeypatch):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [9.0] * 4, "rope_theta": 1e4}
    sizes = families.DENSE | {"original_max_position_embeddings": 13, "rope_parameters": rope}
    monkeypatch.setitem(families.FAMILIES, "phi3", sizes)
    monkeypatch.setitem(globals(), "PROMPTS", ["The", "The film was good. " * 5, "A"])
    controller = Prompting([], families.save("phi3", tmp_path))
    assert_stock(controller, controller.backbone.load())


def test_an_adapters_folder_opens_as_its_merged_model(models, tmp_path):
    torch.manual_seed(0)
    adapter = peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    tuned = peft.get_peft_model(tf.AutoModelForCausalLM.from_pretrained(models.llama), adapter).eval()
    tuned.save_pretrained(tmp_path)
    controller = Prompting([], str(tmp_path))
    assert_stock(controller, tuned)
    assert controller.generate(PROMPTS, strength=0) != Prompting([], models.llama).generate(PROMPTS, strength=0)


def test_a_pad_token_with_no_embedding_is_never_read(tmp_path):
    tokenizer = tiny.byte_level()
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    config = tf.GPT2Config(vocab_size=tokenizer.pad_token_id, n_embd=16, n_layer=1, n_head=2, **families.IDS)
    config.pad_token_id = None
    tf.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    controller = Prompting([], str(tmp_path))
    assert_stock(controller, controller.backbone.load())


def test_no_kernel_is_asked_of_the_hub(models, monkeypatch):
    asked = []
    monkeypatch.setattr(tf.PreTrainedModel, "set_use_kernels", lambda _, use, *__: asked.append(use))
    LocalBackbone(models.llama).load()
    assert asked == [False]


def test_truncation_keeps_the_start_token(models):
    backbone, prompt = LocalBackbone(models.llama), Prompt(0, "the film " * 40)
    (row,) = backbone.rows([prompt], Settings(truncate=True))
    assert row.prompt_ids == [backbone.tokenizer.bos_token_id, *backbone.encode(prompt)[-70:]]


@pytest.mark.parametrize("on_system", ["{{ raise_exception('No system turn') }}", ""], ids=["refused", "dropped"])
def test_a_cue_moves_to_the_users_turn_where_the_template_has_no_system_turn(on_system, tmp_path):
    tokenizer = tiny.byte_level()
    turn = "{% if m.role == 'system' %}" + on_system + "{% else %}<{{ m.role }}>{{ m.content }}{% endif %}"
    tokenizer.chat_template = "{% for m in messages %}" + turn + "{% endfor %}"
    controller = Prompting(["Be glad."], families.save("qwen3", tmp_path, tokenizer))
    (row,) = controller.rows("Hello", chat=True)
    assert tokenizer.decode(row.prompt_ids) == "<user>Be glad.\n\nHello"
    assert controller.backbone.encode_after("Be glad.", row.prompt, row.settings) == row.prompt_ids


def test_a_logits_processor_taps_the_text_layers_and_leaves_its_controller_alone(tmp_path):
    folder = families.save("mistral3", tmp_path)
    critic = randomised(CriticControl(folder, width=8, rank=4)).place("cpu", "float32")
    model = LocalBackbone(folder, placement=Placement(dtype=torch.float64)).load()
    ids = torch.tensor([critic.rows(PROMPTS[1])[0].prompt_ids])
    output = model.generate(ids, do_sample=False, max_new_tokens=8, logits_processor=[critic.logits_processor(model)])
    assert (critic.dtype, critic.placement.dtype) == (torch.float32, torch.float32)
    plain, steered = critic.generate(PROMPTS[1], temperature=0, max_new_tokens=8, strength=[0, 1])
    assert plain.text != steered.text == critic.backbone.tokenizer.decode(output[0, ids.shape[1] :])


# Thinking


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Its template opens, closes or leaves out the thoughts. Its next token is set by a hook, in `scripted`."""
    tokenizer = tiny.byte_level(328)
    tokenizer.add_tokens(["<think>", "</think>"])
    tokenizer.chat_template = (
        tiny.CHAT + "{% if enable_thinking is false %}<think></think>{% elif opened %}<think>{% endif %}"
    )
    return families.save("qwen3", tmp_path_factory.mktemp("thinker"), tokenizer)


def scripted(folder, script):
    """A controller that favours " good", on a model that follows each piece of the script with the next."""
    controller = WeightedDecoding(["good"], folder)
    backbone = controller.backbone
    assert probing.batching_of(backbone) == "paged"
    ids = backbone.tokenizer.encode(">" + script)
    following = torch.zeros(330, dtype=torch.long).index_put((torch.tensor(ids[:-1]),), torch.tensor(ids[1:]))

    def follow(_, args, kwargs, output):
        output.logits[:] = 2.0 * torch.nn.functional.one_hot(
            following[kwargs["input_ids"][:, kwargs["logits_to_keep"]]], 330
        )

    backbone.model.register_forward_hook(follow, with_kwargs=True)
    return lambda **options: controller.generate("Hi", chat=True, temperature=0, max_new_tokens=2, **options)[0]


@pytest.mark.parametrize("template", [{}, {"opened": True}], ids=["opened by the model", "opened by the template"])
def test_thoughts_are_neither_steered_nor_returned_as_the_reply(thinker, template):
    write = scripted(thinker, "<think>XYZ</think>\nQR")
    plain, steered = (write(strength=strength, chat_template_kwargs=template) for strength in (0, 1))
    assert (plain.text, steered.text) == ("QR", " good good")
    assert plain.columns == steered.columns == {"reasoning": "XYZ"}


def test_thinking_can_be_turned_off_cut_short_or_not_begun(thinker):
    write = scripted(thinker, "<think>XYZ</think>QR")
    off = write(strength=0, chat_template_kwargs='{"enable_thinking": false}')
    assert (off.text, off.columns) == ("QR", {})
    short = write(strength=0, max_thinking_tokens=2)
    assert (short.text, short.columns) == ("QR", {"reasoning": "X"})
    direct = scripted(thinker, "QR")(strength=0)
    assert (direct.text, direct.columns) == ("QR", {})
    with pytest.raises(UserError, match="chat_template is none"):
        write(chat_template_kwargs={"chat_template": "{{ 1 }}"})
