# MODEL=Qwen/Qwen3-8B TOKENTAPE_ADMIN_KEY=... docker compose -f docker/compose.sglang.yaml up
name: tokentape
services:
  gateway:
    extends: {file: compose.gateway.yaml, service: gateway}
  engine:
    extends: {file: compose.gateway.yaml, service: engine}
    image: lmsysorg/sglang:v1.0.1
    entrypoint: [python3, -m, sglang.launch_server]
    command: [--model-path, "${MODEL}", --host, 0.0.0.0, --port, "8000"]
volumes:
  tape:
  models:
