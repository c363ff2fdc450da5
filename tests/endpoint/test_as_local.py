"""Through our server and through the Inferless app, a command gives what it gives beside the engine."""

import contextlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from mistral_serve.batch.journal import Journal
from mistral_serve.entrypoints.http.app import attach_model
from mistral_serve.entrypoints.http.server import create_server
from testbed import documents, pictures, scripted
from testbed.server import running, serving
from tests.batch.files import an_object, column, read_jsonl, write_jsonl, write_prompts
from tests.batch.test_openai_batch import line
from tests.documents.host import hosting
from tests.endpoint.standins import KEY, deployment
from tests.inferless.world import ROOT, read_pyproject
from tests.support.sharing import engine_flags, lending, variant

SHORT = ("--max-tokens", 3, "--temperature", 0)
# Keys that a JSON Pointer must escape, or could take for a list's index.
PAIR = {"type": "array", "items": {"type": "boolean"}, "minItems": 2, "maxItems": 2}
SCHEMA = an_object(**{"0": {"enum": ["a", "b"]}, "a/~": PAIR})
OTHER_CASES = [("server", False), ("plain", True), ("batched", False)]
WAYS = pytest.mark.parametrize("way", ["server", "batched", pytest.param("plain", marks=pytest.mark.slow)])


@contextlib.contextmanager
def endpoint(way, llm):
    if way == "server":
        with serving(variant(llm, api_key=KEY, allow_private_image_hosts=False)) as url:
            yield f"{url}/v1"
    else:
        pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")
        with deployment(llm, batched=way == "batched") as platform:
            yield platform.url


def locally(cli, llm, *arguments, **options):
    with lending(llm):
        return cli(*arguments, *engine_flags(llm), **options)


def alike(one, other):
    """Scores differ in their last digits with the batch in which they were computed."""
    if isinstance(one, dict) and isinstance(other, dict):
        return list(one) == list(other) and alike(list(one.values()), list(other.values()))
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(alike, one, other))
    return one == (pytest.approx(other, rel=1e-4) if isinstance(other, float) else other)


def saved_answers(output):
    return sorted(
        (each for each in read_jsonl(Path(f"{output}.journal")) if "row" in each), key=lambda each: each["row"]
    )


def assert_same_job(cli, llm, url, *arguments):
    status = locally(cli, llm, "batch", arguments[0], "local.jsonl", *arguments[1:])[0]
    assert cli("batch", arguments[0], "remote.jsonl", *arguments[1:], "--endpoint", url)[0] == status
    rows = read_jsonl(Path("remote.jsonl"))
    assert alike(rows, expected := read_jsonl(Path("local.jsonl"))), (rows, expected)
    assert alike(saved_answers("remote.jsonl"), saved_answers("local.jsonl"))
    return rows


def write_documents(folder):
    folder.mkdir()
    (folder / "bill.pdf").write_bytes(documents.strip_pdf("One", "Two"))
    (folder / "notes.txt").write_text("Grüße", encoding="utf-16")
    (folder / "cut.png").write_bytes(pictures.encoded(pictures.noise(30, 30))[:900])
    pictures.noise(40, 30).save(folder / "fax.tif", save_all=True, append_images=[pictures.noise(30, 50, seed=1)])
    pictures.noise(50, 30, seed=2).save(folder / "März.jpg")
    (folder.parent / "schema.json").write_text(json.dumps(SCHEMA))


@pytest.mark.parametrize(
    ("way", "per_page"), [("server", True), *(pytest.param(*case, marks=pytest.mark.slow) for case in OTHER_CASES)]
)
def test_a_folder_gives_the_same_rows_and_the_same_journal(cli, miniature_llm, tmp_path, way, per_page):
    write_documents(tmp_path / "in")
    flags = ["--prompt", "Read {image}", "--system", "Be exact", "--json-schema", "schema.json", "--confidence"]
    flags += ["--temperature", 0, "--max-tokens", 60, *["--per-page"] * per_page]

    with endpoint(way, miniature_llm) as url:
        rows = assert_same_job(cli, miniature_llm, url, "in", *flags)

    assert [row["error"][:35] for row in rows if row["error"]] == ["image cut.png: the image is cut off"]
    assert len({round(row["confidence"], 4) for row in rows if not row["error"]}) == (6 if per_page else 4)


