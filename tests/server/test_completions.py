"""OpenAI's chat and text completions, through its client."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from nntrainer_cli import Model
from tests.interchange.huggingface.decoders import tiny
from tests.interchange.huggingface.decoders.support import checkpoint
from tests.jobs.generation.support import PARAMETERS, TOOL_TEMPLATE, TOOLS, follows_parameters
from tests.oracles import import_oracle
from tests.server.running import start_server, wait_until
from tests.support import get_stated_minimum, nntrainer

#: The client marks text completions as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": "Turn on the hall light"}]
#: It keeps the model from stopping.
NO_STOP = {"0": -100}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    source = checkpoint(directory / "source", "llama3", max_position_embeddings=1 << 20)
    (source / "chat_template.jinja").write_text(TOOL_TEMPLATE)
    nntrainer("import", source, "-o", directory / "base")
    return directory / "base/model.ini"


@pytest.fixture(scope="module")
def server(model):
    with start_server(model, "--batch-size", 3, "--context-length", 256) as running:
        yield running


@pytest.fixture(scope="module")
def api(model):
    return Model.load(model)


def create_client(server):
    return import_oracle("openai").OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


@pytest.fixture(scope="module")
def client(server):
    with create_client(server) as opened:
        yield opened


def test_a_chat_gets_the_completion_of_generate_and_reuses_its_prefix(client, api):
    expected = api.generate(CHAT, max_tokens=9, temperature=0.8, seed=3)
    options = {"model": "any", "messages": CHAT, "max_completion_tokens": 9, "temperature": 0.8, "seed": 3}
    response = client.chat.completions.create(**options)
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (
        expected.text,
        "length",
    )
    assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (expected.prompt_tokens, 9)
    *chunks, last = client.chat.completions.create(
        **options, stream=True, stream_options={"include_usage": True}
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert last.usage.prompt_tokens_details.cached_tokens == expected.prompt_tokens - 1


def test_text_completions_take_several_prompts_choices_and_token_ids(client, api):
    options = {"model": "any", "max_tokens": 6, "temperature": 1, "seed": 5}
    choices = client.completions.create(prompt=["the sun", "x"], n=6, **options).choices
    assert [choice.index for choice in choices] == list(range(12)) and len(
        {each.text for each in choices}
    ) == 12
    expected = api.generate("x", raw=True, max_tokens=6, temperature=1, seed=5).text
    assert choices[6].text == expected
    chunks = client.completions.create(prompt=[tiny.FIRST_BYTE + ord("x")], stream=True, **options)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    stop = expected[9:12]
    [choice] = client.completions.create(prompt="x", stop=stop, **options).choices
    assert (choice.text, choice.finish_reason) == (expected.partition(stop)[0], "stop")
    unseeded = [client.completions.create(model="any", prompt="x", temperature=1) for _ in range(2)]
    assert unseeded[0].choices[0].text != unseeded[1].choices[0].text


def test_biases_and_penalties_change_the_logits(client):
    options = {"model": "any", "prompt": "x", "max_tokens": 60, "logit_bias": {"7": 100, "8": 50}}
    assert client.completions.create(**options).choices[0].text == "w7" * 60
    assert "w8" in client.completions.create(**options, frequency_penalty=2).choices[0].text


def test_concurrent_requests_get_their_own_completions(client, api):
    prompts = [f"the sun {'is ' * count}" for count in range(8)]
    with ThreadPoolExecutor(8) as pool:
        responses = pool.map(lambda each: client.completions.create(model="any", prompt=each), prompts)
    expected = api.generate_batch(prompts, raw=True, max_tokens=16, batch_size=1)
    assert [response.choices[0].text for response in responses] == [each.text for each in expected]


def test_a_response_format_is_followed(client):
    response_format = {"type": "json_schema", "json_schema": {"name": "light", "schema": PARAMETERS}}
    response = client.chat.completions.create(
        model="any", messages=CHAT, response_format=response_format, n=2
    )
    assert all(follows_parameters(json.loads(choice.message.content)) for choice in response.choices)
    assert response.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("tool_choice", ["required", {"type": "function", "function": {"name": "light"}}])
def test_a_required_tool_is_called_and_its_result_is_accepted(client, tool_choice):
    options = {"model": "any", "tools": TOOLS, "tool_choice": tool_choice}
    [choice] = client.chat.completions.create(messages=CHAT, **options).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "light")
    assert follows_parameters(json.loads(call.function.arguments))
    messages = [*CHAT, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "done"}]
    chunks = list(client.chat.completions.create(messages=messages, stream=True, **options))
    assert follows_parameters(json.loads(chunks[-2].choices[0].delta.tool_calls[0].function.arguments))
    assert chunks[-1].choices[0].finish_reason == "tool_calls"


def create_schema_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}


def create_user_message(content, **fields):
    return {"messages": [{"role": "user", "content": content, **fields}]}


@pytest.mark.parametrize(
    ("fields", "parameter", "message"),
    [
        ({"logprobs": True}, "logprobs", "not supported"),
        ({"reasoning_effort": "low"}, "reasoning_effort", "not a supported parameter"),
        ({"stream_options": {"x": 1}}, "stream_options.x", "not a supported parameter"),
        ({"temperature": "1"}, "temperature", "of type number"),
        ({"temperature": float("nan")}, "temperature", "from 0 to 100"),
        ({"n": 0}, "n", "from 1 to 64"),
        ({"stop": [1]}, "stop", "strings"),
        ({"logit_bias": {"9999": 1}}, "logit_bias", "below 4300"),
        ({"tools": [{"type": "web_search"}]}, "tools", "'function'"),
        ({"tool_choice": "required"}, "tool_choice", "with 'tools'"),
        ({"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs", "cannot set"),
        (create_schema_format({"$ref": "schema.json"}), "response_format", "within the schema"),
        ({"messages": None}, "messages", "is required"),
        (
            create_user_message([{"type": "image_url", "image_url": {"url": "a.png"}}]),
            "messages",
            "image_url",
        ),
        (create_user_message("Hi", images=["a.png"]), "messages", "'images'"),
        (create_user_message("\ud800"), "messages", "not valid Unicode"),
        (create_user_message("x" * 300), "messages", "context of 256 tokens"),
        (create_user_message("x" * 300_000), "messages", "context of 256 tokens"),
    ],
)
def test_a_bad_parameter_is_named(server, fields, parameter, message):
    response = server.post("/v1/chat/completions", {"messages": CHAT, **fields})
    assert (response.status, response.json()["error"]["param"]) == (400, parameter)
    assert message in response.message


def test_the_openapi_document_has_both_routes(server):
    assert {"/v1/chat/completions", "/v1/completions"} <= server.get("/openapi.json").json()["paths"].keys()


@pytest.mark.slow
def test_a_client_that_leaves_frees_its_slot_and_sigterm_finishes_a_stream(model):
    options = {"model": "any", "prompt": "x", "logit_bias": NO_STOP, "stream": True}
    with (
        start_server(model, "--batch-size", 1, "--context-length", 400_000) as server,
        create_client(server) as client,
    ):
        with client.completions.create(**options, max_tokens=399_000) as endless:
            next(endless)
        chunks = client.completions.create(**options, max_tokens=500, stream_options={"include_usage": True})
        next(chunks)
        server.process.send_signal(signal.SIGTERM)
        assert list(chunks)[-1].usage.completion_tokens == 500
        assert server.process.wait(60) == 0


@pytest.mark.slow
def test_new_weights_invalidate_the_cache(model, tmp_path):
    weights, body = tmp_path / "weights.safetensors", {"prompt": tiny.PROMPT}
    Model.load(model).load_weights(model.with_suffix(".safetensors")).save(weights)
    with start_server(model, "--weights", weights) as server:
        before = server.post("/v1/completions", body).json()["choices"][0]["text"]
        with safe_open(weights, "np") as file:
            metadata = file.metadata()
        save_file({name: -values for name, values in load_file(weights).items()}, tmp_path / "new", metadata)
        (tmp_path / "new").replace(weights)
        wait_until(lambda: server.get("/health").json()["weights_version"] > 1)
        response = server.post("/v1/completions", body).json()
    expected = Model.load(model).load_weights(weights).generate(tiny.PROMPT, raw=True, max_tokens=16).text
    assert response["choices"][0]["text"] == expected != before
    assert response["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


@pytest.mark.slow
def test_the_server_stays_within_its_minimum_budget(model):
    budget_bytes = get_stated_minimum("serve", model, "--port", 0, "--threads", 1)
    schema = {"type": "string", "pattern": r"^[\p{L} ]{300}$"}
    bodies = [
        {"messages": CHAT, "n": 2, "max_tokens": 99, "temperature": 9, **create_schema_format(schema)},
        create_user_message("\U0001f600" * 9000),
    ]
    with start_server(model, "--memory-budget", budget_bytes) as server, ThreadPoolExecutor(8) as pool:
        statuses = pool.map(lambda body: server.post("/v1/chat/completions", body).status, bodies * 4)
        assert list(statuses) == [200, 400] * 4
        assert server.read_peak_bytes() <= budget_bytes
