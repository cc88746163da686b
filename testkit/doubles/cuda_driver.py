"""Runs our GPU worker's sleeps and swaps through vLLM's real allocator and worker, with no GPU.

Host pages stand in for the device's. Unmapped ones lose their bytes, and a touch of them is a
segmentation fault. Run it under vLLM's interpreter, with a directory for disk images.
"""

import ctypes
import json
import mmap
import sys
from types import SimpleNamespace

import torch
import vllm.device_allocator
from vllm.config import VllmConfig
from vllm.device_allocator import AllocationData, cumem

from fma_ray.engines.vllm import worker_checkpoint
from fma_ray.engines.vllm.gpu_worker import GpuImageWorker

MIB = 2**20
LIBC = ctypes.CDLL(None)
free_bytes = 2**30
copied_out = []


def protect(address, size, access):
    assert LIBC.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(size), access) == 0


def unmap(_device, size, address, _handle):
    global free_bytes
    free_bytes -= 1  # A neighbour takes all that is freed, and more.
    ctypes.memset(address, 0xFF, size)
    protect(address, size, 0)


def create(_device, size, address, _handle):
    protect(address, size, mmap.PROT_READ | mmap.PROT_WRITE)


def copy(target, source, size):
    if source in allocator.pointer_to_data:
        copied_out[-1] += size
    ctypes.memmove(target, source, size)


def segment(tag, *sizes_mib):
    """Return a tensor of random bytes for each block of a new segment."""
    memory, offset, blocks = mmap.mmap(-1, sum(sizes_mib) * MIB), 0, []
    for size in sizes_mib:
        block = torch.frombuffer(memory, dtype=torch.uint8, count=size * MIB, offset=offset)
        blocks.append(block.random_())
        offset += size * MIB
    address = blocks[0].data_ptr()
    allocator.pointer_to_data[address] = AllocationData((0, offset, address, 0), tag)
    live = [{"address": block.data_ptr(), "state": "active_allocated"} for block in blocks]
    if tag == "weights":
        segments.append({"address": address, "blocks": live})
    return blocks


def load_random_values(*_):
    for parameter in parameters:
        parameter.random_()


def snapshot():
    return [tensor.clone() for tensor in (*parameters, sampler_state)]


def holds(values):
    return all(map(torch.equal, values, (*parameters, sampler_state)))


cumem.cumem_available, cumem.libcudart = True, SimpleNamespace(cudaMemcpy=copy)
cumem.python_create_and_map, cumem.python_unmap_and_release = create, unmap
allocator, segments = cumem.CuMemAllocator.get_instance(), []
allocator.allocator_and_pools["weights"] = [(SimpleNamespace(snapshot=lambda: segments), None)]
vllm.device_allocator.get_mem_allocator_instance = lambda: allocator
torch.accelerator.synchronize = torch.accelerator.empty_cache = lambda *_: None
torch.accelerator.get_memory_info = lambda: (free_bytes, 2**31)

small_parameter, sampler_state = segment("weights", 1, 1)
parameters = [*segment("weights", 32), *segment("weights", 8, 8), small_parameter]
[cache] = segment("kv_cache", 4)
model = torch.nn.ParameterList(torch.nn.Parameter(p, requires_grad=False) for p in parameters)

worker = GpuImageWorker.__new__(GpuImageWorker)
worker.vllm_config = VllmConfig()
worker.vllm_config.model_config = worker.model_config = SimpleNamespace(
    sleep_mode_backend="cumem",
    enable_nccl_comm_suspend=False,
    quantization="fp8",
    runner_type="generate",
    architecture="LlamaForCausalLM",
    using_transformers_backend=lambda: False,
)
worker.model_runner = SimpleNamespace(get_model=lambda: model, get_draft_model=lambda: None)
worker._sleep_mode_backend, worker.synchronize_device = None, lambda: None
worker._sleep_saved_parameters = worker._sleep_saved_buffers = {}
worker._sleep_saved_draft_buffers = {}

report = {"quantised": worker.describe_weights(), "intact": [], "swapped": {}}
worker.model_config.quantization = None
report["plain"] = worker.describe_weights()
worker.store_weights("host", sys.argv[1])
for tier in (None, "disk", "host"):
    sampler_state.random_()
    before = snapshot()
    copied_out.append(0)
    worker.sleep(1)
    assert all(data.is_asleep for data in allocator.pointer_to_data.values())
    if tier:
        assert "id" in worker.store_weights(tier, sys.argv[1])
    worker.wake_up()
    report["intact"].append(holds(before))
report["copied_out"] = copied_out.copy()

worker_checkpoint.load_in_place = load_random_values
base, base_values = worker.store_weights("host", sys.argv[1])["id"], snapshot()
tuned, tuned_values = worker.load_checkpoint("any", "host", sys.argv[1], True), snapshot()
assert not holds(base_values)

cumem.python_unmap_and_release = None  # A swap of an awake worker must not call it.
worker.select_weights(base, True)
report["swapped"]["awake"] = holds(base_values)
cumem.python_unmap_and_release = unmap

worker.sleep(1)  # vLLM's backup of the mixed segment has the base's small parameter.
worker.select_weights(tuned, False)
worker.wake_up()
report["swapped"]["asleep"] = holds(tuned_values)
print(json.dumps(report))
