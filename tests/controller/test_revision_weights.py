"""Every engine of a model serves the same exact weights, until an apply changes them."""

import asyncio
import os
import shutil
from subprocess import run

import pytest
from huggingface_hub import scan_cache_dir

from fma_ray import devices
from fma_ray.config import Config, ConfigError
from fma_ray.controller.controller import Controller
from fma_ray.model_files.identity import identify
from testkit.doubles.hub import model_hub
from testkit.processes import FMA, environment
from testkit.stack import eventually, instant, stack

pytestmark = pytest.mark.slow

TWO_SLOTS = devices.cpu_slots(2, "test")


def reader(model, **fields):
    """Return the config of a model whose engine answers with the text of its weights."""
    return {"model": str(model), "engine": "testkit.doubles.reader:ReaderEngine", **fields}


def write_weights(path, weights):
    """Make `path` a model's directory whose weights are the text `weights`, and return it."""
    path.mkdir(exist_ok=True)
    (path / "model.safetensors").write_text(weights)
    return path


async def weights(server, model="a"):
    """Return the weights that answer for `model`, or else the error's message."""
    response = (await server.ask(model)).json()
    return response.get("weights") or response["error"]["message"]


async def restart_engine(server):
    await server.controller.admin.stop("a")


def overwrite(path):
    write_weights(path, "v2")


def overwrite_and_keep_the_time(path):
    before = (path / "model.safetensors").stat()
    write_weights(path, "v2")
    os.utime(path / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


def rename_a_file(path):
    (write_weights(path.with_name("new"), "v2") / "model.safetensors").replace(
        path / "model.safetensors"
    )


def rename_the_directory(path):
    path.rename(path.with_name("old"))
    write_weights(path, "v2")


@pytest.mark.parametrize(
    "change", [overwrite, overwrite_and_keep_the_time, rename_a_file, rename_the_directory]
)
async def test_new_files_are_served_only_after_an_apply_that_shows_them(tmp_path, change):
    models = {"a": reader(write_weights(tmp_path / "f", "v1"))}
    async with stack(tmp_path, models) as server:
        assert await weights(server) == "v1"
        change(tmp_path / "f")
        await restart_engine(server)
        for _ in range(2):  # The first finds it out at its start, and the second at its fetch.
            with pytest.raises(Exception, match=r"files have changed.*`fma apply`"):
                await server.controller.admin.wake("a")
        assert str(tmp_path) not in await weights(server)
        [shown] = (await server.apply(models)).json()["changes"]
        assert (shown["kind"], shown["details"][0][:15]) == ("replace", "weights: files ")
        assert await weights(server) == "v2"
        assert (await server.apply(models)).json() == {"changes": []}


async def test_a_link_that_is_pointed_elsewhere_changes_no_replica_until_an_apply(tmp_path):
    link = tmp_path / "current"
    link.symlink_to(write_weights(tmp_path / "1", "v1"))
    async with stack(tmp_path, {"a": reader(link)}, held=TWO_SLOTS) as server:
        assert await weights(server) == "v1"
        link.unlink()
        link.symlink_to(write_weights(tmp_path / "2", "v2"))
        await restart_engine(server)
        assert await weights(server) == "v1"
        before = (await server.controller.admin.status()).models[0].weights
        assert (await server.apply({"a": reader(link, replicas={"min": 2})})).is_success
        assert (await server.controller.admin.status()).models[0].weights not in (before, None)

        async def both_awake():
            engines = (await server.controller.admin.status()).launchers[0].engines
            return [engine.state for engine in engines] == ["awake", "awake"]

        await eventually(both_awake)
        assert {await weights(server) for _ in range(10)} == {"v2"}


async def test_notes_and_a_trainers_files_are_no_change(tmp_path):
    models = {"a": reader(write_weights(tmp_path / "f", "v1"))}
    async with stack(tmp_path, models) as server:
        await server.ask("a")
        for name in ("README.md", "results.json", "optimizer.pt", "model.safetensors.part"):
            (tmp_path / "f" / name).write_text("more")
        for name in (
            "model-F16.gguf",
            "eval_config.json",
            "eval_tokens.json",
            "train.py",
            "last.pt",
        ):
            (tmp_path / "f" / name).write_text("more")
        write_weights(tmp_path / "f", "v1")
        for name in ("checkpoint-500", "20260101_1200"):
            write_weights(tmp_path / "f" / name, "v2")
        (tmp_path / "f" / "model.safetensors").chmod(0o400)
        await restart_engine(server)
        assert await weights(server) == "v1"
        assert (await server.apply(models)).json() == {"changes": []}


async def test_files_that_change_while_an_engine_loads_are_never_served(tmp_path):
    model = reader(write_weights(tmp_path / "f", "v1"), args=["--hold", str(tmp_path / "go")])
    async with stack(tmp_path, {"a": model}) as server:
        asked = asyncio.create_task(weights(server))
        await server.until("a", message="The weights have been read.")
        overwrite(tmp_path / "f")
        (tmp_path / "go").touch()
        assert "its files have changed" in await asked


async def test_a_directory_that_has_never_served_is_fixed_without_an_apply(tmp_path):
    async with stack(tmp_path, {"a": reader(write_weights(tmp_path / "f", "broken"))}) as server:
        assert "failed to start" in await weights(server)
        write_weights(tmp_path / "f", "v1")
        await server.controller.admin.wake("a")
        assert await weights(server) == "v1"


async def test_broken_new_files_leave_the_old_engine_serving_though_its_own_are_gone(tmp_path):
    models = {"a": reader(write_weights(tmp_path / "f", "v1"))}
    async with stack(tmp_path, models) as server:
        await server.ask("a")
        write_weights(tmp_path / "f", "broken")
        assert "these weights are broken" in (await server.apply(models)).text
        assert await weights(server) == "v1"
        shutil.rmtree(tmp_path / "f")
        assert "a: there is no directory" in (await server.apply(models)).text
        assert (await server.apply(models | {"b": instant()})).is_success
        assert await weights(server) == "v1"


async def test_a_trial_does_not_evict_the_sleeper_that_has_the_only_copy_of_the_old_weights(
    tmp_path,
):
    models = {"a": reader(write_weights(tmp_path / "f", "v1")), "b": instant()}
    budgets = {"sleepers_per_gpu": 1}
    async with stack(tmp_path, models, budgets=budgets) as server:
        for name in "abbb":
            await server.ask(name)
        write_weights(tmp_path / "f", "broken")
        assert "go on serving" in (await server.apply(models, budgets=budgets)).text
        assert await weights(server) == "v1"


async def test_an_apply_says_so_if_the_old_revision_cannot_come_back(tmp_path):
    models, budgets = {"a": reader(write_weights(tmp_path / "f", "v1"))}, {"sleepers_per_gpu": 0}
    async with stack(tmp_path, models, budgets=budgets) as server:
        await server.ask("a")
        write_weights(tmp_path / "f", "broken")
        message = (await server.apply(models, budgets=budgets)).text
        assert (
            "The previous revision of a does not serve either: Model 'a' cannot start: its files"
            in message
        )


@pytest.mark.parametrize("file", ["tokenizer.json", "1_Pooling/config.json", "modeling_own.py"])
def test_a_change_to_anything_else_that_an_engine_reads_counts(tmp_path, file):
    (write_weights(tmp_path, "v1") / "config.json").write_text('{"auto_map": {}}')
    before = identify([tmp_path])
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / file).write_text("more")
    assert identify([tmp_path]).contents != before.contents


