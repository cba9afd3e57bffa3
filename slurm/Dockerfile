# The image for `slurm.image`. From the repository's root:
#     docker build -f slurm/Dockerfile -t outlast .
#     enroot import --output outlast.sqsh dockerd://outlast       # for Pyxis
#     apptainer build outlast.sif docker-daemon://outlast:latest  # for Apptainer
# It holds only the dependencies. Each job mounts the code that `outlast submit` froze for it.
ARG BASE=nvcr.io/nvidia/pytorch:26.07-py3
FROM ${BASE}

# NVIDIA builds torch, Triton, Transformer Engine and NCCL for one another, so none is replaced.
COPY pyproject.toml /tmp/pyproject.toml
RUN python3 -c "import re, tomllib; \
wanted = tomllib.load(open('/tmp/pyproject.toml', 'rb'))['project']['dependencies']; \
print(*(each for each in wanted if not re.match(r'(torch|triton)\b', each)), sep='\n')" \
        >/tmp/requirements.txt \
    && python3 -c "import importlib.metadata as m; print('torch==' + m.version('torch'))" \
        >/tmp/constraints.txt \
    && python3 -m pip install --no-cache-dir -r /tmp/requirements.txt -c /tmp/constraints.txt \
    && python3 -c "import torch; assert torch.__version__ >= (2, 11), torch.__version__" \
    && rm /tmp/pyproject.toml /tmp/requirements.txt /tmp/constraints.txt
