FROM box
RUN mkdir -p /gone/deep /emptied && touch /gone/deep/f /emptied/old /file
RUN rm -r /gone /file /emptied && mkdir /emptied /file && touch /emptied/new
RUN mv /emptied /moved