def test_an_edit_that_the_samples_miss_shows_in_the_time(tmp_path):
    before = identify([write_weights(tmp_path, "0" * 2**21)])
    os.utime(write_weights(tmp_path, "0" * (2**21 - 1) + "1") / "model.safetensors", (1, 1))
    after = identify([tmp_path])
    assert (after.contents, after.times == before.times) == (before.contents, False)


async def test_a_controller_that_has_no_record_learns_the_weights_from_the_engines(tmp_path):
    async with stack(tmp_path, {"a": reader(write_weights(tmp_path / "f", "v1"))}) as server:
        await server.ask("a")
        overwrite(tmp_path / "f")
        successor = Controller(server.config)
        successor.launchers.expect({"launcher"})
        attached = asyncio.create_task(successor.attach("launcher", "node", server.launcher))
        [change] = await successor.admin.apply(server.config, dry_run=True)
        assert change.kind == "replace"
        attached.cancel()


async def test_a_branch_that_moves_changes_nothing_until_an_apply(tmp_path):
    models = {"a": reader("org/model")}
    async with model_hub(tmp_path / "cache") as hub, stack(tmp_path, models, env=hub.env) as server:
        first = hub.push("org/model", "v1")
        assert await weights(server) == "v1"
        second = hub.push("org/model", "v2")
        await restart_engine(server)
        shutil.rmtree(tmp_path / "cache")
        with pytest.raises(Exception, match="failed to start"):
            await server.controller.admin.wake("a")
        await server.controller.admin.wake("a")
        assert await weights(server) == "v1"
        [shown] = (await server.apply(models)).json()["changes"]
        assert shown["details"] == [f"weights: commit {first[:12]} -> commit {second[:12]}"]
        assert await weights(server) == "v2"
        [repository] = scan_cache_dir(tmp_path / "cache").repos
        assert repository.refs["main"].commit_hash == second
        await server.controller.admin.stop("a")
        hub.push("org/model", "broken")
        assert "these weights are broken" in (await server.apply(models)).text
        assert await weights(server) == "v2"
        hub.failure = 503
        assert (await server.apply(models)).json() == {"changes": []}
        assert (await server.apply({"renamed": models["a"]})).is_success
        assert await weights(server, "renamed") == "v2"


