FROM box
COPY modes /modes
