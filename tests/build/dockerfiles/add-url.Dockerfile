FROM box
ADD http://127.0.0.1:8000/a.txt /into/
ADD --chown=me --chmod=640 http://127.0.0.1:8000/dir/one /named
ADD http://127.0.0.1:8000/plain.tar /not-unpacked/
ADD --checksum=sha256:87428fc522803d31065e7bce3cf03fe475096631e5e07bbd7a0fde60c4cf25c7 http://127.0.0.1:8000/a.txt /checked
