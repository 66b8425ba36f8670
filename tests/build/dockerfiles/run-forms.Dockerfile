FROM box
RUN ["touch", "/exec $HOME"]
RUN touch /shell-$((1 + 1)) && ln /shell-2 /hard && ln -s nowhere /soft && mkfifo /fifo
RUN touch /owned && chown 12:34 /owned && chmod 4750 /owned
RUN true
