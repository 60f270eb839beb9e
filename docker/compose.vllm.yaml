# MODEL=Qwen/Qwen3-8B TOKENTAPE_ADMIN_KEY=... docker compose -f docker/compose.vllm.yaml up
name: tokentape
services:
  gateway:
    extends: {file: compose.gateway.yaml, service: gateway}
  engine:
    extends: {file: compose.gateway.yaml, service: engine}
    image: vllm/vllm-openai:v0.32.0
    entrypoint: [vllm, serve]
    command: ["${MODEL}", --host, 0.0.0.0, --port, "8000", --enable-scale-out]
volumes:
  tape:
  models:
