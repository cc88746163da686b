"""Every route of the installed vLLM is forwarded, served by fma-ray, or knowingly left out."""

import re
from pathlib import Path

import pytest

from fma_ray.protocol.engine_http import INFERENCE_PATHS
from fma_ray.protocol.realtime import REALTIME_PATH

ROUTE = re.compile(
    r"""(?:@\w+\.(?:get|post|put|patch|delete|websocket|api_route)|\.add_\w*route)"""
    r"""\(\s*(?:path=)?f?["'](/[^"']*)["']"""
)
SERVED_BY_THE_GATEWAY = """
    /health /v1/models /v1/responses/{response_id} /v1/responses/{response_id}/cancel
"""
CONTROL_THE_ENGINE = """
    /sleep /wake_up /is_sleeping /release_kv_cache_memory /pause /resume /is_paused
    /reset_prefix_cache /reset_mm_cache /reset_encoder_cache /collective_rpc
    /v1/load_lora_adapter /v1/unload_lora_adapter /start_profile /stop_profile
    /scale_elastic_ep /is_scaling_elastic_ep /fault_tolerance/apply /fault_tolerance/status
    /init_weight_transfer_engine /shutdown_weight_transfer_engine /start_weight_update
    /start_draft_weight_update /update_weights /finish_weight_update /update_weight_version
    /weight_checker
"""
END_ANY_CLIENTS_REQUEST = "/abort_requests /inference/v1/abort_requests"
DESCRIBE_ONE_ENGINE = """
    /version /load /server_info /tokenizer_info /kv_event_sources /weight_info /get_world_size
    /docs /ping /ready /readyz
"""
REPEAT_OTHER_ROUTES = "/invocations"
NOT_FORWARDED = {
    *SERVED_BY_THE_GATEWAY.split(),
    *CONTROL_THE_ENGINE.split(),
    *END_ANY_CLIENTS_REQUEST.split(),
    *DESCRIBE_ONE_ENGINE.split(),
    *REPEAT_OTHER_ROUTES.split(),
}


@pytest.fixture
def vllm_routes(vllm_python):
    [package] = Path(vllm_python).parents[1].glob("lib/*/site-packages/vllm")
    sources = (path.read_text() for path in package.glob("entrypoints/**/*.py"))
    return {route for source in sources for route in ROUTE.findall(source)}


def test_each_of_vllms_routes_is_forwarded_or_left_out_for_a_reason(vllm_routes):
    assert vllm_routes - NOT_FORWARDED == {*INFERENCE_PATHS, REALTIME_PATH}