@WAYS
def test_thoughts_reach_the_row(cli, reasoner_llm, tmp_path, way):
    write_prompts(tmp_path / "in.jsonl", ["Weather?"])
    with endpoint(way, reasoner_llm) as url:
        [row] = assert_same_job(cli, reasoner_llm, url, "in.jsonl")
        _, out, err = cli("ask", "Weather?", "--endpoint", url)
    assert (row["reasoning"], row["generated_text"]) == (scripted.THOUGHT, scripted.ANSWER)
    assert (out, scripted.THOUGHT in err) == (f"{scripted.ANSWER}\n", True)


def test_a_linked_file_is_fetched_here_and_without_the_key(cli, miniature_llm, own_server, tmp_path):
    """The server itself may not fetch from this machine."""
    with hosting() as host:
        link = host.serve("/a.png", pictures.encoded(pictures.noise(30, 30)), ETag='"1"')
        write_jsonl(tmp_path / "in.jsonl", [{"prompt": "What?", "image": link}])
        assert_same_job(cli, miniature_llm, own_server, "in.jsonl", *SHORT, "--allow-private-image-hosts")

    assert [KEY in str(request.headers) for request in host.requests] == [False, False]
    assert [version["etag"] for version in saved_answers("remote.jsonl")[0]["links"].values()] == ['"1"']


@pytest.mark.slow
def test_openais_batch_format_gives_the_same_lines(cli, miniature_llm, own_server, tmp_path):
    tool = {"type": "function", "function": {"name": "wave", "parameters": {"type": "object", "maxProperties": 0}}}
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "wave", "arguments": "{}"}}
    history = [{"role": "user", "name": "Ann", "content": "Hi"}, {"role": "assistant", "tool_calls": [call]}]
    history.append({"role": "tool", "tool_call_id": "abcdefghi", "content": "Done"})
    lines = [
        line("picture", [pictures.image_part(pictures.noise(30, 30)), "What?"], max_completion_tokens=5),
        line("choices", n=2, temperature=5, seed=1, top_k=9, logit_bias={"1500": 2}, logprobs=True, top_logprobs=2),
        line("tool", tools=[tool], tool_choice=tool, parallel_tool_calls=False, max_tokens=60),
        line("history", messages=history, tools=[tool], tool_choice="none"),
        line("effort", reasoning_effort="high"),
        line("too long", max_completion_tokens=10**6),
        line("bad tool", tools=[{"name": "a", "strict": True, "parameters": {"type": "sandwich"}}]),
    ]
    write_jsonl(tmp_path / "in.jsonl", lines)

    def results(output):
        def drop_what_is_drawn_or_cached(pairs):
            return {
                name: value for name, value in pairs if name not in ("id", "request_id", "created", "cached_tokens")
            }

        lines = Path(output).read_bytes().splitlines()
        return [json.loads(each, object_pairs_hook=drop_what_is_drawn_or_cached) for each in lines]

    locally(cli, miniature_llm, "batch", "in.jsonl", "local.jsonl", *SHORT)
    cli("batch", "in.jsonl", "remote.jsonl", *SHORT, "--endpoint", own_server)

    assert alike(results("remote.jsonl"), results("local.jsonl")), (results("remote.jsonl"), results("local.jsonl"))
    assert [each["response"]["status_code"] for each in results("remote.jsonl")] == [200] * 4 + [400] * 3


def test_what_the_app_has_no_field_for_fails_its_line_by_name(cli, miniature_llm, tmp_path):
    write_jsonl(tmp_path / "in.jsonl", [line("a", seed=1, top_k=5), line("b", n=2), line("c", stop=["x"])])
    with endpoint("plain", miniature_llm) as url:
        cli("batch", "in.jsonl", "out.jsonl", *SHORT, "--endpoint", url)
    errors = [error and error["message"] for error in column(tmp_path / "out.jsonl", "error")]
    assert errors == [None, *(f"{name}: the Inferless app has no field for it" for name in ("n", "stop"))]


def test_what_the_app_refuses_is_not_paid_for_twice(cli, miniature_llm):
    pytest.importorskip("inferless", reason="the SDK does not install on Python 3.13")
    with deployment(miniature_llm, batched=False) as platform:
        status, _, err = cli("ask", "Hi", "--max-tokens", 10**6, "--endpoint", platform.url)
    assert (status, len(platform.requests)) == (1, 2)  # with the greeting
    assert err.startswith("error: --max-tokens: this model's maximum context length")


@WAYS
def test_ask_and_chat_print_the_same(cli, miniature_llm, tmp_path, way):
    pictures.noise(40, 30).save(tmp_path / "a.png")
    typed = "/image a.png\nOne\n" + "word " * 40_000 + "\nTwo\n"
    with endpoint(way, miniature_llm) as url:
        for command in (["ask", "Hi", "--image", "a.png", "--system", "Be brief", *SHORT], ["chat", *SHORT]):
            status, out, err = cli(*command, "--endpoint", url, stdin=typed)
            assert (status, out) == locally(cli, miniature_llm, *command, stdin=typed)[:2]
            assert "[3 tokens" in err
    assert "error: prompt: this model's maximum context length" in err


