"""The types of the config's values, each with the function that checks or converts it.

A ValueError's message is printed after the key, as in "models.a.engine: should be ...".
"""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from fma_ray.cli_flags import flag_name
from fma_ray.config import command, shell_words
from fma_ray.config.shares import parse_share
from fma_ray.engines.driver_registry import BUILT_IN
from fma_ray.units import parse_bytes, parse_percent, parse_seconds

_WEEK_S = 7 * 24 * 3600


class CrossKeyError(ValueError):
    """A mistake that shows only when keys are compared. `path` leads to the key to report.

    Without it, pydantic would report the whole section.
    """

    def __init__(self, path: tuple[str | int, ...], message: str) -> None:
        super().__init__(message)
        self.path = path


def is_model_name(name: str) -> bool:
    # Names go on engines' command lines, where a leading dash would make a flag.
    return 0 < len(name) <= 256 and name.isprintable() and not name.startswith("-")


def _check_text(text: str) -> str:
    # Text goes into command lines and environments, which cannot hold this character.
    if "\0" in text:
        raise ValueError("should hold no NUL character")
    return text


def _check_model_name(name: str) -> str:
    if not is_model_name(name):
        raise ValueError("should be 1 to 256 printable characters, and not start with a dash")
    return name


def _check_engine_name(engine: str) -> str:
    names = ("auto", *BUILT_IN)
    if engine not in names and not re.fullmatch(r"(?!\d)\w+([.:](?!\d)\w+)+", engine):
        raise ValueError(
            f"should be {', '.join(names)}, or an import path such as my_package.engines:MyEngine"
        )
    return engine


def _check_namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError("should be a namespace's name: lower-case letters, digits and dashes")
    return name


def _check_share(value: Any) -> str:
    parse_share(str(value))
    return str(value).strip()


def _check_size(value: Any) -> str:
    parse_bytes(value)
    return str(value).strip()


def _check_percent_or_size(value: Any) -> str:
    parse = parse_percent if "%" in str(value) else parse_bytes
    try:
        parse(value)
    except ValueError:
        raise ValueError("should be a percentage under 100, or a size such as 200GiB") from None
    return str(value).strip()


def _normalize_percent_or_auto(value: Any) -> str:
    """Spell a percentage in one way, so that `10.0 %` and `10%` compare as equal."""
    if value == "auto":
        return "auto"
    digits = f"{parse_percent(value) * 100:f}".rstrip("0").rstrip(".")
    return f"{digits}%"


def _normalize_origin(text: str) -> str:
    """Spell an origin as a browser sends it: in lower case, and without a default port."""
    origin = text.strip().lower().removesuffix("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://(\[[0-9a-f:.]+\]|[a-z0-9._-]+)(:\d+)?", origin):
        raise ValueError("should be a scheme and a host, such as https://chat.example.com, or *")
    return re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin)


def _parse_gpu_count(value: Any) -> Literal["all"] | float:
    if value == "all":
        return "all"
    if re.fullmatch(r"[1-9]\d*(\.0+)?|0?\.\d{1,4}", str(value)) and float(value) > 0:
        return float(value)
    raise ValueError("should be all, a whole number of GPUs, or a fraction of one such as 0.5")


def _split_args(value: Any) -> Any:
    """Split a string into words, and also each `--flag value` item of a list."""
    if isinstance(value, str):
        return shell_words.split(value)
    if not isinstance(value, list):
        return value
    words: list[object] = []
    for item in value:
        if isinstance(item, str) and " " in flag_name(item):
            words += shell_words.split(item)
        else:
            words.append(item)
    return words


def _split_command(value: Any) -> Any:
    return shell_words.split(value) if isinstance(value, str) else value


def _auto_to_none(value: Any) -> Any:
    return None if str(value).strip() == "auto" else value


def _never_to_none(value: Any) -> Any:
    return None if value == "never" else value


def _positive_or_never(value: Any) -> Any:
    # These two are refused, because some tools mean "never" by them and others mean "at once".
    if str(value).strip() in ("0", "-1"):
        raise ValueError("should be a duration above 0, such as 5m, or never")
    return _never_to_none(value)


def _false_to_off(value: Any) -> Any:
    # Helm reads an unquoted `off` as false.
    return "off" if value in (False, "false") else value


def _string_to_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_check_text)]
NonEmptyText = Annotated[Text, Field(min_length=1)]
ModelName = Annotated[str, AfterValidator(_check_model_name)]
ModelNames = Annotated[list[ModelName], BeforeValidator(_string_to_list)]
EngineName = Annotated[str, AfterValidator(_check_engine_name)]
Args = Annotated[list[Text], BeforeValidator(_split_args)]
Command = Annotated[list[Text], BeforeValidator(_split_command)]
HealthPath = Annotated[str, AfterValidator(command.check_health)]
Origins = Annotated[
    list[Annotated[str, AfterValidator(_normalize_origin)]], BeforeValidator(_string_to_list)
]

Seconds = Annotated[
    float,
    BeforeValidator(parse_seconds),
    Field(le=_WEEK_S),
    WithJsonSchema({"type": ["string", "number"]}),
]
PositiveSeconds = Annotated[Seconds, Field(gt=0)]
SecondsOrNever = Annotated[PositiveSeconds | None, BeforeValidator(_positive_or_never)]
TimeoutOrNever = Annotated[Seconds | None, BeforeValidator(_never_to_none)]  # It may be 0.

# Unlike the others, this one may be longer than a week.
AgeOrNever = Annotated[
    Annotated[
        float,
        BeforeValidator(parse_seconds),
        Field(gt=0),
        WithJsonSchema({"type": ["string", "number"]}),
    ]
    | None,
    BeforeValidator(_positive_or_never),
]

# These four stay as text, so that messages and stored configs show them as they were written.
ShareText = Annotated[str, BeforeValidator(_check_share)]
SizeText = Annotated[str, BeforeValidator(_check_size)]
PercentOrSize = Annotated[str, BeforeValidator(_check_percent_or_size)]
PercentOrAuto = Annotated[str, BeforeValidator(_normalize_percent_or_auto)]
ShareOrAuto = Annotated[ShareText | None, BeforeValidator(_auto_to_none)]
GpuCount = Annotated[Literal["all"] | float, BeforeValidator(_parse_gpu_count)]

Namespace = Annotated[str, AfterValidator(_check_namespace)]
SchedulerName = Annotated[str, Field(pattern=r"^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$")]
FractionAnnotations = Annotated[Literal["off", "plain", "cdi"], BeforeValidator(_false_to_off)]
