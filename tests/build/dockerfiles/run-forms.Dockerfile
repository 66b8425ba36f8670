FROM box
RUN ["touch", "/exec $HOME"]
RUN touch /shell-$((1 + 1)) && ln /shell-2 /hard && ln -s nowhere /soft && mkfifo /fifo
RUN chown 12:34 /hard && chmod 4750 /hard
RUN true
