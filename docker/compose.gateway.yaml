# The part that compose.sglang.yaml and compose.vllm.yaml share.
services:
  gateway:
    build: {context: .., dockerfile: docker/Dockerfile}
    image: tokentape:0.3.0
    hostname: tokentape  # A shard knows its writer's host, so a new container has to keep the name.
    environment:
      TOKENTAPE_MODEL: ${MODEL:?name a model, such as Qwen/Qwen3-8B}
      TOKENTAPE_ADMIN_KEY: ${TOKENTAPE_ADMIN_KEY:?choose an admin key}
      TOKENTAPE_ENGINE: http://engine:8000
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8400:8400"]
    volumes: ["tape:/data"]
    restart: unless-stopped
    stop_grace_period: 40s
  engine:
    environment:
      HF_TOKEN: ${HF_TOKEN:-}
    volumes: ["models:/root/.cache/huggingface"]
    ipc: host
    restart: unless-stopped
    healthcheck:
      test: [CMD, python3, -c, "import urllib.request as u; u.urlopen('http://127.0.0.1:8000/health')"]
      interval: 15s
      start_period: 20m
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
