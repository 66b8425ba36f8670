FROM box
ENV A=1 B="two words" C=three\ words D='$A' E=""
ENV F the rest of "the line"
ENV A=2 G=$A
ENV PATH=/opt/bin:$PATH
