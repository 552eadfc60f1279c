FROM python:3.11-bookworm

RUN useradd --create-home --uid 1000 dev && install --directory --owner dev --group dev /workspace
USER dev
WORKDIR /workspace

# Dependencies first, so that a change to the code does not install them again.
COPY --chown=dev Makefile pyproject.toml setup.py constraints.txt README.md ./
COPY --chown=dev fastrl_buffers/__init__.py fastrl_buffers/
# The CPU build of torch. For a GPU, pass an empty value, which takes PyPI's CUDA build.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
# A devcontainer may give dev another uid, which must still be able to write .venv.
RUN umask 000 && PIP_NO_CACHE_DIR=1 make dependencies TORCH_INDEX=$TORCH_INDEX
COPY --chown=dev . .
RUN umask 000 && .venv/bin/fastrl-buffers compile

ENV PATH=/workspace/.venv/bin:$PATH JUPYTER_FLAGS="--ip=0.0.0.0 --no-browser"
EXPOSE 8888
CMD ["make", "notebook"]
