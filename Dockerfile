# A CPU image with one model and its compiled code. It has not been built or run; see docs/deployment.md.
FROM python:3.12-slim

# The compiler stays, for a processor with other features than the one that builds the image.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# TORCH can name a CPU build of torch, whose wheel is much smaller.
ARG TORCH=torch
COPY . /src
RUN pip install --no-cache-dir "$TORCH" '/src[otlp]' && useradd --create-home llm
USER llm
WORKDIR /home/llm

# Compiling and serving must have the same flags, or the cache does not match.
ARG MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
ARG FLAGS=""
ENV MODEL=$MODEL FLAGS=$FLAGS
# The second command fetches the remaining small files, and shows that the model runs.
RUN compiled-llm compile "$MODEL" $FLAGS && compiled-llm generate "$MODEL" $FLAGS --chat --prompt Hi --max-tokens 1
ENV HF_HUB_OFFLINE=1

EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["sh", "-c", "exec compiled-llm serve \"$MODEL\" $FLAGS --host 0.0.0.0 \"$@\"", "sh"]
