# From the repository's root: docker build -f docker/Dockerfile -t tokentape:0.3.0 .
FROM python:3.11.11-slim-bookworm

WORKDIR /opt/tokentape
COPY docker/requirements.lock docker/entry.py ./
RUN pip install --no-cache-dir --no-deps -r requirements.lock

COPY . source
RUN pip install --no-cache-dir --no-deps ./source && pip check && rm -r source \
    && useradd --uid 10001 --no-create-home tokentape && install -d -o tokentape /data

USER 10001
WORKDIR /data
VOLUME /data
# None of these is a secret, although their names begin with TOKEN.
# hadolint ignore=DL3064
ENV TOKENTAPE_HOST=0.0.0.0 TOKENTAPE_PORT=8400 TOKENTAPE_STORE=/data/tape HF_HOME=/data/huggingface
EXPOSE 8400
HEALTHCHECK --interval=15s --timeout=5s --start-period=120s CMD ["python", "/opt/tokentape/entry.py", "--health"]
ENTRYPOINT ["python", "/opt/tokentape/entry.py"]
CMD ["serve"]
