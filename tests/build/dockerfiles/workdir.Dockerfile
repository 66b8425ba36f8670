FROM box
WORKDIR /a
WORKDIR b/../c
RUN pwd >here
COPY a.txt .
COPY b.txt sub/
USER me
WORKDIR /mine
