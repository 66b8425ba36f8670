FROM box AS maker
RUN mkdir /out && echo made >/out/f
FROM box
RUN --mount=type=bind,target=/context cp /context/a.txt /from-context
RUN --mount=from=maker,source=/out,target=/deep/in,rw cp /deep/in/f /from-stage && touch /deep/in/lost
RUN --mount=source=b.txt,target=/one-file cp /one-file /from-file
