# Not one of the examples: forms of `args` and `env` that the release read correctly.
models:
  quoted:
    model: org/m
    args: |
      --chat-template 'a # b $HOME' --hf-overrides "{\"a\":\"b c\"}" --seed -1
  escaped:
    model: ./my model
    args: --override-generation-config {\"temperature\":0.1} --download-dir my\ folder
  continued:
    model: s3://bucket/m
    args: |
      --max_model_len 8k \
      -tp 2 --lora-modules a=./a b=./b
  folded:
    model: gpt2
    args: >
      --chat-template 'a
      b' --enforce-eager
  listed:
    model: org/m
    args: [--max-model-len 8, --chat-template=a b, --hf-overrides, '{"a": 1}', -O3]
    env: {PASSWORD: pa$$w0rd$x, EMPTY: ""}
