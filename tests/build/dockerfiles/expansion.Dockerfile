FROM box
ENV SET=value EMPTY=""
LABEL a=${SET} b=${UNSET:-default} c=${SET:+other} d=${EMPTY:-default} e=\$SET f="${UNSET:+other}" g=${UNSET:-${SET}x}
WORKDIR /${SET}
COPY a.txt ${SET}.txt
