FROM box
COPY dir /new
COPY dir/ /etc
COPY dir/. empty /merged/
