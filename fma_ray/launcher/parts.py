"""This module builds the parts of a launcher, and connects them to each other."""

import secrets
from collections.abc import Mapping
from pathlib import Path

from fma_ray.capacity.policies import capacity_of
from fma_ray.capacity.pools import LauncherDevices, pools_of
from fma_ray.config import Config
from fma_ray.launcher import node
from fma_ray.launcher.adapter_finder import AdapterFinder
from fma_ray.launcher.adapter_tables import AdapterTables
from fma_ray.launcher.borrowing import BorrowingDeadline
from fma_ray.launcher.downloader import Downloader
from fma_ray.launcher.engine_client import create_session
from fma_ray.launcher.engine_table import EngineTable
from fma_ray.launcher.exits import ExitFeed
from fma_ray.launcher.fetcher import Fetcher
from fma_ray.launcher.local_files import LocalFiles
from fma_ray.launcher.locks import OperationLocks
from fma_ray.launcher.log_store import LogStore
from fma_ray.launcher.lora_ranks import LoraRanks
from fma_ray.launcher.memory.sizing import KvCacheSizer
from fma_ray.launcher.output_monitor import check_outputs_periodically
from fma_ray.launcher.profiler import SummaryReader
from fma_ray.launcher.runtime import RuntimeResolver
from fma_ray.launcher.sleeper_monitor import SleeperMonitor
from fma_ray.launcher.starter import EngineStarter
from fma_ray.launcher.stats import StatsFeed
from fma_ray.launcher.swapper import EngineSwapper
from fma_ray.launcher.switcher import EngineSwitcher
from fma_ray.launcher.zygote_pool import ZygotePool
from fma_ray.protocol.shares import Device
from fma_ray.tasks import Tasks


class LauncherParts:
    """The parts that `Launcher` calls. The arguments are those of `Launcher`.

    Create it inside a running event loop, because the periodic checks begin at once.
    """

    def __init__(
        self,
        config: Config,
        devices: list[Device],
        *,
        address: str,
        env: Mapping[str, str],
        log_directory: Path,
        directory: Path | None,
    ) -> None:
        self.hardware = node.describe(devices)
        image_directory = node.image_directory(env)
        self.free_disk_bytes = node.free_disk_bytes(image_directory)

        self.tasks = Tasks()
        self.session = create_session()
        self.locks = OperationLocks(devices)
        self.logs = LogStore(log_directory, env)
        self.stats = StatsFeed()
        self.exits = ExitFeed()
        self.engines = EngineTable(
            logs=self.logs, stats=self.stats, exits=self.exits, tasks=self.tasks
        )
        self.borrowing = BorrowingDeadline(self.engines)
        self.runtimes = RuntimeResolver(config.engines, devices, self.hardware, env, directory)
        # The random part keeps apart the logs of launchers that share a node.
        self.zygotes = ZygotePool(log_directory / f"fma-{secrets.token_hex(3)}")
        self.files = LocalFiles(directory or Path.cwd(), env)
        self.summaries = SummaryReader(self.files)
        self.downloader = Downloader(self.zygotes)
        self.adapter_finder = AdapterFinder(self.files, self.runtimes, self.zygotes)
        self.adapter_tables = AdapterTables(
            files=self.files,
            finder=self.adapter_finder,
            tasks=self.tasks,
            on_change=self.engines.update_adapters,
        )
        self.fetcher = Fetcher(
            files=self.files,
            downloader=self.downloader,
            runtimes=self.runtimes,
            logs=self.logs,
            hardware=self.hardware,
            adapters=self.adapter_tables,
            ranks=LoraRanks(self.adapter_tables, self.adapter_finder, self.runtimes),
        )
        self.sizer = KvCacheSizer(config.budgets)
        held = LauncherDevices(
            capacities=[capacity_of(device, config.budgets) for device in devices],
            host_memory_bytes=self.hardware.memory_bytes,
        )
        self.starter = EngineStarter(
            engines=self.engines,
            locks=self.locks,
            stats=self.stats,
            fetcher=self.fetcher,
            sizer=self.sizer,
            runtimes=self.runtimes,
            zygotes=self.zygotes,
            logs=self.logs,
            adapters_of=self.adapter_tables.entries,
            budgets=config.budgets,
            pools=pools_of([held]),
            session=self.session,
            address=address,
        )
        sleepers = SleeperMonitor(engines=self.engines, locks=self.locks, stats=self.stats)
        self.switcher = EngineSwitcher(
            engines=self.engines,
            locks=self.locks,
            sleepers=sleepers,
            stats=self.stats,
            image_directory=image_directory,
        )
        self.swapper = EngineSwapper(
            engines=self.engines,
            locks=self.locks,
            sleepers=sleepers,
            stats=self.stats,
            fetcher=self.fetcher,
            logs=self.logs,
            image_directory=image_directory,
        )
        self.tasks.spawn(sleepers.measure_periodically())
        self.tasks.spawn(check_outputs_periodically(self.engines, self.locks))
