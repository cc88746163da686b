"""A model as people copy it is understood, or the error says what to write."""

import pytest

from fma_ray.config import from_arguments

NAME = "Qwen/Qwen2.5-7B"


def config(model, args="[]"):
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
def test_a_hub_name(read, written, revision):
    model = read(config(written)).models["a"]
    assert (model.model, model.args) == (NAME, ["--revision", revision] if revision else [])
    [named] = from_arguments([written])[0].models.values()
    assert named == model


@pytest.mark.parametrize(
    "name", ["gpt2", "openai/whisper-tiny", "huggingface/x", "a/tree", "s3://b/m", "~/m", "./a:b"]
)
def test_a_name_that_is_right_stays(read, name):
    assert read(config(name)).models["a"].model == name


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("llama3:8b", "a name of Ollama's"),
        ("ollama/llama3", "a name of Ollama's"),
        ("https://ollama.com/library/llama3", "a name of Ollama's"),
        ("hf.co/org/m-GGUF:Q4_K_M", "is a GGUF model"),
        ("https://huggingface.co/org/m/blob/main/m-q4.gguf", "is a GGUF model"),
        ("https://huggingface.co/datasets/org/d", "not a model's"),
        ("https://huggingface.co/org/m/tree/main/checkpoint-5", "a folder inside a repository"),
        ("https://example.com/m", "neither a hub name nor a folder"),
        ("Qwen / Qwen2.5-7B", "neither a hub name nor a folder"),
        ("models/absent/m", "neither a hub name nor a folder"),
        ("C:\\models\\m", "neither a hub name nor a folder"),
    ],
)
def test_a_name_that_cannot_be_served(refusal, written, said):
    message = refusal(config(written))
    assert ("c.yaml:3: models.a.model: " in message, said in message) == (True, True), message


def test_two_revisions_are_one_too_many(read, refusal):
    assert read(config("o/m@a", "--revision a")).models["a"].args == ["--revision", "a"]
    assert "Keep one" in refusal(config("o/m@a", "--revision b"))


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
def test_a_path_leads_to_the_models_folder(read, tmp_path, monkeypatch, written):
    folder = tmp_path / "hub/models--o--m/snapshots/abc"
    for path in (folder / "config.json", folder / "model-00001-of-00002.safetensors"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    (folder.parents[1] / "refs").mkdir()
    (folder.parents[1] / "refs/main").write_text("abc")
    assert tmp_path / read(config(written.format(tmp_path))).models["a"].model == folder
    monkeypatch.chdir(tmp_path)
    [named] = from_arguments([written.format(tmp_path)])[0].models.values()
    assert tmp_path / named.model == folder