def test_saved_answers_go_with_the_model_and_not_with_the_url(cli, miniature_llm, default_llm, tmp_path):
    """The two have one name and one folder, and differ in their precision."""
    write_prompts(tmp_path / "in.jsonl", ["One", "Two"])
    job, server = ("batch", "in.jsonl", "out.csv", *SHORT), create_server(miniature_llm)
    locally(cli, miniature_llm, *job, "--limit", 1)
    with running(server) as url:
        assert "1 answered, 1 kept" in cli(*job, "--endpoint", url)[2]
        attach_model(server.config.app, default_llm)
        assert "2 answered, 0 kept" in cli(*job, "--endpoint", url)[2]
        assert "--model: the endpoint serves " in cli(*job, "--endpoint", url, "--model", "demo")[2]


@pytest.mark.parametrize("route", ["/v1", "/v2/models/a/infer"])
def test_a_model_that_is_swapped_during_a_job_stops_it(cli, miniature_llm, default_llm, tmp_path, monkeypatch, route):
    write_prompts(tmp_path / "in.jsonl", ["One", "Two"])
    server, record = create_server(miniature_llm), Journal.record

    def record_and_swap(journal, entry):
        record(journal, entry)
        attach_model(server.config.app, default_llm)

    monkeypatch.setattr(Journal, "record", record_and_swap)
    with running(server) as url:
        status, _, err = cli("batch", "in.jsonl", "out.csv", *SHORT, "--endpoint", url + route, "--concurrency", 1)

    assert (status, "another model answers there now" in err) == (1, True)
    assert [each["row"] for each in saved_answers("out.csv")] == [1]


def test_a_file_past_the_servers_limit_fails_its_row_and_says_so(cli, miniature_llm, tmp_path):
    pictures.noise(900, 900).save(tmp_path / "large.png")
    write_jsonl(tmp_path / "in.jsonl", [{"prompt": "What?", "image": "large.png"}, {"prompt": "Hi"}])
    with serving(variant(miniature_llm, max_body_bytes=100_000)) as url:
        cli("batch", "in.jsonl", "out.jsonl", *SHORT, "--endpoint", url)
    large, small = column(tmp_path / "out.jsonl", "error")
    assert large.startswith("image large.png: it is too large for the endpoint")
    assert ("100,000 bytes" in large, small) == (True, None)


def test_a_wrong_key_stops_the_job_before_any_row(cli, own_server, tmp_path):
    write_prompts(tmp_path / "in.jsonl", ["One"])
    for key, cause in {"wrong-key": "refuses the key in", "": "needs a key; set"}.items():
        status, _, err = cli("batch", "in.jsonl", "out.csv", "--endpoint", own_server, key=key)
        assert (status, f"error: --endpoint: it {cause} MISTRAL_SERVE_API_KEY" in err) == (1, True)
    assert [path.name for path in tmp_path.iterdir()] == ["in.jsonl"]


def test_the_commands_need_nothing_that_the_small_install_leaves_out(own_server, tmp_path):
    """A name that is None in `sys.modules` cannot be imported."""
    hook = read_pyproject("client")["tool"]["hatch"]["metadata"]["hooks"]["custom"]
    left_out = [name.removesuffix("-py").replace("-", "_") for name in hook["leave-out"]]
    write_documents(tmp_path / "in")
    (tmp_path / "schema.json").write_text('{"type": "boolean"}')
    common = ["--endpoint", own_server, "--json-schema", "schema.json", "--max-tokens", "60"]
    commands = [["batch", "in/bill.pdf", "out.xlsx", "--prompt", "Read", "--per-page", "--confidence"], ["chat"]]
    code = (
        f"import sys; sys.modules.update(dict.fromkeys({left_out})); from mistral_serve.entrypoints.cli import main;"
        f"print([main([*command, *{common}]) for command in {commands}], main(['ask', 'Hi', '--model', 'demo']))"
    )
    environment = {"PYTHONPATH": str(ROOT), "MISTRAL_SERVE_API_KEY": KEY}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, env=environment, input="Hi\n", capture_output=True, text=True
    )

    assert {"torch", "transformers"} <= set(left_out)
    assert done.stdout.split() in ([answer, "[0,", "0]", "1"] for answer in ("true", "false")), done.stderr
    assert "which is not installed. Give ask, chat or batch an --endpoint" in done.stderr