async def test_an_added_name_has_to_resolve_and_keeps_the_commit_of_its_apply(tmp_path):
    models = {"a": reader(write_weights(tmp_path / "f", "local"))}
    async with model_hub(tmp_path / "cache") as hub, stack(tmp_path, models, env=hub.env) as server:
        hub.push("org/model", "v1")
        cause = "b: org/modle is not a local directory, and could not be fetched from the model hub"
        for dry_run in (True, False):
            response = await server.apply(models | {"b": reader("org/modle")}, dry_run)
            assert response.status_code == 400
            assert cause in response.text
        assert (await server.apply(models | {"b": reader("org/model")})).is_success
        assert not (tmp_path / "cache").exists()
        hub.push("org/model", "v2")
        assert await weights(server, "b") == "v1"


async def test_check_and_apply_say_which_repositories_hold_no_model(tmp_path):
    repositories = {
        "org/quantized": (["config.json", "q4.gguf"], "holds only GGUF files"),
        "org/onnx": (["config.json", "model.onnx"], "has no .safetensors or .bin weights"),
        "org/diffusion": (["unet/config.json", "unet/model.safetensors"], "has no config.json"),
    }
    async with (
        model_hub(tmp_path / "cache") as hub,
        stack(tmp_path, {"a": instant()}, env=hub.env) as server,
    ):

        async def check(*names):
            command, env = [FMA, "check", *names], environment(**hub.env, COLUMNS="999")
            done = await asyncio.to_thread(run, command, env=env, capture_output=True, text=True)
            return done.returncode, done.stderr

        hub.push("org/model", "v1")
        for name, (files, _) in repositories.items():
            hub.push(name, name, files)
        refused = await server.apply(
            {name: {"model": name, "engine": "torch", "env": hub.env} for name in repositories}
        )
        code, message = await check(*repositories)
        assert (code, refused.status_code) == (1, 400)
        for name, (_, cause) in repositories.items():
            assert (f"{name} {cause}" in message, f"{name} {cause}" in refused.text) == (True, True)
        # If an adapter was not known as one when the config was read, a launcher finds it out.
        hub.push("org/lora", "lora", ["adapter_config.json", "adapter_model.safetensors"])
        config = Config.model_validate({"models": {"a": {"model": "org/lora", "engine": "torch"}}})
        with pytest.raises(ConfigError, match="org/lora holds a LoRA adapter, not a whole"):
            await server.controller.admin.apply(config)
        assert await check("org/model") == (0, "")
        _, message = await check("org/modle")
        assert "org/modle is not a local directory, and could not be fetched" in message


async def test_the_cache_serves_when_a_proxy_refuses(tmp_path):
    async def refuse(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 403 Forbidden\r\ncontent-length: 0\r\n\r\n")
        writer.close()

    async with (
        await asyncio.start_server(refuse, "127.0.0.1") as proxy,
        model_hub(tmp_path / "cache") as hub,
    ):
        url = f"http://127.0.0.1:{proxy.sockets[0].getsockname()[1]}"
        blocked = {"HF_ENDPOINT": "https://127.0.0.1:1", "NO_PROXY": "", "no_proxy": ""}
        blocked |= {"HTTPS_PROXY": url, "https_proxy": url}
        models = {"open": reader("org/model"), "a": reader("org/model", env=blocked)}
        models["absent"] = reader("org/absent", env=blocked)
        hub.push("org/model", "v1")
        async with stack(tmp_path, models, env=hub.env) as server:
            assert [await weights(server, name) for name in ("open", "a")] == ["v1", "v1"]
            assert "org/absent is not a local directory" in await weights(server, "absent")
            assert "ProxyError" in await server.log("absent")
            assert "Traceback" not in await server.log("absent")
