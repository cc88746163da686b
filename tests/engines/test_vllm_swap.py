"""Swaps and LoRA adapters in real vLLM, compared with transformers and peft.

The tests share one engine, and play its launcher. test_vllm_shared.py has a real launcher.
"""

import json
import random
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pytest

from fma_ray.engines.driver import ADAPTERS_PATH, DROP_PATH, LOADED_ADAPTERS_PATH
from fma_ray.model_files.identity import identify
from fma_ray.protocol.adapters import AdapterEntry
from fma_ray.protocol.engine import AfterDrain
from fma_ray.protocol.engine_http import ADAPTER_HEADER, SECRET_HEADER
from testkit import checkpoints
from testkit.load import post
from testkit.processes import wait_for
from tests.engines.vllm_engine import (
    MODEL,
    PROMPT,
    SECRETS,
    assert_answer,
    completion,
    controlled_engine,
    reference,
)

pytestmark = pytest.mark.slow

SLOTS, MAX_LOADED = 2, 3
ARGS = (
    "--dtype float32 --enforce-eager --max-model-len 512 "
    f"--enable-lora --max-loras {SLOTS} --max-cpu-loras {MAX_LOADED}"
)
COMPLETIONS = "/v1/completions"
ALL_LAYERS = (*checkpoints.ATTENTION, "gate_proj", "up_proj", "down_proj")
LONG = 40  # A request for this many tokens goes on while shorter ones come and go.


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A directory with a tied model, a fine-tune, and an adapter that vLLM loads at its start."""
    directory = tmp_path_factory.mktemp("swap")
    base = checkpoints.make_base(directory / "model", tie_word_embeddings=True, attention_bias=True)
    checkpoints.make_fine_tune(base, directory / "tuned", seed=1)
    checkpoints.make_adapter(base, directory / "static", seed=100)
    return directory


@pytest.fixture(scope="module")
def shared_engine(files):
    args = [*ARGS.split(), "--lora-modules", f"static={files / 'static'}"]
    with controlled_engine(files, args) as engine:
        engine.base_image = engine.store("host")
        yield engine


@pytest.fixture
def pool():
    with ThreadPoolExecutor(16) as pool:
        yield pool


@pytest.fixture
def engine(shared_engine, files, pool):
    """The engine, awake and open, with the base's weights and no adapters."""
    yield shared_engine
    shared_engine.release()
    shared_engine.drain(AfterDrain.CUT_OFF)
    swap(shared_engine, MODEL, files / "model", image=shared_engine.base_image)


@pytest.fixture
def make_adapter(files, tmp_path):
    def make(seed, **options):
        directory = tmp_path / f"adapter-{seed}"
        return checkpoints.make_adapter(files / "model", directory, seed=seed, **options)

    return make


def swap(engine, name, model, **options):
    """Swap to a model, open the gate if the engine is then awake, and return the image's id."""
    wait_for(lambda: engine.counts().in_flight == 0)
    response = engine.swap(name, model, **options)
    assert response.status_code == 200, response.text
    if options.get("wake", True):
        engine.open()
    return response.json()["id"]


def set_adapters(engine, **paths):
    def entry(path):
        identity = identify([path])
        return asdict(AdapterEntry(id=identity.contents, path=str(path), **asdict(identity)))

    engine.command(ADAPTERS_PATH, adapters={name: entry(path) for name, path in paths.items()})


def ask(engine, name, max_tokens=8):
    return engine.requests.post(COMPLETIONS, json=completion(name, max_tokens))


def ask_adapter(engine, name, max_tokens=8):
    body = completion(name, max_tokens)
    return engine.requests.post(COMPLETIONS, json=body, headers={ADAPTER_HEADER: name})


def begin(engine, pool, send, name):
    """Send a long request, and return its future while the engine is held at an early token."""
    engine.hold()
    response = pool.submit(send, engine, name, LONG)
    engine.step(4)
    return response


def rewrite(file, change):
    """Replace the tensors of a safetensors file by what `change` makes of them, in place."""
    from safetensors.torch import load, save

    file.write_bytes(save(change(load(file.read_bytes()))))


# Swaps


