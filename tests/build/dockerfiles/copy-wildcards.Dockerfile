FROM box
COPY *.txt /stars/
COPY ?.txt /marks/
COPY [a-a].txt dir/*/t* /ranges/
