FROM box
SHELL ["/bin/env", "BY=shell", "sh", "-c"]
RUN echo $BY >/seen
CMD run
