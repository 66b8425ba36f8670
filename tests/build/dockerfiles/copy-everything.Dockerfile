FROM box
COPY . /context/
