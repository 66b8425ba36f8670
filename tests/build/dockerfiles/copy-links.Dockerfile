FROM box
RUN mkdir /real && ln -s real /alias
COPY link-to-a /followed
COPY link-to-dir /followed-too
COPY links /kept
COPY a.txt /alias/
