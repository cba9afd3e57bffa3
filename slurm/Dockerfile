# The image for `slurm.image`. From the repository's root:
#     docker build -f slurm/Dockerfile -t outlast .
#     enroot import --output outlast.sqsh dockerd://outlast       # for Pyxis
#     apptainer build outlast.sif docker-daemon://outlast:latest  # for Apptainer
# It holds only the dependencies. Each job mounts the code that `outlast submit` froze for it.
ARG BASE=nvcr.io/nvidia/pytorch:26.07-py3
FROM ${BASE}

# The image pins its own packages through this, and Megatron cannot be installed under those pins.
ENV PIP_CONSTRAINT=

# For AWS's EFA: --build-arg EFA_INSTALLER=URL, of the archive of AWS's installer, 1.48 or later.
# It adds the NCCL plugin, which the image chooses only on hosts that have EFA.
ARG EFA_INSTALLER=
RUN if [ -n "$EFA_INSTALLER" ]; then \
    cd /tmp && curl --fail --location --output efa.tar.gz "$EFA_INSTALLER" && tar -xf efa.tar.gz \
    && apt-get update \
    && (cd aws-efa-installer && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify) \
    && ldconfig && find /opt/amazon -name 'libnccl-net*.so' | grep . \
    && rm -r efa.tar.gz aws-efa-installer /var/lib/apt/lists/*; \
    fi

# torch, Triton, CUDA and NCCL stay NVIDIA's. A Transformer Engine of an untested version is
# replaced, and its extension compiled against that torch.
COPY pyproject.toml /tmp/outlast/
COPY scripts/image-packages scripts/install-engine /tmp/outlast/scripts/
RUN cd /tmp/outlast \
    && python3 scripts/image-packages list >requirements.txt \
    && python3 -m pip install --no-cache-dir -r requirements.txt \
    && python3 scripts/install-engine \
    && python3 scripts/image-packages check \
    && cd / && rm -r /tmp/outlast
