FROM box
RUN echo "$GIVEN" >/before
ARG GIVEN=default OTHER=other
RUN echo "$GIVEN $OTHER" >/after
