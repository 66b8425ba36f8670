FROM box AS first
RUN echo 1 >/one && chown 5:6 /one
FROM box
RUN echo 2 >/two
FROM box AS unused
RUN false
FROM first
COPY --from=1 /two /two
COPY --from=first /one /owned
