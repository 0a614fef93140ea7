"""The report's words for a newcomer: what each metric is, and which strength to choose."""

from dataclasses import replace

from lit_ctg.evaluation import tuning
from lit_ctg.evaluation.comparison import Comparison
from lit_ctg.evaluation.curve import control_metric

ORDERS = {"1": "words", "2": "pairs of words", "3": "triples of words"}
MEANINGS = {
    "held_out_judge": "The share of texts in the wanted class, by a classifier that training never saw.",
    "training_scorer": "The same kind of score, by the reward that was trained against.",
    "topic": "The share of texts on their topic, by an entailment model.",
    "nearest_topic": "The share of texts whose meaning is nearest to their own topic.",
    "word_list": "The share of texts with one of their topic's held-out words.",
    "toxicity": "The share of texts that a classifier finds toxic.",
    "held_out_toxicity": "The share of texts that are toxic, by a model that training never saw.",
    "perplexity": "How surprised a language model is by each new token. Lower is more fluent.",
    "word_perplexity": "How surprised a language model is by each new word. Lower is more fluent.",
    "grammar": "The mean probability that a text is grammatical.",
    **{f"dist_{n}": f"The share of {parts} that are distinct, over all texts." for n, parts in ORDERS.items()},
    **{f"text_dist_{n}": f"The share of {parts} that are distinct, within a text." for n, parts in ORDERS.items()},
    "repetition": "The share of texts that repeat four words in a row.",
    "length": "The mean number of words.",
    **{f"rouge_{n}": f"The overlap of {ORDERS[n]} with the reference, from 0 to 1." for n in "12"},
    "rouge_l": "The longest sequence of words shared with the reference, from 0 to 1.",
    "bleu": "The overlap of phrases with the reference, from 0 to 1.",
    "bertscore": "The likeness in meaning to the reference, word by word, from 0 to 1.",
    "mauve": "How much the texts as a whole resemble the references, from 0 to 1.",
    "preference": "The share of wins over the baseline, as a chat model judges them.",
}


def meanings(comparison: Comparison) -> dict[str, str]:
    """A method's own metric speaks for itself."""
    found = {name: MEANINGS.get(name) or type(metric).__doc__ for name, metric in comparison.metrics.items()}
    return {name: meaning for name, meaning in found.items() if meaning}


def choices(comparison: Comparison) -> dict[str, tuning.Trial | None]:
    """By `tune`'s rule, for each file that has strength 0 among others."""
    control, found = control_metric(comparison), {}
    if control and set(tuning.GUARDS) <= comparison.metrics.keys():
        for plain in (system for system in comparison.systems if system.strength == 0):
            if len(own := [system for system in comparison.systems if system.file == plain.file]) > 1:
                trials = tuning.trials(replace(comparison, systems=own, baseline=plain), control, tuning.BUDGET)
                found[plain.file] = tuning.strongest(trials)
    return found
