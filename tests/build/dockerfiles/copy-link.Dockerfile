FROM box
COPY --link --chown=5:6 a.txt dir /linked/
