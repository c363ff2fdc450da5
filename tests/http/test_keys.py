"""A server with named keys: who gets in, what each team gets, and what it can learn of another."""

import contextlib
import json
import logging
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from mistral_serve.chat.grammar import lark
from mistral_serve.engine.constraints import Grammars
from mistral_serve.entrypoints.http import keys as key_ring
from mistral_serve.entrypoints.http.keys_file import add_key, hash_of, remove_key
from mistral_serve.model.tower import Tower
from testbed import pictures
from tests.http.helpers import (
    CHAT,
    ENDLESS,
    INFER,
    INVOCATIONS,
    SHORT,
    inputs,
    is_idle,
    refusal,
    schema_format,
    send_raw,
    served,
    user,
    wait_until,
)

TEAMS = ("search", 'the "support" desk', "legal")
DASHBOARD = Path(__file__).parents[2] / "examples" / "grafana.json"
ASKING = {
    CHAT: lambda text: {"messages": user(text), "max_tokens": 1},
    "/v1/responses": lambda text: {"input": text, "max_output_tokens": 1},
    "/v1/completions": lambda text: {"prompt": text, "max_tokens": 1},
    INFER: lambda text: inputs(prompt=text, system_prompt="", max_tokens=1),
    INVOCATIONS: lambda text: {"inputs": [{"messages": user(text), "max_tokens": 1}]},
}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@contextlib.contextmanager
def for_teams(llm, folder, **settings):
    file = folder / "keys.json"
    keys = [add_key(file, name) for name in TEAMS]
    with served(llm, keys_file=str(file), **settings) as http:
        http.file, http.keys = file, keys
        yield http


@pytest.fixture(scope="module")
def http(miniature_llm, tmp_path_factory):
    with for_teams(miniature_llm, tmp_path_factory.mktemp("keys"), api_key="sesame", max_in_flight=16) as http:
        yield http


def status(http, key):
    return http.get("/v1/models", headers=bearer(key) if key else {}).status_code


def samples(http, key=None):
    text = http.get("/metrics", headers=bearer(key) if key else {}).raise_for_status().text
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def counted(http, name, owner):
    named = (each for each in samples(http, "sesame") if each.name == f"mistral_serve:{name}")
    return sum(each.value for each in named if each.labels["owner"] == owner)


def test_each_key_and_api_key_open_the_server_and_nothing_in_the_file_does(http):
    assert [status(http, key) for key in (*http.keys, "sesame")] == [200] * 4
    assert [status(http, key) for key in (None, TEAMS[0], hash_of(http.keys[0].encode()))] == [401] * 3


def test_a_running_server_takes_up_a_change(miniature_llm, tmp_path):
    with for_teams(miniature_llm, tmp_path) as http:
        assert status(http, http.keys[0]) == 200
        remove_key(http.file, TEAMS[0])
        new = add_key(http.file, TEAMS[0])

        wait_until(lambda: status(http, new) == 200)

        assert [status(http, key) for key in http.keys] == [401, 200, 200]
    assert key_ring.REREAD_SECONDS < 5


def test_a_file_that_is_spoilt_lets_in_api_key_alone_until_it_is_mended(http, monkeypatch, caplog):
    monkeypatch.setattr(key_ring, "REREAD_SECONDS", 0)
    sound, keys = http.file.read_text(), (None, "wrong", http.keys[0], "sesame")
    for text in ("", "{}", sound[:-9], json.dumps(json.loads(sound) | {"keys": []}), None):
        http.file.unlink() if text is None else http.file.write_text(text)
        assert [status(http, key) for key in keys] == [401, 401, 401, 200]
    http.file.write_text(sound)

    assert [status(http, key) for key in keys] == [401, 401, 200, 200]
    assert caplog.text.count("No named key works") == 4


def test_a_server_whose_only_keys_are_gone_is_closed(miniature_llm, tmp_path):
    with served(miniature_llm, keys_file=str(tmp_path / "gone.json"), behind_gateway=True) as http:
        assert [status(http, key) for key in (None, "any")] == [401, 401]


def test_a_lone_team_fills_the_server_and_others_still_get_in(http, miniature_llm):
    first, *others = http.keys
    with contextlib.ExitStack() as stack:
        connections = [
            stack.enter_context(send_raw(http, CHAT, ENDLESS | {"stream": True}, key=first)) for _ in range(24)
        ]
        assert sorted(int(each.recv(12)[9:]) for each in connections) == [200] * 16 + [429] * 8
        wait_until(lambda: miniature_llm.stats().running == 16)

        for key in (*others, "sesame"):  # each stays, so the next finds the server fuller still
            newcomer = stack.enter_context(send_raw(http, CHAT, ENDLESS | {"stream": True}, key=key))
            assert newcomer.recv(12) == b"HTTP/1.1 200"
        refusal(http.post(CHAT, json=SHORT, headers=bearer(first)), 429)
    wait_until(lambda: is_idle(miniature_llm) and http.llm.free_places == 16)

    assert counted(http, "admission_rejections_total", TEAMS[0]) == 9


