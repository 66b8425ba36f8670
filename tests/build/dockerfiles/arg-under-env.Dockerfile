FROM box
ARG GIVEN
ENV GIVEN=fixed KEPT=${GIVEN:-none}
RUN echo "$GIVEN $KEPT" >/seen
