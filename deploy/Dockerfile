# The server, the controller and the `gpucache` command. Build it at the top of a clone:
#
#   docker build --file deploy/Dockerfile --tag gpucache .
#
# BASE may be any image that has apt, and Python 3.11 or newer in its packages.
ARG BASE=debian:12-slim

FROM ${BASE} AS python
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates python3 \
    && apt-get clean \
    && rm -rf /var/lib/apt/lists/*

FROM python AS build
RUN apt-get update && apt-get install --yes --no-install-recommends python3-pip python3-venv
COPY README.md pyproject.toml /source/
COPY gpucache /source/gpucache
RUN python3 -m venv --without-pip /opt/gpucache \
    && pip --python /opt/gpucache/bin/python install --no-cache-dir "/source[etcd,kubernetes]"

FROM python
RUN groupadd --gid 7380 gpucache \
    && useradd --uid 7380 --gid 7380 --home-dir /var/lib/gpucache --no-log-init gpucache \
    && install -d -o gpucache -g gpucache /var/lib/gpucache /run/gpucache
COPY --from=build /opt/gpucache /opt/gpucache
ENV PATH=/opt/gpucache/bin:$PATH GPUCACHE_STATE_DIR=/var/lib/gpucache
USER 7380:7380
EXPOSE 7380
CMD ["gpucache-server", "--listen", "0.0.0.0:7380"]