def test_each_model_answers_with_its_own_weights_in_any_order_and_across_sleeps(
    engine, files, tmp_path
):
    models = {MODEL: files / "model"}
    for seed, name in enumerate(["on-host", "on-disk", "after-sleep"], 10):
        models[name] = checkpoints.make_fine_tune(files / "model", tmp_path / name, seed=seed)
    expected = {name: reference(model) for name, model in models.items()}
    images = {
        MODEL: engine.base_image,
        "on-host": swap(engine, "on-host", models["on-host"]),
        "on-disk": swap(engine, "on-disk", models["on-disk"], tier="disk"),
    }
    assert_answer(ask(engine, "on-disk"), "on-disk", expected["on-disk"])
    engine.sleep()
    images["after-sleep"] = swap(engine, "after-sleep", models["after-sleep"])
    assert_answer(ask(engine, "after-sleep"), "after-sleep", expected["after-sleep"])
    for name in models.keys() - {MODEL}:
        shutil.rmtree(models[name])  # A later swap reads no file.

    visits = [(name, how) for name in models for how in ("awake", "asleep", "stays asleep")]
    random.Random(0).shuffle(visits)
    for name, how in visits:
        if how != "awake":
            engine.sleep()
        swap(engine, name, models[name], image=images[name], wake=how != "stays asleep")
        if how == "stays asleep":
            engine.wake()
        hits = engine.metric("prefix_cache_hits_total")
        for _ in range(2):
            assert_answer(ask(engine, name), name, expected[name])
        assert engine.metric("prefix_cache_hits_total") > hits  # So a stale cache would show.


def test_after_a_swap_the_engine_has_only_the_new_names(engine, files):
    swap(engine, "tuned", files / "tuned", names=["tuned", "alias"])
    listed = engine.requests.get("/v1/models").json()["data"]
    assert [model["id"] for model in listed] == ["tuned", "alias", "static"]
    assert_answer(ask(engine, "alias"), "tuned", reference(files / "tuned"))
    assert ask(engine, MODEL).status_code == 404


def test_a_swap_forgets_stored_responses(engine, files):
    def respond(name, **fields):
        body = {"model": name, "input": "Hello", "max_output_tokens": 2} | fields
        return engine.requests.post("/v1/responses", json=body)

    earlier = respond(MODEL, store=True).json()["id"]
    assert respond(MODEL, previous_response_id=earlier).status_code == 200
    engine.hold()
    assert respond(MODEL, store=True, background=True, max_output_tokens=LONG).status_code == 200
    swap(engine, "tuned", files / "tuned")
    engine.release()
    assert respond("tuned", previous_response_id=earlier).status_code == 404


def test_equal_weights_share_an_image_and_a_dropped_one_is_gone(engine, files):
    image = swap(engine, "tuned", files / "tuned")
    assert swap(engine, "copy", files / "model") == engine.base_image
    engine.command(DROP_PATH, id=image)
    assert engine.swap("tuned", files / "tuned", image=image).status_code == 502


@pytest.mark.parametrize(
    "missing", ["embed_tokens.weight", "1.self_attn.k_proj.weight", "0.self_attn.v_proj.bias"]
)
def test_a_checkpoint_that_lacks_a_tensor_or_a_part_of_a_fused_one_fails(
    engine, files, tmp_path, missing
):
    broken = shutil.copytree(files / "tuned", tmp_path / "broken")
    rewrite(
        broken / "model.safetensors",
        lambda tensors: {name: tensor for name, tensor in tensors.items() if missing not in name},
    )
    response = engine.swap("broken", broken)
    assert response.status_code == 502
    assert "left 1 of the model's tensors incomplete" in response.text


def test_a_swap_to_a_missing_directory_fails(engine):
    response = engine.swap("gone", Path("/no/such/model"))
    assert response.status_code == 502
    assert "is not a directory" in response.text


@pytest.mark.parametrize(("offset", "status"), [(0, 200), (1, 502)])
def test_a_tied_engine_takes_a_stored_head_only_if_it_equals_the_embeddings(
    engine, files, tmp_path, offset, status
):
    model = shutil.copytree(files / "tuned", tmp_path / "with-head")
    rewrite(
        model / "model.safetensors",
        lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + offset},
    )
    assert engine.swap("with-head", model).status_code == status


def test_an_engine_with_a_paused_request_refuses_to_swap(engine, files, pool):
    running = begin(engine, pool, ask, MODEL)
    assert engine.pause() == 1
    engine.release()
    engine.sleep()
    assert "while it has requests" in engine.swap("tuned", files / "tuned").text
    engine.wake()
    assert_answer(running.result(), MODEL, reference(files / "model", LONG))


# Adapters


def test_more_adapters_than_fit_share_batches_with_each_other_and_with_the_base(
    engine, files, make_adapter, pool
):
    base = files / "model"
    paths = {f"a{seed}": make_adapter(seed, rank=4 * seed) for seed in range(1, MAX_LOADED + 1)}
    paths["all"] = make_adapter(9, targets=ALL_LAYERS)
    paths["only-v"] = make_adapter(10, targets=["v_proj"])
    expected = {name: reference(base, adapter=path) for name, path in paths.items()}
    set_adapters(engine, **paths)
    assert engine.command(LOADED_ADAPTERS_PATH)["names"] == []

    of_base = begin(engine, pool, ask, MODEL)
    names = random.Random(0).sample(list(paths), counts=[4] * len(paths), k=4 * len(paths))
    responses = pool.map(lambda name: ask_adapter(engine, name), names)
    wait_for(lambda: engine.counts().pausable > MAX_LOADED)
    engine.release()
    for name, response in zip(names, responses, strict=True):
        assert_answer(response, name, expected[name])
    assert_answer(of_base.result(), MODEL, reference(base, LONG))
    assert len(engine.command(LOADED_ADAPTERS_PATH)["names"]) == MAX_LOADED


