# The HTTP server on a GPU. PyTorch's wheels bring CUDA's libraries, so the host needs only NVIDIA's driver and
# container toolkit. docs/platforms.md has the commands, and tests/http/test_container.py runs what is written here.
FROM python:3.12-slim

# The kernels are compiled at first use: Triton's launcher on a GPU, and the 4-bit matmul on a CPU.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# The Inferless app's torch, which is built for CUDA 12. The newest needs a driver for CUDA 13, and A100 hosts often
# have none. A layer of its own, so that a change of our code does not download it again.
ARG TORCH=torch==2.7.1
RUN pip install --no-cache-dir "$TORCH" torchvision
RUN --mount=target=/source pip install --no-cache-dir "$TORCH" /source

# By number, or Kubernetes cannot tell that it is not root.
RUN useradd --create-home --uid 1000 serve && install --directory --owner serve /data
USER 1000:1000

# How a host's runtime knows to lend its driver, and where some hosts put it.
ENV NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility LD_LIBRARY_PATH=/usr/local/nvidia/lib64
# Not `auto`: a replica that has lost its GPU must stop, not crawl along on the CPU.
ENV MISTRAL_SERVE_DEVICE=cuda
ENV HF_HOME=/data/huggingface MISTRAL_SERVE_PREPARED_DIR=/data/prepared
VOLUME /data
EXPOSE 8000

# The first start downloads and quantizes the model. Not urllib, which would go through a proxy that is set.
HEALTHCHECK --start-period=60m CMD ["python", "-c", "import http.client, os; \
server = http.client.HTTPConnection('127.0.0.1', int(os.environ.get('PORT') or 8000)); \
server.request('GET', '/health'); \
raise SystemExit(server.getresponse().status != 200)"]
# It does not start without MISTRAL_SERVE_API_KEY, or on a platform that checks its own, MISTRAL_SERVE_BEHIND_GATEWAY.
ENTRYPOINT ["mistral-serve", "serve", "--host", "0.0.0.0"]
