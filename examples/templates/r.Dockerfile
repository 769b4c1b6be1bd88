# The code interpreter with R. The build needs egress to deb.debian.org.
FROM code-interpreter-v1
RUN apt-get update && apt-get install --yes --no-install-recommends r-base-core && apt-get clean
