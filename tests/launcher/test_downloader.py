"""When a download needs a process."""

from unittest.mock import Mock

from fma_ray.config import ModelConfig
from fma_ray.launcher.downloader import Downloader
from fma_ray.protocol.revision import Revision


async def test_a_whole_local_model_needs_no_process_once_its_runtime_has_worked(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    jobs = []

    async def run_reporting_job(runtime, job, log, prefer_fork):
        jobs.append(job)
        yield {"location": job.arguments["model"], "commit": ""}

    downloader = Downloader(Mock(run_reporting_job=run_reporting_job))

    async def needs_process(source, runtime, engine="vllm"):
        jobs.clear()
        revision = Revision(name="a", config=ModelConfig(model=str(source), engine=engine))
        options = {"source": str(source), "commit": "", "runtime": runtime, "log": Mock()}
        assert (await downloader.download(revision, **options)).location == str(source)
        return bool(jobs)

    runtime = Mock()
    assert await needs_process(tmp_path, runtime)
    assert not await needs_process(tmp_path, runtime)
    assert await needs_process(tmp_path, Mock())
    assert await needs_process(tmp_path / "absent", runtime)
    assert await needs_process("org/model", runtime)
    assert await needs_process(tmp_path, runtime, engine="module:OwnEngine")
