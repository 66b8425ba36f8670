FROM box
COPY a.txt /renamed
COPY a.txt /etc
COPY a.txt b.txt /several/
COPY ["with space", "/with space/"]
COPY ../a.txt /dir/../above
