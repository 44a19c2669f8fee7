# From the repository's root: docker build -f docker/Dockerfile -t snowshed .

FROM docker.io/library/rust:1.95-bookworm AS build
WORKDIR /source
COPY . .
RUN --mount=type=cache,target=/usr/local/cargo/registry \
    --mount=type=cache,target=/source/target \
    cargo build --release --locked \
    && docker/gather-rootfs target/release/snowshed /rootfs

FROM scratch
COPY --from=build /rootfs /
ENV PATH=/usr/local/bin
# A number, because Kubernetes cannot verify runAsNonRoot from a name.
USER 65532:65532
EXPOSE 6380 9380
ENTRYPOINT ["snowshed"]
CMD ["run"]
