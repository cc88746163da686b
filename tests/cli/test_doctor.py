"""`fma doctor` names what is wrong with a machine, and goes on with its other checks."""


def test_it_fails_on_an_interpreter_that_lacks_vllm(fma, tmp_path):
    (tmp_path / "python").write_text("#!/bin/sh\n")
    (tmp_path / "python").chmod(0o755)
    (tmp_path / "c.yaml").write_text("models: {a: m}\nengines: {vllm: {python: ./python}}")
    code, output = fma("doctor", "c.yaml")
    assert code == 1
    assert "fail ./python has no vLLM" in output
    assert "ok   Python 3." in output


def test_it_names_a_lost_gpu_and_still_checks_the_other(fma, monkeypatch, two_gpus):
    monkeypatch.setenv("LOST_GPU", "0")
    output = fma("doctor").output
    assert "fail GPU 0 is not used" in output
    assert "ok   GPU 1: " in output
