# docker build --target serving -t firstlight-serving:0.1.0 .     and likewise `training` and `airflow`.
FROM python:3.11-slim AS wheel
COPY . /source
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /dist /source && cp /source/constraints.txt /dist/

FROM python:3.11-slim AS base
# Airflow's user, so that all three images can share the home.
RUN useradd --uid 50000 --gid 0 --home-dir /tmp firstlight && install -d -o 50000 /data
ENV FIRSTLIGHT_HOME=/data/home HOME=/tmp OPENBLAS_NUM_THREADS=1 PYTHONUNBUFFERED=1
WORKDIR /tmp

FROM base AS training
# For a GPU: --build-arg ALSO='tensorflow[and-cuda]'
ARG ALSO=""
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir --constraint /dist/constraints.txt "$(echo /dist/*.whl)[training]" $ALSO
USER 50000
CMD ["firstlight", "--help"]

FROM apache/airflow:3.4.1-python3.11 AS airflow
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir "apache-airflow==${AIRFLOW_VERSION}" "$(echo /dist/*.whl)[airflow]"

FROM base AS serving
RUN --mount=from=wheel,source=/dist,target=/dist \
    pip install --no-cache-dir --constraint /dist/constraints.txt "$(echo /dist/*.whl)[serving]"
USER 50000
ENV FIRSTLIGHT_SERVING__HOST=0.0.0.0
EXPOSE 8000
CMD ["firstlight", "serve"]
