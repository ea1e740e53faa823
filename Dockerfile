FROM python:3.13-slim AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++
COPY . /source
# For example --build-arg EXTRAS=tables
ARG EXTRAS=""
RUN python -m venv /opt/samewise && /opt/samewise/bin/pip install --no-cache-dir "/source${EXTRAS:+[$EXTRAS]}"

FROM python:3.13-slim
# The cache exists beforehand so that a volume mounted there belongs to the user.
RUN useradd --create-home --uid 1000 samewise && install -d -o samewise -g samewise /cache
COPY --from=build /opt/samewise /opt/samewise
ENV PATH=/opt/samewise/bin:$PATH HF_HOME=/cache
USER 1000
EXPOSE 8080
# SageMaker passes only `serve`, and a container's own 127.0.0.1 is out of anyone's reach.
ENTRYPOINT ["sh", "-c", "[ \"$1\" = serve ] && shift && set -- serve --sagemaker \"$@\"; exec samewise \"$@\"", "sh"]
CMD ["serve"]
