"""`swift deploy`, through OpenAI's own client."""

import base64
import json
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from answers import FakeVllm, deployed, greedy, greedy_about_images
from peft import PeftModel
from tiny_vision import noise, save_tiny_vlm
from toy_models import chat
from transformers import AutoModelForCausalLM, AutoTokenizer

pytestmark = pytest.mark.slow

HELLO = chat("Hello")["messages"]


def fetch(url, body=None, key=None):
    try:
        with urllib.request.urlopen(
            urllib.request.Request(url, body, {"Authorization": f"Bearer {key}"}), timeout=30
        ) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def say(client, text, **options):
    return client.chat.completions.create(model="m", messages=chat(text)["messages"], **options)


class TestTransformers:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, adapter, tmp_path_factory):
        flags = [
            f"--adapters=v1.0={adapter}",
            "--served_model_name=m",
            "--max_new_tokens=8",
            "--max_request_mb=0.1",
            "--use_cpu",
        ]
        with deployed(*flags, cwd=tmp_path_factory.mktemp("server")) as client:
            yield client

    @pytest.fixture(scope="class")
    @classmethod
    def oracle(cls, tiny_model, adapter):
        tokenizer, (base, other) = (
            AutoTokenizer.from_pretrained(tiny_model),
            (AutoModelForCausalLM.from_pretrained(tiny_model) for _ in "ab"),
        )
        models = {"m": (base, None), "v1.0": (PeftModel.from_pretrained(other, adapter), "Be brief.")}
        return lambda name, text: greedy(models[name][0], tokenizer, chat(text, system=models[name][1])["messages"])

    def test_each_model_answers_under_its_name_whole_and_streamed(self, client, oracle):
        assert [model.id for model in client.models.list()] == ["m", "v1.0"]
        for name in ("m", "v1.0"):
            reply = client.chat.completions.create(model=name, messages=HELLO, n=2, logprobs=True, top_logprobs=2)
            assert (reply.model, [choice.message.content for choice in reply.choices]) == (
                name,
                [oracle(name, "Hello")] * 2,
            )
            tokens = reply.choices[0].logprobs.content
            assert reply.usage.completion_tokens == 2 * len(tokens)
            assert all(
                len(token.top_logprobs) == 2 and token.logprob == token.top_logprobs[0].logprob for token in tokens
            )
            *chunks, last = client.chat.completions.create(
                model=name, messages=HELLO, stream=True, stream_options={"include_usage": True}
            )
            assert "".join(chunk.choices[0].delta.content for chunk in chunks) == oracle(name, "Hello")
            assert (chunks[0].choices[0].delta.role, last.usage.completion_tokens) == ("assistant", len(tokens))

    def test_completions_take_the_prompt_as_it_is_and_stop_where_told(self, client, tiny_model):
        reply = client.completions.create(model="m", prompt=["Hello", "abc"], max_tokens=12, logprobs=1)
        assert reply.usage.prompt_tokens == sum(
            map(len, AutoTokenizer.from_pretrained(tiny_model)(["Hello", "abc"]).input_ids)
        )
        text = reply.choices[1].text
        (stopped,) = client.completions.create(model="m", prompt="abc", max_tokens=12, stop=text[4:6]).choices
        assert (stopped.text, stopped.finish_reason) == (text.partition(text[4:6])[0], "stop")

    @pytest.mark.parametrize(
        ("options", "status"),
        [
            ({"model": "other"}, 404),
            ({"temperature": 9}, 400),
            ({"messages": []}, 400),
            ({"messages": [{"role": "robot", "content": "Q"}]}, 400),
            ({"messages": chat("Q" * 2000)["messages"]}, 400),
            ({"messages": chat("Q" * 200_000)["messages"]}, 413),
            ({"response_format": {"type": "xml"}}, 400),
            ({"extra_headers": {"Authorization": "Bearer wrong"}}, 401),
        ],
    )
    def test_a_bad_request_gets_openais_status_and_shape(self, client, options, status):
        with pytest.raises(openai.APIStatusError) as error:
            client.chat.completions.create(**{"model": "m", "messages": HELLO} | options)
        assert error.value.status_code == status
        assert error.value.body.keys() == {"message", "type", "param", "code"}

    def test_only_health_needs_no_key(self, client):
        assert client.url.startswith("http://127.0.0.1:")
        assert [fetch(client.url + path)[0] for path in ("/health", "/metrics", "/v1/models", "/other")] == [
            200,
            401,
            401,
            401,
        ]
        assert 'swift_engine_ready{replica="0"} 1.0' in fetch(f"{client.url}/metrics", key="a-key")[1]
        assert fetch(f"{client.url}/v1/completions", b"{broken", "a-key")[0] == 400

    @pytest.mark.parametrize("seconds", [2, pytest.param(60, marks=pytest.mark.full)])
    def test_64_clients_get_their_own_answers(self, client, oracle, seconds):
        cases = [(("m", "v1.0")[number % 2], f"Client {number}" + "!" * number) for number in range(64)]
        expected, end = [oracle(*case) for case in cases], time.monotonic() + seconds

        def keep_asking(name, text):
            answers = set()
            while not answers or time.monotonic() < end:
                chunks = client.chat.completions.create(model=name, messages=chat(text)["messages"], stream=True)
                answers.add("".join(chunk.choices[0].delta.content for chunk in chunks))
            return answers

        with ThreadPoolExecutor(64) as clients:
            assert list(clients.map(keep_asking, *zip(*cases, strict=True))) == [{answer} for answer in expected]


