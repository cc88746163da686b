{{/* Written by charts/generate.py. */}}
{{- define "fma.ownedFlags" }}--api-key --api-server-count --config --device-ids --device-memory-utilization --enable-sleep-mode --grpc --headless --host --middleware --model --no-enable-sleep-mode --port --root-path --served-model-name --ssl-certfile --ssl-keyfile --uds{{ end }}
{{- define "fma.ownedVariables" }}CUDA_DEVICE_ORDER CUDA_VISIBLE_DEVICES VLLM_API_KEY VLLM_HTTP_TIMEOUT_KEEP_ALIVE VLLM_SERVER_DEV_MODE{{ end }}
