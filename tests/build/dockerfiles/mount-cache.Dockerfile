FROM box
RUN --mount=type=cache,target=/cache echo kept >/cache/f
RUN --mount=type=cache,target=/cache,sharing=locked cp /cache/f /from-cache
