# Any Debian or Ubuntu base with Python 3.10 or later will do, such as SGLang's or vLLM's image.
ARG BASE=python:3.12.11-slim-bookworm

FROM ${BASE} AS wheel
RUN apt-get update && apt-get install --yes --no-install-recommends gcc libc6-dev
WORKDIR /source
COPY pyproject.toml setup.py MANIFEST.in README.md ./
COPY kvbus kvbus
RUN python3 -m pip wheel --no-deps --wheel-dir /wheels .

FROM ${BASE}
# System packages, such as the verbs libraries.
ARG PACKAGES=""
RUN if [ -n "$PACKAGES" ]; then \
      apt-get update \
      && apt-get install --yes --no-install-recommends $PACKAGES \
      && rm -r /var/lib/apt/lists/*; \
    fi
# kvbus's extras, such as "serve" for a real model.
ARG EXTRAS=""
# Not a mount, since podman would then reuse the next layer with an earlier wheel in it.
COPY --from=wheel /wheels /wheels
# The import fails the build if the C copy loop was left out, which pip allows.
RUN python3 -m pip install --no-cache-dir "$(echo /wheels/*.whl)${EXTRAS:+[$EXTRAS]}" \
    && python3 -I -c "import kvbus.transport.copy._native, kvbus.manager._sigterm"
RUN groupadd --gid 10001 kvbus \
    && useradd --uid 10001 --gid 10001 --home-dir /tmp --no-create-home kvbus \
    && install -d -o 10001 -g 10001 /models
ENV HF_HOME=/models
WORKDIR /tmp
USER 10001:10001
ENTRYPOINT ["kvbus"]
CMD ["--help"]
