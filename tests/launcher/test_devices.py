"""GPUs are found through NVML, and `fma doctor` reports the settings that would break engines."""

import shutil
from types import SimpleNamespace

import pytest

from fma_ray import devices
from fma_ray.cli import doctor
from fma_ray.errors import FmaError
from testkit.doubles.nvml import pynvml

pytestmark = pytest.mark.usefixtures("nvml")


def test_gpus_are_found_by_index_or_by_uuid():
    assert [gpu.id for gpu in devices.find_gpus(["1", "GPU-aa"])] == ["GPU-bbbb-1", "GPU-aaaa-0"]
    with pytest.raises(FmaError, match="none of them is '7'"):
        devices.find_gpus(["7"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "function", "faulty", "expected"),
    [
        (pynvml, "nvmlDeviceGetComputeMode", lambda _: 3, "nvidia-smi -i 0 -c DEFAULT"),
        (pynvml, "nvmlDeviceGetMigMode", lambda _: (1, 1), "has MIG on"),
        (pynvml, "nvmlSystemGetCudaDriverVersion", lambda: 12080, "supports only CUDA 12"),
        (shutil, "which", lambda *_, **__: None, "no C compiler"),
    ],
)
def test_the_doctor_finds_the_usual_first_failures(monkeypatch, module, function, faulty, expected):
    def is_reported():
        return any(expected in finding.text for finding in doctor.examine())

    cuda_runtime = SimpleNamespace(name="nvidia-cuda-runtime", version="13.0.96")
    monkeypatch.setattr("importlib.metadata.distributions", lambda: [cuda_runtime])
    monkeypatch.setattr(shutil, "which", lambda program, **_: program)
    assert not is_reported()
    monkeypatch.setattr(module, function, faulty)
    assert is_reported()
