import pytest

from fma_ray.config import ConfigError, from_data, load


@pytest.fixture
def read(tmp_path):
    """Load a config file, and see that the server makes the same of what it is sent."""

    def read(text):
        path = tmp_path / "c.yaml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        config = load(path)
        assert from_data(config.model_dump()) == config
        return config

    return read


@pytest.fixture
def refusal(read):
    def refusal(text):
        with pytest.raises(ConfigError) as caught:
            read(text)
        return caught.value.message

    return refusal
