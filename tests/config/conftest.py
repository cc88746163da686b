"""Fixtures that read a config from its text, as a command would read it from a file."""

import pytest

from fma_ray.config import ConfigError, from_data, load


@pytest.fixture
def read(tmp_path):
    """Give a function that loads a config, and checks that the server would read it alike."""

    def read(text):
        path = tmp_path / "c.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        config = load(path)
        assert from_data(config.model_dump()) == config
        return config

    return read


@pytest.fixture
def refusal(read):
    """Give a function that returns the error message for an invalid config."""

    def refusal(text):
        with pytest.raises(ConfigError) as caught:
            read(text)
        return caught.value.message

    return refusal
