# From the repository's root: docker build -f deploy/Dockerfile -t dsc .
FROM python:3.15-slim
COPY pyproject.toml README.md /src/
COPY dsc /src/dsc
RUN pip install --no-cache-dir "/src[s3]" && rm -r /src
COPY deploy/with-tls /usr/local/bin/
# Any user may run the image, so caches go where any user may write.
ENV HOME=/tmp NUMBA_CACHE_DIR=/tmp/numba
USER 1000:1000
CMD ["dsc", "--help"]
