#!/bin/bash
set -euo pipefail
mkdir -p /srv/repository /var/lib/dpkg; touch /var/lib/dpkg/status; cd /srv/repository
rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] copy:/srv/repository ./' >/etc/apt/sources.list
for version in 1 2; do
  mkdir -p /tmp/tool/{DEBIAN,usr/bin,usr/share/base-files}
  printf '#!/bin/sh\necho tool %s\n' $version >/tmp/tool/usr/bin/tool
  printf '#!/bin/sh\nchown 7:7 /usr/bin/tool; chmod 2755 /usr/bin/tool\n' >/tmp/tool/DEBIAN/postinst
  chmod +x /tmp/tool/{usr/bin/tool,DEBIAN/postinst}
  printf 'Package: tool\nVersion: %s\nArchitecture: all\nMaintainer: none\nDescription: a tool\n' $version >/tmp/tool/DEBIAN/control
  dpkg-deb -b /tmp/tool tool.deb >/dev/null
  sum=$(sha256sum <tool.deb | cut -c-64)
  printf 'Filename: tool.deb\nSize: %s\nSHA256: %s\n' "$(stat -c %s tool.deb)" "$sum" | cat /tmp/tool/DEBIAN/control - >Packages
  rm -rf /var/lib/apt/lists/_*
  apt-get -qq update; apt-get -qq install tool >/dev/null
  tool; stat -c '%a %u' /usr/bin/tool
done
apt-get -qq purge tool >/dev/null; test ! -e /usr/bin/tool
echo finished
