# escape=`
FROM box
ENV PLACE=c:\dir `
    OTHER=1
RUN echo "$PLACE" `
    >/seen
