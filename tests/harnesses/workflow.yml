name: A workflow whose name is long enough for act to pass 128 bytes
on: push
jobs:
  a-job-that-talks-to-its-service:
    runs-on: ubuntu-latest
    container: deb:12
    services:
      web:
        image: web:1
    steps:
      - run: |
          until status=$(python -c 'import urllib.request as r; print(r.urlopen("http://web:8000").status)'); do sleep 0.2; done
          echo "STATUS=$status" >>"$GITHUB_ENV"
      - run: echo "seen:" $STATUS $(sudo id -un)
