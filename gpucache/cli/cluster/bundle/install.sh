#!/bin/sh
# Installs this bundle and starts its server. Run it as root. Run it again with a newer bundle: the
# server then takes the new files without a restart, as far as it can. See docs/deploying.md.
set -eu
cd "$(dirname "$0")"

if [ ! -x /opt/gpucache/bin/gpucache-server ]; then
    echo "$0: there is no /opt/gpucache/bin/gpucache-server; install gpucache there first" >&2
    exit 1
fi
id gpucache > /dev/null 2>&1 || useradd --system --user-group gpucache

install -d -m 755 /etc/gpucache
install -d -m 700 -o gpucache -g gpucache /var/lib/gpucache /var/lib/gpucache/private
install -m 600 -o gpucache -g gpucache shard.pem /etc/gpucache/
install -m 640 -g gpucache engine.pem /etc/gpucache/
install -m 644 config.toml engine.env /etc/gpucache/
[ ! -e fleet.toml ] || install -m 644 fleet.toml /etc/gpucache/
# A cold tier is lost with its key, so a different key that is there already is kept as a backup.
install -m 600 -o gpucache -g gpucache --compare --backup=numbered cold.key /var/lib/gpucache/private/

install -D -m 644 gpucache.service /etc/systemd/system/gpucache.service
systemctl daemon-reload
systemctl enable --now gpucache
