FROM deb:12
WORKDIR /work
COPY word /work/
RUN tr a-z A-Z <word >/built
CMD ["cat", "/built"]
