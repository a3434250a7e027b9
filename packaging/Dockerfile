# From the repository's root: docker build -f packaging/Dockerfile -t tutti .
FROM debian:bookworm-20250317-slim

# The image names, in comments, the archive snapshot that it was built from. Using that pins every package.
RUN sed -i -e '/^URIs:/d' -e 's/^# http/URIs: http/' /etc/apt/sources.list.d/debian.sources \
    && echo 'Acquire::Check-Valid-Until "false";' >/etc/apt/apt.conf.d/snapshot

WORKDIR /tutti
COPY scripts scripts
RUN scripts/setup build
COPY . .
RUN make && cmake --install build && ldconfig
CMD ["tutti", "run", "-n", "2", "all_reduce_perf", "-b", "8", "-e", "16M", "-f", "4"]
