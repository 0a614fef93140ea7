import json

import pytest

from lit_ctg.evaluation.options import Evaluation
from lit_ctg.evaluation.preference import Preference
from lit_ctg.files import cache_folder, digest, write_text
from tests import providers
from tests.helpers import cli, refusal, write_rows


@pytest.fixture
def server():
    """`decide(pair)` gives the judge's words, or the status of an error that quotes the key."""

    def answer(body):
        said = state.decide(json.loads(body["messages"][-1]["content"]))
        key = state.seen[-1].headers["authorization"]
        return providers.rejection(key, said) if isinstance(said, int) else state.provider(body, said)

    with providers.serving() as state:
        state.answer, state.provider = answer, providers.ollama
        yield state


@pytest.fixture
def command(server, tmp_path):
    texts = {"plain": ["aa", "bb", "cc", "dd"], "ours": ["longer", 'a "longer" one', "c", "same"[:2]]}
    files = [
        write_rows(tmp_path / f"{name}.jsonl", [{"prompt": f"p{at}", "text": text} for at, text in enumerate(rows)])
        for name, rows in texts.items()
    ]
    judge = ["--judge_url", server.url, "--judge_model", tmp_path.name]
    return ["evaluate", "--input", *files, "--metrics", "preference", *judge, "--output", tmp_path / "report"]


def preference(tmp_path):
    return json.loads((tmp_path / "report" / "metrics.json").read_text())["ours"]["preference"]["value"]


def longer(pair):
    return "tie" if len(pair["A"]) == len(pair["B"]) else "**A**" if len(pair["A"]) > len(pair["B"]) else "B."


@pytest.mark.parametrize(("decide", "expected"), [(longer, 2.5 / 4), (lambda pair: "A", 0.5)])
def test_both_orders_are_asked(command, server, tmp_path, decide, expected):
    server.decide = decide
    cli(*command)
    assert (preference(tmp_path), len(server.seen)) == (expected, 8)


def test_a_failed_verdict_is_counted_and_a_rerun_asks_only_for_it(command, server, tmp_path):
    server.decide = lambda pair: {"c": 400, "sa": "A fine question, that."}.get(pair["A"]) or longer(pair)
    cli(*command)
    details = json.loads((tmp_path / "report" / "details.json").read_text())
    assert (preference(tmp_path), details["systems"]["ours"]["unscored"]) == (1, {"preference": 2})
    server.decide = longer
    cli(*command)
    assert (preference(tmp_path), len(server.seen)) == (2.5 / 4, 10)


def test_only_the_named_key_is_sent_and_it_is_never_shown(command, server, tmp_path, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID", "OPENAI_ADMIN_KEY"):
        monkeypatch.setenv(name, "private")
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", "X-Gateway: private")
    monkeypatch.setenv("JUDGE_KEY", "secret")
    server.decide = lambda pair: 401
    assert "401" in refusal(*command)
    assert "secret" not in refusal(*command, "--judge_key_variable", "JUDGE_KEY")
    server.decide = longer
    cli(*command, "--judge_key_variable", "JUDGE_KEY")
    assert server.seen[-1].headers["authorization"] == "Bearer secret"
    assert not any("private" in str(request.headers) for request in server.seen)
    assert not any("secret" in path.read_text() for path in (tmp_path / "report").iterdir())


def judge_at(server, tmp_path, **options):
    return Preference(Evaluation(judge_url=server.url, judge_model=tmp_path.name, **options))


@pytest.mark.parametrize("provider", providers.PROVIDERS)
def test_every_provider_gives_verdicts(server, tmp_path, provider):
    server.decide, server.provider = longer, provider
    assert judge_at(server, tmp_path).measure([("p", "longer", "a"), ("p", "a", "longer")]) == [1, 0]
    assert {request.body.get("temperature") for request in server.seen} == {
        0,
        None if provider is providers.gpt5 else 0,
    }


def test_the_users_fields_are_sent_and_outrank_the_judges_temperature(command, server):
    server.decide, server.provider = longer, providers.claude
    cli(*command, "--judge_extra", '{"top_p": 0.5}')
    assert sum(request.body.keys() == {"model", "messages", "top_p"} for request in server.seen) == 8
    server.provider = providers.gpt5
    assert "rejects temperature" in refusal(*command, "--judge_extra", '{"temperature": 0}')


def test_verdicts_that_an_earlier_release_cached_are_still_used(server, tmp_path):
    server.decide, judge = lambda _: "A", judge_at(server, tmp_path)
    settings = {"model": tmp_path.name, "url": server.url, "instruction": judge.instruction}
    write_text(cache_folder() / "verdicts" / digest(settings, '{"prompt": "p", "A": "a", "B": "b"}'), "0.0")
    assert (judge.measure([("p", "a", "b")]), len(server.seen)) == ([0], 1)
