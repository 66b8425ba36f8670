FROM box
RUN mkdir -m 777 /open
USER me
RUN id >/open/me && echo $HOME >/open/home
USER 55:66
RUN id >/open/numbers
STOPSIGNAL SIGQUIT