def test_a_running_request_keeps_its_adapter_through_a_change_of_the_files_and_a_pause(
    engine, files, make_adapter, pool
):
    base, path, new_path = files / "model", make_adapter(1), make_adapter(2)
    old, new = (reference(base, LONG, adapter=each) for each in (path, new_path))
    set_adapters(engine, sql=path)
    with_old = begin(engine, pool, ask_adapter, "sql")
    assert engine.pause() == 1
    engine.release()
    engine.sleep()
    shutil.copytree(new_path, path, dirs_exist_ok=True)
    set_adapters(engine, sql=path)
    engine.wake()
    assert_answer(ask_adapter(engine, "sql", LONG), "sql", new)
    assert_answer(with_old.result(), "sql", old)


def test_files_that_change_without_a_new_table_never_give_other_weights(
    engine, files, make_adapter
):
    paths = {name: make_adapter(seed) for seed, name in enumerate(["loaded", "changed", "gone"])}
    others = {f"other-{seed}": make_adapter(seed) for seed in range(10, 10 + SLOTS)}
    expected = reference(files / "model", adapter=paths["loaded"])
    set_adapters(engine, **paths, **others)
    assert_answer(ask_adapter(engine, "loaded"), "loaded", expected)
    shutil.copytree(paths["gone"], paths["changed"], dirs_exist_ok=True)
    shutil.rmtree(paths["gone"])
    (paths["loaded"] / "adapter_model.safetensors").write_bytes(b"")
    for name in ("changed", "gone"):
        assert ask_adapter(engine, name).json()["error"]["code"] == "adapter_failed"

    # These take all of the slots, so that vLLM has to copy the loaded adapter to one again.
    assert all(ask_adapter(engine, name).status_code == 200 for name in others)
    assert_answer(ask_adapter(engine, "loaded"), "loaded", expected)


BAD_ADAPTERS = {
    "do not have the shape": lambda name, tensor: (name, tensor[:, :4].clone()),
    "vLLM refuses it": lambda name, tensor: (name, tensor.repeat(1, 2)),
    "cannot adapt in its base": lambda name, tensor: (name.replace(".1.", ".7."), tensor),
}


@pytest.mark.parametrize("reason", BAD_ADAPTERS)
def test_an_adapter_that_does_not_fit_fails_only_its_own_requests(
    engine, files, make_adapter, pool, reason
):
    bad, good = make_adapter(1), make_adapter(2)
    rewrite(
        bad / "adapter_model.safetensors",
        lambda tensors: dict(BAD_ADAPTERS[reason](*item) for item in tensors.items()),
    )
    set_adapters(engine, bad=bad, good=good)
    of_base = begin(engine, pool, ask, MODEL)
    assert reason in ask_adapter(engine, "bad").json()["error"]["message"]
    engine.release()
    base = files / "model"
    assert_answer(ask_adapter(engine, "good"), "good", reference(base, adapter=good))
    assert_answer(of_base.result(), MODEL, reference(base, LONG))


def test_a_swap_forgets_the_adapters_and_the_next_model_has_its_own(engine, files, make_adapter):
    path = make_adapter(1)
    set_adapters(engine, sql=path)
    assert ask_adapter(engine, "sql").status_code == 200
    engine.sleep()
    swap(engine, "tuned", files / "tuned")
    assert engine.command(LOADED_ADAPTERS_PATH)["names"] == []
    set_adapters(engine, sql=path)
    assert_answer(ask_adapter(engine, "sql"), "sql", reference(files / "tuned", adapter=path))


