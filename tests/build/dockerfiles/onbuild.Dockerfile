FROM box AS base
ONBUILD COPY a.txt /triggered
ONBUILD RUN cat /triggered >/again
FROM base
RUN cat /again >/after
ONBUILD ENV LATER=1
