FROM box
ARG PORT=81
EXPOSE 80 53/udp $PORT
VOLUME /one /two
VOLUME ["/with space"]
RUN mkdir -p /one && touch /one/later
