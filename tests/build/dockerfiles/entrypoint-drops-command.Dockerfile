FROM box AS base
CMD ["inherited"]
FROM base
ENTRYPOINT run this
