FROM box
COPY --chown=me a.txt /by-name
COPY --chown=me:staff a.txt /made/on/the/way
COPY --chown=7 a.txt /by-number
COPY --chown=7:8 dir /tree/
