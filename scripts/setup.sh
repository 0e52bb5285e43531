# Sourced by the other scripts. `set_up EXTRAS` makes .venv, installs the checkout in it, and
# activates it. It does nothing more when setup.cfg and the scripts have not changed.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENV="$ROOT/.venv"

apt_install() {
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

set_up() {
    local python="${PYTHON:-python3}" stamp
    if [ ! -x "$VENV/bin/pip" ]; then
        "$python" -c "import ensurepip" 2>/dev/null || apt_install python3-venv
        "$python" -m venv "$VENV"
    fi
    source "$VENV/bin/activate"
    stamp="$VENV/installed-$1-$(cat "$ROOT/setup.cfg" "$ROOT/scripts/setup.sh" | cksum | cut -d' ' -f1)"
    [ -e "$stamp" ] && return
    echo "Installing batchenv[$1] in $VENV" >&2
    pip install --quiet --disable-pip-version-check --editable "$ROOT[$1]" >&2
    if [ "$1" != all ]; then
        # Peers to compare with. Their own requirements pin NumPy below 2.
        pip install --quiet --disable-pip-version-check --no-deps gym3 gym gym_notices >&2
    fi
    touch "$stamp"
}