def test_a_swap_survives_the_paused_request_of_a_client_that_has_left(engine, files, make_adapter):
    set_adapters(engine, sql=make_adapter(1))
    address = engine.requests.base_url
    engine.hold()
    with socket.create_connection((address.host, address.port)) as connection:
        headers = {SECRET_HEADER: SECRETS["inference"], ADAPTER_HEADER: "sql"}
        connection.sendall(post(COMPLETIONS, completion("sql", LONG), headers))
        engine.step(4)
        assert engine.pause() == 1
        engine.release()
        engine.sleep()
    swap(engine, MODEL, files / "model", image=engine.base_image, wake=False)
    swap(engine, "tuned", files / "tuned")
    assert_answer(ask(engine, "tuned"), "tuned", reference(files / "tuned"))


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_an_adapter_of_the_embeddings_leaves_the_base_alone(engine, files, make_adapter, pool):
    import torch

    base, path = files / "model", make_adapter(1)
    config = json.loads((path / "adapter_config.json").read_text())
    config["target_modules"] += ["embed_tokens"]
    (path / "adapter_config.json").write_text(json.dumps(config))
    sizes = json.loads((base / "config.json").read_text())
    shapes = {"A": (config["r"], sizes["vocab_size"]), "B": (sizes["hidden_size"], config["r"])}
    generator = torch.Generator().manual_seed(0)
    prefix = "base_model.model.model.embed_tokens.lora_embedding_"
    added = {prefix + key: torch.randn(shapes[key], generator=generator) / 4 for key in shapes}
    rewrite(path / "adapter_model.safetensors", lambda tensors: tensors | added)
    expected = reference(base, adapter=path)
    set_adapters(engine, sql=path)
    of_base = begin(engine, pool, ask, MODEL)
    of_adapter = pool.submit(ask_adapter, engine, "sql")
    engine.wait_until_pausable(2)
    engine.release()
    assert_answer(of_adapter.result(), "sql", expected)
    assert_answer(of_base.result(), MODEL, reference(base, LONG))


@pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings=True`")
def test_the_log_probabilities_of_each_prompt_come_from_its_own_adapter_of_the_output_layer(
    engine, files, make_adapter, pool
):
    base = files / "model"
    paths = {f"head-{seed}": make_adapter(seed, targets=["embed_tokens"]) for seed in (1, 2)}
    for path in paths.values():  # The output layer has the shape of the embeddings.
        config = path / "adapter_config.json"
        config.write_text(config.read_text().replace("embed_tokens", "lm_head"))
        rewrite(
            path / "adapter_model.safetensors",
            lambda tensors: {
                name.replace("model.embed_tokens", "lm_head"): tensor
                for name, tensor in tensors.items()
            },
        )
    expected = {name: reference(base, adapter=paths.get(name)) for name in (MODEL, *paths)}
    set_adapters(engine, **paths)

    def score(name):
        # Two prompts in one request are scored in one step, and so at different rows.
        body = completion(name, 1) | {"prompt": [PROMPT + expected[name].text] * 2, "echo": True}
        headers = {ADAPTER_HEADER: name} if name in paths else {}
        return engine.requests.post(COMPLETIONS, json=body, headers=headers).json()["choices"]

    running = [begin(engine, pool, ask, MODEL), pool.submit(ask_adapter, engine, "head-1", LONG)]
    engine.wait_until_pausable(len(running))
    engine.step(4)
    names = list(expected) * 2
    scores = pool.map(score, names)
    engine.wait_until_pausable(len(running) + len(names))
    engine.release()
    for name, choices in zip(names, scores, strict=True):
        for choice in choices:
            logprobs = choice["logprobs"]["token_logprobs"][len(PROMPT) : -1]
            assert logprobs == pytest.approx(expected[name].logprobs, abs=1e-3)
    assert_answer(running[1].result(), "head-1", reference(base, LONG, adapter=paths["head-1"]))


def test_overwriting_the_files_of_lora_modules_changes_no_answer(engine, files, make_adapter):
    path = files / "static"
    expected = reference(files / "model", adapter=path)  # It is cached for the other tests.
    shutil.copytree(make_adapter(1), path, dirs_exist_ok=True)
    set_adapters(engine, **{f"a{seed}": make_adapter(seed) for seed in range(2, 2 + MAX_LOADED)})
    for seed in range(2, 2 + MAX_LOADED):  # With vLLM's own limit, these would push it out.
        assert ask_adapter(engine, f"a{seed}").status_code == 200
    assert_answer(ask(engine, "static"), "static", expected)


def test_the_header_chooses_the_adapter_and_without_it_lora_modules_answer(
    engine, files, make_adapter
):
    base, path = files / "model", make_adapter(1)
    set_adapters(engine, sql=path)
    headers = {ADAPTER_HEADER: "sql"}
    # After so large a body, uvicorn may pass the request's context on to the connection's next one.
    body = completion(MODEL) | {"user": "x" * 2**20}
    response = engine.requests.post(COMPLETIONS, json=body, headers=headers)
    assert_answer(response, "sql", reference(base, adapter=path))
    assert_answer(ask(engine, "static"), "static", reference(base, adapter=files / "static"))
    assert ask(engine, "sql").status_code == 404

    messages = [{"role": "user", "content": "Hello"}]
    chat = {"model": "sql", "messages": messages, "max_tokens": 2, "stream": True}
    stream = engine.requests.post("/v1/chat/completions", json=chat, headers=headers)
    events = [line[len("data: ") :] for line in stream.iter_lines() if line.startswith("data: {")]
    assert {json.loads(event)["model"] for event in events} == {"sql"}
