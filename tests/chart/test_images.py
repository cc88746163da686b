"""Checks the images' recipe without building them. `make check-images` checks the real ones."""

import re
import runpy
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testkit.distributions import link_requirements
from testkit.helm import Release
from testkit.kind import traffic
from testkit.processes import ROOT, environment, running, unused_port, wait_for

DOCKERFILE = (ROOT / "docker/Dockerfile").read_text()
CONTEXT = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.M)
LIST_REQUIREMENTS = runpy.run_path(ROOT / "docker/list_requirements.py")["list_requirements"]
REQUIREMENTS = LIST_REQUIREMENTS(ROOT / "pyproject.toml")
PYTHON = [sys.executable, "-S"]  # It sees only the packages in PYTHONPATH.


def environment_of(image, directory):
    """Return the variables with which PYTHON sees only an image's requirements and our files."""
    link_requirements(REQUIREMENTS[image], directory)
    for name in CONTEXT:
        (directory / name).symlink_to(ROOT / name)
    return environment(PYTHONPATH=str(directory))


def try_get(url):
    with suppress(httpx.TransportError):
        return httpx.get(url, verify=False)


def pins(path):
    found = re.findall(r"^(\S+) ?==(\S+)", (ROOT / path).read_text(), re.M)
    return {canonicalize_name(name): version for name, version in found}


def steps_of(stage):
    return re.search(rf" AS {stage}\n(.*?)(^FROM |\Z)", DOCKERFILE, re.M | re.S)[1]


@pytest.mark.slow
def test_the_slim_image_runs_both_pod_programs_with_nothing_large(tmp_path):
    env = environment_of("slim", tmp_path)
    assert not (tmp_path / "ray").exists()
    ports = {name: str(unused_port()) for name in ("PROBES_PORT", "SPI_PORT", "PROVIDER_PORT")}
    env |= ports | {"POD_IP": "127.0.0.1", "NVIDIA_VISIBLE_DEVICES": "GPU-a"}
    env |= {"PROVIDER_SECRET": str(tmp_path)}
    fma = [*PYTHON, "-m", "fma_ray"]
    with (
        running([*fma, "requester"], tmp_path / "requester.log", env, tmp_path),
        running([*fma, "provider"], tmp_path / "provider.log", env, tmp_path),
    ):
        stub = f"http://127.0.0.1:{ports['SPI_PORT']}/v1/dual-pods/accelerators"
        assert wait_for(lambda: try_get(stub)).json() == ["GPU-a"]
        wait_for(lambda: try_get(f"http://127.0.0.1:{ports['PROVIDER_PORT']}/fma/ready"))


@pytest.mark.slow
def test_the_cpu_image_has_the_application_and_the_bridge(tmp_path):
    script = """
import importlib.util
import actors.app, k8s_bridge.bridge, k8s_bridge.uninstall

assert not importlib.util.find_spec("pytest"), "The development environment is visible."
print(actors.app.__file__)
"""
    env = environment_of("cpu", tmp_path)
    found = subprocess.check_output([*PYTHON, "-c", script], cwd=tmp_path, env=env, text=True)
    assert found.startswith(str(tmp_path))


def test_the_gpu_images_pins_suit_the_package_and_the_head():
    gpu = pins("docker/constraints-gpu.txt")
    head = pins("constraints.txt")
    for needed in map(Requirement, REQUIREMENTS["gpu"]):
        assert gpu[canonicalize_name(needed.name)] in needed.specifier
    assert [name for name in ("ray", "pydantic", "msgspec") if gpu[name] != head[name]] == []


def test_pip_has_no_reason_to_replace_condas_torch_with_a_cuda_build():
    assert pins("docker/constraints-conda.txt")["pytorch"] == pins("constraints.txt")["torch"]


@pytest.mark.parametrize("stage", ["wheel", "slim", "cpu", "gpu"])
def test_no_step_after_the_source_downloads_anything(stage):
    _, after_source = re.split(r"^COPY (?:\.|--from=wheel) .*", steps_of(stage), flags=re.M)
    [command] = re.findall(r"^RUN (.*)", after_source, re.M)
    assert re.fullmatch(r"pip [^&;]*--no-index [^&;]*", command)


@pytest.mark.parametrize("image", ["slim", "cpu", "gpu"])
def test_an_image_names_its_user_by_number_as_run_as_non_root_requires(image):
    assert re.findall(r"^USER (.*)", steps_of(image), re.M) == ["1000:1000"]


def test_every_file_that_the_dockerfile_copies_is_in_its_context():
    copies = re.findall(r"^COPY (?!--from|\. )(.*) \S+$", DOCKERFILE, re.M)
    files = " ".join(copies).split()
    assert "constraints.txt" in files
    assert [name for name in files if not (ROOT / name).exists()] == []
    assert [name for name in files if name.partition("/")[0] not in CONTEXT] == []


@pytest.mark.parametrize(
    ("package", "cuda", "complaint"),
    [
        ("nvidia_ml_py", None, ""),
        ("nvidia_cublas", None, "it got nvidia-cublas."),
        ("triton", None, "it got triton."),
        ("torch", "13.0", "it got torch for CUDA 13.0."),
    ],
)
def test_cuda_fails_the_cpu_images_build(tmp_path, package, cuda, complaint):
    assert "python refuse_cuda.py" in steps_of("cpu")
    (tmp_path / "torch.py").write_text(f"class version: cuda = {cuda!r}")
    (tmp_path / f"{package}-1.dist-info").mkdir()
    (tmp_path / f"{package}-1.dist-info/METADATA").write_text(f"Name: {package}\n")
    command = [*PYTHON, ROOT / "docker/refuse_cuda.py"]
    done = subprocess.run(command, env={"PYTHONPATH": tmp_path}, capture_output=True, text=True)
    assert done.returncode == bool(complaint)
    assert complaint in done.stderr


def test_make_builds_and_pushes_the_images_that_the_chart_names():
    command = ["make", "--silent", "push-images", "BUILDER=echo", "REPOSITORY=example/fma"]
    output = subprocess.check_output(command, cwd=ROOT, env={"PATH": "/usr/bin:/bin"}, text=True)
    built = dict(re.findall(r"--platform linux/amd64 --target (\S+) --tag (\S+)", output))
    assert re.findall(r"^push (\S+)", output, re.M) == list(built.values())
    release = Release("--set", "image.repository=example/fma,kubernetes.enabled=true")
    assert release.pod("headgroup")["containers"][0]["image"] == built["cpu"]
    assert release.pod("gpu")["containers"][0]["image"] == built["gpu"]
    assert f"provider_image: {built['slim']}" in release.order["config"]


def test_the_kind_checks_release_needs_only_the_image_that_it_builds():
    release = Release("--values", ROOT / "testkit/kind/values.yaml")
    [image] = set(re.findall(r"'image': '(.*?)'", str(release.objects)))
    assert image.endswith(":check-cpu")


@pytest.mark.parametrize(
    ("status", "text", "outcome"),
    [
        (200, ': waiting\n\ndata: {"choices": []}\n\ndata: [DONE]\n\n', "ok"),
        (200, 'data: {"choices": []}\n\n', "error"),
        (200, 'data: {"error": {}}\n\ndata: [DONE]\n\n', "error"),
        (503, '{"error": {}}', "error"),
    ],
)
def test_the_kind_check_counts_only_a_whole_answer_as_one(monkeypatch, status, text, outcome):
    monkeypatch.setattr(httpx, "post", lambda *_, **__: httpx.Response(status, text=text))
    assert traffic.ask("url", "key", "model").startswith(outcome)
