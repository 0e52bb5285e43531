# Sourced by the other scripts. `set_up EXTRAS` makes .venv, installs the checkout in it, and
# activates it. It does nothing more when setup.cfg and the scripts have not changed.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENV="$ROOT/.venv"
# Many containers set it. Each of the tests' hundreds of workers would then compile all it imports.
unset PYTHONDONTWRITEBYTECODE

apt_install() {
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo=sudo
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# Compiling every module now takes longer than compiling the few that are used.
pip_install() {
    pip install --quiet --disable-pip-version-check --no-compile "$@"
}

# From a wheel that pip already knows of, or else from PyTorch's own index.
install_cpu_torch() {
    pip_install --no-deps --no-index "$@" torch==2.13.0 2>/dev/null ||
        pip_install --no-deps --index-url https://download.pytorch.org/whl/cpu "$@" torch==2.13.0
}

# The programs that the tests and benchmarks run.
install_programs() {
    local missing=()
    command -v cc >/dev/null || missing+=(gcc libc6-dev)
    /sbin/ldconfig -p | grep libgthread-2.0 >/dev/null || missing+=(libglib2.0-0)  # for procgen
    type Xvfb xdotool xrdb >/dev/null 2>&1 ||
        missing+=(xvfb xdotool libgl1 libglx-mesa0 libgl1-mesa-dri libglu1-mesa libfontconfig1 x11-xserver-utils)
    type Xvnc x11vnc xterm xev xrandr xtigervncviewer >/dev/null 2>&1 ||
        missing+=(tigervnc-standalone-server tigervnc-viewer x11vnc xterm xfonts-base x11-utils)
    type chromium chromedriver >/dev/null 2>&1 || missing+=(chromium chromium-driver)
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

site_packages() {
    python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'
}

# The libraries that they compare with.
install_peers() {
    # The requirements of these pin NumPy below 2.
    pip_install --no-deps gym3 gym gym_notices filelock
    # procgen's wheels stop at Python 3.10, but hold only Python and a plain C library.
    pip_install --no-deps --python-version 3.10 --only-binary :all: --upgrade \
        --target "$(site_packages)" procgen
    # Visdom's setup.py imports pkg_resources, which newer setuptools lack.
    pip_install wheel "setuptools<80"
    pip_install --no-build-isolation visdom
    python "$ROOT/scripts/fetch_old_gym.py" "$VENV/old-gym"
    # It cannot be imported without its assets, but their 500 MB of meshes and textures can go.
    pip_install envpool
    find "$VENV"/lib/*/site-packages/envpool_assets* -type f \( -iname '*.obj' -o -iname '*.stl' \
        -o -name '*.msh' -o -name '*.png' \) -delete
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
    if [ "$1" = all ]; then
        pip_install --editable "$ROOT[$1]" >&2
    else
        [ "$(id -u)" = 0 ] || sudo -v  # so that it need not ask from the background
        install_programs >&2 &
        local programs=$! staged="$VENV/staged"
        # pip uses one core. A second one unpacks torch apart, where the first will not trip on it.
        rm -rf "$staged"
        { [ -d "$(site_packages)/torch" ] || install_cpu_torch --target "$staged"; } >&2 &
        pip_install --editable "$ROOT[$1]" >&2
        install_peers >&2
        wait $!
        [ ! -d "$staged" ] || mv "$staged"/*torch* "$(site_packages)"
        pip_install torch==2.13.0 stable-baselines3 >&2
        wait $programs
    fi
    touch "$stamp"
}