def test_a_team_that_fills_the_batch_with_separate_requests_gives_way(miniature_llm, tmp_path, monkeypatch):
    monkeypatch.setattr(miniature_llm._engine._scheduler, "max_batch_size", 2)
    with for_teams(miniature_llm, tmp_path) as http, contextlib.ExitStack() as stack:
        for _ in range(4):
            stack.enter_context(send_raw(http, CHAT, ENDLESS, key=http.keys[0]))
        wait_until(lambda: (miniature_llm.stats().running, miniature_llm.stats().waiting) == (2, 2))

        assert http.post(CHAT, json=SHORT, headers=bearer(http.keys[1])).status_code == 200
        assert miniature_llm.stats().running + miniature_llm.stats().waiting == 4
    wait_until(lambda: is_idle(miniature_llm))


@pytest.mark.parametrize("path", ASKING)
def test_on_every_route_a_key_has_its_own_cache_and_is_named(http, path, caplog):
    caplog.set_level(logging.INFO, "mistral_serve")

    def cached_for(team):
        before = counted(http, "prefix_cache_hits_total", TEAMS[team])
        body = ASKING[path](f"{path} " + "is a secret plan. " * 8)
        http.post(path, json=body, headers={"x-api-key": http.keys[team]}).raise_for_status()
        return counted(http, "prefix_cache_hits_total", TEAMS[team]) - before

    assert [cached_for(team) > 0 for team in (0, 1, 0, 1)] == [False, False, True, True]
    lines = [record for record in caplog.records if getattr(record, "fields", {}).get("path") == path]
    assert [line.fields["owner"] for line in lines] == [*TEAMS[:2]] * 2
    assert ' owner="the \\"support\\" desk" ' in lines[1].getMessage()
    assert not any(key in caplog.text or hash_of(key.encode()) in caplog.text for key in http.keys)


def test_a_salt_divides_a_keys_cache_and_reaches_no_other(http):
    def is_cached(key, salt):
        body = ASKING[CHAT]("Salted and secret. " * 8) | {"cache_salt": salt}
        return (
            http.post(CHAT, json=body, headers=bearer(key)).json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            > 0
        )

    own, other, _ = http.keys

    assert [is_cached(own, salt) for salt in ("", "a", "", "a")] == [False, False, True, True]
    guesses = ("", "a", TEAMS[0], hash_of(own.encode()), hash_of(own.encode()) + "a")
    assert not any(is_cached(key, salt) for key in (other, "sesame") for salt in guesses)


def test_pictures_and_schemas_are_worked_on_again_for_another_key(http, monkeypatch):
    done = []

    def note(owner, name):
        work = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: done.append(name) or work(*arguments))

    for owner, name in ((Tower, "encode"), (Grammars, "compile"), (lark, "enforceable")):
        note(owner, name)
    body = SHORT | {"messages": user(pictures.image_part(pictures.noise(30, 30))), "max_tokens": 1}
    body["response_format"] = schema_format({"enum": ["a secret"]})

    def work_for(key):
        done.clear()
        http.post(CHAT, json=body, headers=bearer(key)).raise_for_status()
        return sorted(done)

    everything = ["compile", "encode", "enforceable"]
    assert [work_for(http.keys[team]) for team in (0, 0, 1)] == [everything, [], everything]


def test_metrics_name_owners_only_to_a_key_and_keep_their_totals_without(http):
    before = counted(http, "prompt_tokens_total", "legal"), counted(http, "generation_tokens_total", "legal")
    usage = http.post(CHAT, json=SHORT, headers=bearer(http.keys[2])).json()["usage"]

    assert counted(http, "prompt_tokens_total", "legal") - before[0] == usage["prompt_tokens"]
    assert counted(http, "generation_tokens_total", "legal") - before[1] == usage["completion_tokens"]
    total = sum(counted(http, "generation_tokens_total", name) for name in (*TEAMS, "api_key"))
    for key in (None, "wrong"):
        public = samples(http, key)
        assert not any("owner" in each.labels or "legal" in each.labels.values() for each in public)
        assert [each.value for each in public if each.name == "mistral_serve:generation_tokens_total"] == [total]


def test_each_metric_and_label_in_the_dashboard_exists(miniature_llm, tmp_path):
    with for_teams(miniature_llm, tmp_path, max_in_flight=1) as http:
        http.headers.update(bearer(http.keys[0]))
        with send_raw(http, CHAT, ENDLESS, key=http.keys[0]):
            wait_until(lambda: miniature_llm.stats().running)
            refusal(http.post(CHAT, json=SHORT), 429)
        wait_until(lambda: http.llm.free_places)
        http.post(CHAT, json=SHORT).raise_for_status()
        labels = {sample.name: sample.labels.keys() for sample in samples(http)}
    dashboard = json.loads(DASHBOARD.read_bytes())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    queries += [variable["query"] for variable in dashboard["templating"]["list"] if variable["type"] == "query"]

    assert len(queries) > 12
    for query in queries:
        metrics = re.findall(r"[\w:]+(?=\{)|(?<=label_values\()[\w:]+", query)
        used = {"".join(groups) for groups in re.findall(r"by \((\w+)\)|(\w+)=~|, (\w+)\)$", query)}
        assert metrics, query
        assert all(name in labels and used <= labels[name] for name in metrics), query
