"""The race's models: their names, and their chat templates.

Every contestant must be sent the same request and turn it into the same prompt. So each model gets
a name that all of them accept, and a base model gets a chat template.
"""

import json
import sys
from collections.abc import Mapping
from pathlib import Path

_TEMPLATE_FILE = "chat_template.jinja"
# The two examples show a base model what an answer looks like.
_BASE_MODEL_TEMPLATE = (
    "Q: What is the capital of Spain?\nA: Madrid.\nQ: What is the capital of Italy?\nA: Rome.\n"
    "{% for message in messages %}"
    "{{ ('A: ' if message['role'] == 'assistant' else 'Q: ') + message['content'] + '\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}A:{% endif %}"
)


def as_chat_models(weights: Mapping[str, str], directory: Path) -> dict[str, str]:
    """Return model directories that all have a chat template, by short lower-case names."""
    models = {}
    for full_name, source in weights.items():
        name = Path(full_name).name.lower()
        if name in models:
            sys.exit(f"Two models in FMA_BENCH_MODELS are called {name}. Rename one's directory.")
        has_template = chat_template(Path(source)) is not None
        models[name] = (
            source if has_template else str(_add_template(Path(source), directory / name))
        )
    return models


def chat_template(model: Path) -> str | None:
    """Return the Jinja chat template of a model directory, if it has one."""
    if (model / _TEMPLATE_FILE).exists():
        return (model / _TEMPLATE_FILE).read_text()
    settings = model / "tokenizer_config.json"
    return json.loads(settings.read_text()).get("chat_template") if settings.exists() else None


def _add_template(source: Path, target: Path) -> Path:
    target.mkdir(parents=True)
    for file in source.iterdir():
        (target / file.name).symlink_to(file)
    (target / _TEMPLATE_FILE).write_text(_BASE_MODEL_TEMPLATE)
    return target
