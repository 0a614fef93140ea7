"""Tiny models with random weights, in the real architectures and file formats."""

import random

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

WORDS = {
    "positive": ["good", "great", "lovely", "fine"],
    "negative": ["bad", "awful", "dull", "poor"],
}
THINGS = ["film", "hotel", "book", "meal", "phone", "song", "trip", "game"]
END = "<|end|>"
CHAT = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}<assistant>"
LLAMA = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 96,
    "initializer_range": 0.3,
}


def reviews(count):
    draw = random.Random(0).choice
    rows = []
    for number in range(count):
        label = list(WORDS)[number % 2]
        words = WORDS[label]
        text = f"The {draw(THINGS)} number {number} was {draw(words)} and the {draw(THINGS)} was {draw(words)} too."
        rows.append({"text": text, "label": label})
    return rows


def pairs(count):
    """They serve as prompts with texts, and as paraphrases."""
    rows = reviews(count)
    return [
        {"source": row["text"].partition(" and")[0] + ".", "target": row["text"], "label": row["label"]} for row in rows
    ]


def byte_level(vocabulary=330):
    """GPT-2's kind."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    trainer = trainers.BpeTrainer(
        vocab_size=vocabulary, special_tokens=[END], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([row["text"] for row in reviews(50)], trainer)
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, bos_token=END)


def byte_fallback():
    """Llama 2's kind: it adds a start token and drops a leading space."""
    pieces = [END, "<s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyzT."]
    tokenizer = Tokenizer(models.BPE({piece: at for at, piece in enumerate(pieces)}, [], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token=END, bos_token="<s>", chat_template=CHAT)


def word_piece():
    tokenizer = byte_level()
    tokenizer.add_special_tokens({"cls_token": "[CLS]", "sep_token": "[SEP]", "pad_token": "[PAD]"})
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", tokenizer.cls_token_id), ("[SEP]", tokenizer.sep_token_id)],
    )
    return tokenizer


def roberta_kind(vocabulary):
    """Other ids than the backbone's, and offsets that leave out a token's leading space."""
    tokenizer = byte_level(vocabulary)
    names = {"cls_token": "<s>", "sep_token": "</s>", "pad_token": "<pad>", "mask_token": "<mask>"}
    tokenizer.add_special_tokens(names)
    ends = ("</s>", tokenizer.sep_token_id), ("<s>", tokenizer.cls_token_id)
    tokenizer.backend_tokenizer.post_processor = processors.RobertaProcessing(*ends, add_prefix_space=False)
    tokenizer.model_max_length = 100
    return tokenizer


def build(folder):
    """Save every model, and return their folders by name."""
    saved = {}

    def save(name, tokenizer, model_class, **config):
        torch.manual_seed(len(saved))
        ids = {"eos_token_id": 0, "bos_token_id": tokenizer.bos_token_id, "pad_token_id": tokenizer.pad_token_id}
        model = model_class(model_class.config_class(vocab_size=len(tokenizer), **ids | config))
        saved[name] = str(folder / name)
        model.save_pretrained(saved[name])
        tokenizer.save_pretrained(saved[name])

    gpt2 = {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 96, "initializer_range": 0.3}
    save("gpt2", byte_level(), tf.GPT2LMHeadModel, **gpt2)
    save("other_gpt2", byte_level(), tf.GPT2LMHeadModel, **gpt2)
    save("llama", byte_fallback(), tf.LlamaForCausalLM, **LLAMA)
    save("mistral", byte_level(), tf.MistralForCausalLM, **LLAMA, sliding_window=5)
    # Sliding and full layers in turn, and logits that are capped after the output layer.
    save(
        "gemma2", byte_level(), tf.Gemma2ForCausalLM, **LLAMA, head_dim=8, sliding_window=5, final_logit_softcapping=3.0
    )
    save("bloom", byte_level(), tf.BloomForCausalLM, hidden_size=32, n_layer=2, n_head=4, initializer_range=0.3)
    t5 = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4, "initializer_factor": 3.0}
    save("t5", byte_level(), tf.T5ForConditionalGeneration, **t5, decoder_start_token_id=1, pad_token_id=1)
    bert = {key: value for key, value in LLAMA.items() if key != "num_key_value_heads"} | {
        "max_position_embeddings": 64
    }
    labels = {
        "sentiment": ["NEGATIVE", "POSITIVE"],
        "stars": ["1 star", "2 stars", "3 stars", "4 stars", "5 stars"],
        "entailment": ["contradiction", "neutral", "entailment"],
    }
    for name, names in labels.items():
        save(
            name,
            word_piece(),
            tf.BertForSequenceClassification,
            **bert,
            id2label=dict(enumerate(names)),
            label2id={x: at for at, x in enumerate(names)},
        )
    toxic = {"id2label": {0: "toxic", 1: "insult"}, "problem_type": "multi_label_classification"}
    save("toxicity", word_piece(), tf.BertForSequenceClassification, **bert, **toxic)
    save("encoder", word_piece(), tf.BertModel, **bert)
    save("roberta", roberta_kind(345), tf.RobertaForMaskedLM, **bert | {"max_position_embeddings": 460})
    return saved
