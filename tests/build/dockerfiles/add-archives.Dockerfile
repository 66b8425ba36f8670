FROM box
ADD plain.tar /plain/
ADD packed.tar.gz packed.tar.xz /packed/
ADD not-an-archive.gz /kept/
COPY plain.tar /copied/
