"""A `model` that was copied from elsewhere is understood, or the error says what to write."""

import pytest

from fma_ray.config import from_arguments

NAME = "Qwen/Qwen2.5-7B"


def config_text(model, args="[]"):
    return f"models:\n  a:\n    model: '{model}'\n    args: {args}"


@pytest.mark.parametrize(
    ("written", "revision"),
    [
        (f" {NAME}\t", None),
        (f"{NAME}/", None),
        (f"https://huggingface.co/{NAME}", None),
        (f"https://huggingface.co/{NAME}/?library=vllm#usage", None),
        (f"https://huggingface.co/{NAME}.git", None),
        (f"https://huggingface.co/{NAME}/discussions/3", None),
        (f"https://huggingface.co/{NAME}/tree/main", None),
        (f"https://huggingface.co/{NAME}/tree/v1.0", "v1.0"),
        (f"https://huggingface.co/{NAME}/tree/refs%2Fpr%2F3", "refs/pr/3"),
        (f"https://huggingface.co/{NAME}/commit/0a1b2c", "0a1b2c"),
        (f"https://huggingface.co/{NAME}/blob/v2/config.json", "v2"),
        (f"https://huggingface.co/{NAME}/resolve/main/model.safetensors?download=true", None),
        (f"huggingface.co/{NAME}", None),
        (f"hf.co/{NAME}", None),
        (f"hf://{NAME}@v2", "v2"),
        (f"{NAME}@v2", "v2"),
        (f"huggingface/{NAME}", None),
        (f"hosted_vllm/{NAME}", None),
        (f"openai/{NAME}", None),
        ("models--Qwen--Qwen2.5-7B", None),
    ],
)
def test_each_way_to_copy_a_hub_name_is_understood(read, written, revision):
    model = read(config_text(written)).models["a"]
    assert (model.model, model.args) == (NAME, ["--revision", revision] if revision else [])
    [from_command_line] = from_arguments([written]).config.models.values()
    assert from_command_line == model


@pytest.mark.parametrize(
    "name", ["gpt2", "openai/whisper-tiny", "huggingface/x", "a/tree", "s3://b/m", "~/m", "./a:b"]
)
def test_a_plain_name_or_path_is_left_as_it_is(read, name):
    assert read(config_text(name)).models["a"].model == name


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("llama3:8b", "Ollama's library"),
        ("ollama/llama3", "Ollama's library"),
        ("https://ollama.com/library/llama3", "Ollama's library"),
        ("absent.gguf", "is not a file that exists"),
        ("s3://bucket/m.gguf", "is in an object store"),
        ("https://huggingface.co/datasets/org/d", "not a model's"),
        ("https://huggingface.co/org/m/tree/main/checkpoint-5", "a directory inside a repository"),
        ("https://example.com/m", "neither a hub name nor a directory"),
        ("Qwen / Qwen2.5-7B", "neither a hub name nor a directory"),
        ("models/absent/m", "neither a hub name nor a directory"),
        ("C:\\models\\m", "neither a hub name nor a directory"),
    ],
)
def test_a_name_that_cannot_be_served_is_refused_with_the_reason(refusal, written, expected):
    message = refusal(config_text(written))
    assert "c.yaml:3: models.a.model: " in message
    assert expected in message


@pytest.mark.parametrize(
    ("written", "name", "revision"),
    [
        ("org/m-GGUF", "org/m-GGUF", None),
        ("hf.co/org/m:Q4_K_M", "org/m:Q4_K_M", None),
        ("org/m-GGUF:Q8_0@v2", "org/m-GGUF:Q8_0", "v2"),
        ("org/m/q8/m-q8.gguf", "org/m/q8/m-q8.gguf", None),
        ("https://huggingface.co/org/m/blob/v2/m-q4.gguf", "org/m/m-q4.gguf", "v2"),
        ("https://hf.co/org/m/resolve/main/m-q4.gguf?download=true", "org/m/m-q4.gguf", None),
        ("./on-other-nodes.GGUF", "./on-other-nodes.GGUF", None),
    ],
)
def test_a_gguf_model_goes_to_llama_cpp(read, written, name, revision):
    model = read(config_text(written)).models["a"]
    assert (model.model, model.args) == (name, ["--revision", revision] if revision else [])
    assert model.driver.name == "llama.cpp"


@pytest.mark.parametrize(
    ("written", "name"),
    [("org/m", "org/m:latest"), ("org/m-GGUF", "org/m-GGUF"), ("/blobs/a", "/blobs/a")],
)
def test_any_repository_for_llama_cpp_is_looked_up_as_gguf(read, written, name):
    config = read(f"models: {{a: {{model: {written}, engine: llama.cpp}}}}")
    assert config.models["a"].model == name


def test_a_revision_in_the_name_must_agree_with_the_one_in_args(read, refusal):
    assert read(config_text("o/m@a", "--revision a")).models["a"].args == ["--revision", "a"]
    assert "Keep one" in refusal(config_text("o/m@a", "--revision b"))


@pytest.mark.parametrize(
    "written",
    [
        "hub/models--o--m",
        "hub/models--o--m/snapshots/abc",
        "./hub/models--o--m/snapshots/abc/config.json",
        "{}/hub/models--o--m/snapshots/abc/model-00001-of-00002.safetensors",
        "file://{}/hub/models--o--m",
    ],
)
def test_a_path_leads_to_the_models_directory(read, tmp_path, monkeypatch, written):
    directory = tmp_path / "hub/models--o--m/snapshots/abc"
    for path in (directory / "config.json", directory / "model-00001-of-00002.safetensors"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (directory.parents[1] / "refs").mkdir()
    (directory.parents[1] / "refs/main").write_text("abc")
    assert tmp_path / read(config_text(written.format(tmp_path))).models["a"].model == directory
    monkeypatch.chdir(tmp_path)
    [from_command_line] = from_arguments([written.format(tmp_path)]).config.models.values()
    assert tmp_path / from_command_line.model == directory