class TestSupervision:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, tiny_model, tmp_path_factory):
        fake = FakeVllm((folder := tmp_path_factory.mktemp("server")) / "fake")
        flags = [
            f"--model={tiny_model}",
            "--served_model_name=m",
            "--vllm_max_num_seqs=1",
            "--max_queue=0",
            "--stall_timeout=2",
        ]
        with deployed(*flags, *fake.flags, cwd=folder) as client:
            client.fake = fake
            yield client
        fake.assert_all_ended()

    def test_a_full_queue_gets_429_until_a_client_leaves(self, client):
        with say(client, "[slow]", stream=True), pytest.raises(openai.RateLimitError):
            say(client, "[a]")
        client.command.wait_for((client.fake.notes / "cancelled").exists, 10)
        assert say(client, "[a]").choices[0].message.content == "a"

    def test_tool_calls_are_parsed_whole_and_streamed(self, client):
        text = '[Well.\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>]'
        tools = [{"type": "function", "function": {"name": "add"}}]
        with client.chat.completions.stream(model="m", messages=chat(text)["messages"], tools=tools) as stream:
            streamed = stream.get_final_completion()
        for (choice,) in streamed.choices, say(client, text, tools=tools).choices:
            (call,) = choice.message.tool_calls
            assert (choice.message.content, choice.finish_reason) == ("Well.", "tool_calls")
            assert (call.function.name, json.loads(call.function.arguments)) == ("add", {"a": 1})

    def test_requests_that_bring_the_engine_down_do_not_end_the_server(self, client):
        for text in ("[die]", "Another: [die]", "[die]"):
            with pytest.raises(openai.InternalServerError, match="set aside"):
                say(client.with_options(max_retries=2), text)
        assert say(client, "[a]").choices[0].message.content == "a"
        assert len(client.fake.starts) == 5

    def test_health_fails_while_the_engine_is_stuck_and_then_recovers(self, client):
        with pytest.raises(openai.APITimeoutError):
            say(client, "[stall]", timeout=0.5)
        for status in (503, 200):
            client.command.wait_for(lambda status=status: fetch(f"{client.url}/health")[0] == status, 30)
        assert say(client, "[a]").choices[0].message.content == "a"


@pytest.mark.full
def test_an_image_comes_as_data_and_never_from_a_file_or_a_url(tmp_path):
    folder, path = save_tiny_vlm(tmp_path / "model", "qwen2_5_vl"), tmp_path / "a.png"
    noise(64, 48).save(path)
    with deployed(
        f"--model={folder}", "--served_model_name=m", "--max_new_tokens=8", "--use_cpu", cwd=tmp_path
    ) as client:

        def about(url):
            return say(client, [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}])

        reply = about(f"data:image/png;base64,{base64.b64encode(path.read_bytes()).decode()}")
        assert [reply.choices[0].message.content] == greedy_about_images(folder, [chat("<image>What?", images=[path])])
        for url, cause in (
            (str(path), "no local files"),
            (path.as_uri(), "no local files"),
            (f"{client.url}/health", "no URLs"),
        ):
            with pytest.raises(openai.BadRequestError, match=cause):
                about(url)
