# The image of the controller and the re-prune job. The serving image comes from bentofile.yaml.
FROM python:3.11-slim

WORKDIR /source
COPY pyproject.toml constraints.txt README.md ./
COPY core core
COPY compress compress
COPY service service
COPY control control
RUN pip install --no-cache-dir --constraint constraints.txt .

# BentoML's images run as 1034, and in Compose both write to one volume.
RUN useradd --uid 1034 --create-home secateur && install -d -o 1034 -g 1034 /data
USER 1034
WORKDIR /home/secateur
CMD ["secateur", "--help"]
