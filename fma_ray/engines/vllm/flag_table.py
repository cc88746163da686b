"""A table of every flag of vLLM 0.32, with its short form and the number of values that it takes.

vLLM silently reads a word that belongs to no flag as its `model_tag`. With this table, a config can
be checked for such stray words even where vLLM is not installed. A test compares the table with
vLLM's own parser.

Each entry is a flag's long name without the dashes. A short form follows it after a comma.
"""

import math
from collections.abc import Iterator

_NO_VALUE = """
aggregate-engine-logging allow-credentials allow-deprecated-quantization async-scheduling
cohere-is-reasoning-model cudagraph-metrics data-parallel-external-lb,-dpe
data-parallel-hybrid-lb,-dph data-parallel-multi-port-external-lb,-dpm dcp-q-replicate
disable-cascade-attn disable-chunked-mm-input disable-custom-all-reduce disable-fastapi-docs
disable-hybrid-kv-cache-manager disable-log-stats disable-nccl-for-dp-synchronization
disable-sliding-window disable-uvicorn-access-log enable-auto-tool-choice
enable-batch-sharded-sampling enable-chunked-prefill enable-cumem-allocator enable-dbo
enable-elastic-ep enable-ep-weight-filter enable-eplb enable-expert-parallel,-ep
enable-fault-tolerance enable-flash-late-interaction enable-flashinfer-autotune
enable-force-include-usage enable-hc-sp enable-layerwise-nvtx-tracing enable-log-deltas
enable-log-outputs enable-log-requests enable-logging-iteration-details enable-lora
enable-mamba-cache-stochastic-rounding enable-mamba-shared-prefix-checkpoint enable-mfu-metrics
enable-mixed-moe-lora-format enable-mm-embeds enable-moe-shared-loras enable-nccl-comm-suspend
enable-offline-docs enable-per-request-metrics enable-prefix-caching enable-prompt-embeds
enable-prompt-tokens-details enable-request-id-headers enable-return-routed-experts enable-scale-out
enable-server-load-tracking enable-shm-tensor-arena enable-sleep-mode enable-ssl-refresh
enable-tokenizer-info-endpoint enable-tower-connector-lora enable-trace-replay enforce-eager
exclude-tools-when-tool-choice-none fail-on-environ-validation fully-sharded-loras grpc headless
help,-h interleave-mm-strings jit-monitor-verbose kv-cache-metrics kv-sharing-fast-prefill
language-model-only log-error-stack long-prefill-token-threshold-adaptive mm-device-do-normalize
mm-encoder-only numa-bind ray-workers-use-nsight return-sampling-mask return-tokens-as-token-ids
scheduler-reserve-full-isl skip-mm-profiling skip-tokenizer-init sleep-mode-offload-cudagraph
specialize-active-lora swa-bounded-replay tokens-only trust-remote-code trust-request-chat-template
trust-request-mm-kwargs use-fp64-gumbel use-replayssm use-tqdm-on-load
"""
_OPTIONAL_VALUE = "hf-token"
_ONE_VALUE = """
additional-config all2all-backend allowed-headers allowed-local-media-path allowed-methods
allowed-origins anthropic-disabled-thinking-effort api-server-count,-asc attention-backend
attention-config,-ac aux-output-config block-size chat-template chat-template-content-format
code-revision cohere-format compilation-config,-cc config config-format convert
cp-kv-cache-interleave-size cpu-distributed-timeout-seconds cpu-offload-gb custom-histogram-buckets
data-parallel-address,-dpa data-parallel-backend,-dpb data-parallel-rank,-dpn
data-parallel-rpc-port,-dpp data-parallel-size,-dp data-parallel-size-local,-dpl
data-parallel-start-rank,-dpr data-parallel-supervisor-port dbo-decode-token-threshold
dbo-prefill-token-threshold dcp-comm-backend dcp-kv-cache-interleave-size
decode-context-parallel-size,-dcp default-chat-template-kwargs default-mm-loras device-ids
device-memory-utilization diffusion-config,-dc disable-access-log-for-endpoints
distributed-executor-backend distributed-timeout-seconds download-dir
dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s dp-supervisor-probe-timeout-s
dp-sync-interval dtype ec-manager-config ec-transfer-config elastic-ep-max-dp-size engram-config
eplb-config expert-placement-strategy fault-tolerance-config fingerprint-mode fingerprint-value
gdn-prefill-backend generation-config gpu-memory-utilization grpc-port h11-max-header-count
h11-max-incomplete-event-size hf-config-path hf-overrides host io-processor-plugin ir-op-priority
jit-monitor-mode kda-decode-backend kda-prefill-backend kernel-config kv-cache-dtype
kv-cache-memory-bytes kv-cache-metrics-sample kv-events-config kv-offloading-backend
kv-offloading-size kv-transfer-config limit-mm-per-prompt linear-backend load-format log-config-file
log-level logging-config logprobs-mode long-prefill-token-threshold lora-dtype mamba-backend
mamba-block-size mamba-cache-dtype mamba-cache-mode mamba-cache-philox-rounds mamba-ssm-cache-dtype
mamba-ssu-algorithm master-addr master-port max-cpu-loras max-cudagraph-capture-size max-log-len
max-logprobs max-lora-cls-labels max-lora-rank max-loras max-model-len max-num-active-seqs
max-num-batched-tokens max-num-queued-reqs max-num-queued-tokens max-num-scheduled-tokens
max-num-seqs max-parallel-loading-workers media-io-kwargs middleware mm-encoder-attn-backend
mm-encoder-attn-dtype mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin
mm-encoder-fp8-scale-save-path mm-encoder-tp-mode mm-hasher-algorithm mm-ipc-gpu-memory-gb
mm-processor-cache-gb mm-processor-cache-type mm-processor-device mm-processor-kwargs
mm-shm-cache-max-object-size-mb mm-tensor-ipc model model-class-overrides model-impl
model-loader-extra-config moe-backend nnodes,-n node-rank,-r num-gpu-blocks-override offload-backend
offload-group-size offload-num-in-group offload-prefetch-step optimization-level
otlp-traces-endpoint override-generation-config per-request-spec-decode-metrics performance-mode
pipeline-parallel-size,-pp pooler-config port prefill-context-parallel-size,-pcp
prefill-schedule-interval prefix-cache-retention-interval prefix-caching-hash-algo prefix-match-unit
profiler-config pt-load-map-location quantization,-q quantization-config reasoning-config
reasoning-parser reasoning-parser-plugin renderer-num-workers replayssm-buffer-len response-role
revision root-path runner safetensors-load-strategy safetensors-prefetch-block-size
safetensors-prefetch-num-threads scheduler-cls scheduling-policy seed
show-hidden-metrics-for-version shutdown-timeout sparse-indexer-topk-backend spec-method spec-model
spec-tokens speculative-config,-sc sse-keep-alive-interval ssl-ca-certs ssl-cert-reqs ssl-certfile
ssl-ciphers ssl-keyfile stream-interval structured-outputs-config tensor-parallel-size,-tp tokenizer
tokenizer-mode tokenizer-revision tool-call-parser tool-parser-plugin tool-server tool-strict-level
ubatch-size uds uvicorn-log-level video-pruning-method video-pruning-rate watermark watermark-config
weight-transfer-config worker-cls worker-extension-cls
"""
_SEVERAL_VALUES = """
allowed-media-domains api-key collect-detailed-traces cpu-offload-params cudagraph-capture-sizes
ignore-patterns kv-cache-dtype-skip-layers logits-processors lora-modules lora-target-modules
numa-bind-cpus numa-bind-nodes offload-params served-model-name sleep-preserve-parameter-names
"""
_GROUPS = {
    _NO_VALUE: (0, 0),
    _OPTIONAL_VALUE: (0, 1),
    _ONE_VALUE: (1, 1),
    _SEVERAL_VALUES: (1, math.inf),
}


def _entries() -> Iterator[tuple[str, list[str], tuple[int, float]]]:
    """Yield each flag's long name, its short forms, and its fewest and most values."""
    for group, value_counts in _GROUPS.items():
        for entry in group.split():
            name, *short_forms = entry.split(",")
            yield f"--{name}", short_forms, value_counts


# The fewest and the most values that each flag takes, by its long name.
VALUE_COUNTS = {name: value_counts for name, _, value_counts in _entries()}
# The long name of each flag that has a short form, by the short form.
LONG_NAMES = {short: name for name, short_forms, _ in _entries() for short in short_forms}
