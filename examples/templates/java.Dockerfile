# The code interpreter with Java. The build needs egress to deb.debian.org.
FROM code-interpreter-v1
RUN apt-get update && apt-get install --yes --no-install-recommends default-jdk-headless && apt-get clean
