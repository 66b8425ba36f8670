FROM box
MAINTAINER the maintainers
LABEL "quoted name"="quoted value" plain=1
LABEL several="lines \
joined" plain=2
