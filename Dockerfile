# docker build -t fastlook .    (add --build-arg EXTRAS=[ray] for --replicas)
# docker run --gpus all -p 8000:8000 -v fastlook:/cache -e FASTLOOK_API_KEY fastlook --model NAME
# PyTorch's wheels bring CUDA and NVRTC, so the host needs only its driver and the container toolkit.
FROM python:3.12-slim

# For PDFs that name fonts and do not embed them.
RUN apt-get update \
    && apt-get install -y --no-install-recommends fonts-liberation fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*

ARG EXTRAS=""
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir "/source${EXTRAS}" \
    && rm -rf /source \
    && useradd --create-home --uid 1000 fastlook \
    && install -d -o fastlook /cache

USER 1000
ENV HF_HOME=/cache/models FASTLOOK_CACHE=/cache/kernels FASTLOOK_HOST=0.0.0.0 FASTLOOK_PORT=8000
VOLUME /cache
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import http.client as h, os; c = h.HTTPConnection('127.0.0.1', int(os.environ['FASTLOOK_PORT'])); c.request('GET', '/ready'); raise SystemExit(c.getresponse().status != 200)"]
ENTRYPOINT ["fastlook", "serve"]
