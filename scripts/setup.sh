# Sourced by the other scripts. `set_up EXTRA` makes .venv, installs the checkout in it, and
# activates it. It does nothing more until what it installs has changed.

ROOT="$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)"
VENV="$ROOT/.venv"
# It lists what pip could not install, whose tests are then skipped.
NOT_INSTALLED="$VENV/not-installed"
# Many containers set it. Each of the tests' hundreds of workers would then compile all it imports.
unset PYTHONDONTWRITEBYTECODE

# System packages are installed only as root; or in CI, where sudo asks for no password.
apt_install() {
    local sudo=""
    [ "$(id -u)" = 0 ] || sudo="sudo -n"
    if ! command -v apt-get >/dev/null || { [ -n "$sudo" ] && [ -z "${CI:-}" ]; }; then
        echo "Going on without these Debian packages, which need root and apt: $*"
        return
    fi
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
}

# Compiling every module now takes longer than compiling the few that are used.
pip_install() {
    pip install --quiet --disable-pip-version-check --no-compile "$@"
}

install_pinned() {
    pip_install --constraint "$ROOT/constraints.txt" "$@"
}

# Runs the command after NAME. If that fails, the set-up goes on without NAME.
if_possible() {
    "${@:2}" || echo "$1" | tee -a "$NOT_INSTALLED" | sed 's/^/Going on without /'
}

# PyPI's build for Linux brings gigabytes of CUDA, so take a wheel that pip already knows of, or
# else one from PyTorch's own index.
install_cpu_torch() {
    local torch=(--no-deps "$@" torch==2.13.0)
    if [ "$(uname)" != Linux ]; then
        pip_install "${torch[@]}"
    else
        pip_install --no-index "${torch[@]}" 2>/dev/null ||
            pip_install --retries 1 --index-url https://download.pytorch.org/whl/cpu "${torch[@]}"
    fi
}

# The programs that the tests and benchmarks run.
install_programs() {
    local missing=()
    command -v cc >/dev/null || missing+=(gcc libc6-dev)
    python -c 'import ctypes; ctypes.CDLL("libgthread-2.0.so.0")' 2>/dev/null ||
        missing+=(libglib2.0-0) # for procgen
    type Xvfb xdotool xrdb >/dev/null 2>&1 || missing+=(
        xvfb xdotool x11-xserver-utils libgl1 libglx-mesa0 libgl1-mesa-dri libglu1-mesa libfontconfig1
    )
    type Xvnc x11vnc xterm xev xrandr xtigervncviewer >/dev/null 2>&1 ||
        missing+=(tigervnc-standalone-server tigervnc-viewer x11vnc xterm xfonts-base x11-utils)
    [ -e /usr/share/fonts/truetype/dejavu/DejaVuSans.ttf ] || missing+=(fonts-dejavu-core)
    python -c 'import ctypes; ctypes.CDLL("libEGL.so.1")' 2>/dev/null || missing+=(libegl1)
    type chromium chromedriver >/dev/null 2>&1 || missing+=(chromium chromium-driver)
    [ ${#missing[@]} = 0 ] || apt_install "${missing[@]}"
}

site_packages() {
    python -c 'import sysconfig; print(sysconfig.get_path("platlib"))'
}

# Their requirements pin NumPy below 2.
install_gym3() {
    install_pinned --no-deps gym3 gym gym_notices filelock
}

# Its wheels stop at Python 3.10, but hold only Python and a plain C library.
install_procgen() {
    install_pinned --no-deps --python-version 3.10 --only-binary :all: --upgrade \
        --target "$(site_packages)" procgen
}

# Its setup.py imports pkg_resources, which newer setuptools lack.
install_visdom() {
    pip_install wheel "setuptools<80" && install_pinned --no-build-isolation visdom
}

# It cannot be imported without its assets, but their 500 MB of meshes and textures can go.
install_envpool() {
    install_pinned --only-binary envpool envpool &&
        find "$(site_packages)"/envpool_assets* -type f \( -iname '*.obj' -o -iname '*.stl' \
            -o -name '*.msh' -o -name '*.png' \) -delete
}

# Its link to the model hub requires MoviePy, which would hold Pillow back.
install_rl_zoo() {
    install_pinned huggingface_hub optuna pytablewriter pyyaml rich shimmy tqdm wasabi &&
        install_pinned --no-deps rl_zoo3 sb3_contrib sb3-team-hf-integration
}

# The libraries that the tests and benchmarks compare with, or that not every system has.
install_peers() {
    install_gym3
    install_pinned --no-deps moviepy decorator proglog python-dotenv # it would hold Pillow back
    if_possible procgen install_procgen
    if_possible visdom install_visdom
    if_possible "gym 0.21" python "$ROOT/scripts/fetch_old_gym.py" "$VENV/old-gym"
    if_possible envpool install_envpool
    if_possible minari install_pinned "minari[hdf5]"
    if_possible ray install_pinned ray
    if_possible rl_zoo3 install_rl_zoo
}

install_everything() {
    local staged="$VENV/staged" programs
    rm -rf "$staged" "$NOT_INSTALLED"
    install_programs &
    programs=$!
    # pip uses one core. A second one unpacks torch apart, where the first will not trip on it.
    { [ -d "$(site_packages)/torch" ] || if_possible torch install_cpu_torch --target "$staged"; } &
    install_pinned --editable "$ROOT[$1]"
    install_peers
    wait $!
    [ ! -d "$staged/torch" ] || mv "$staged"/*torch* "$(site_packages)"
    [ ! -d "$(site_packages)/torch" ] || install_pinned torch==2.13.0 stable-baselines3 torchrl skrl
    wait $programs
}

set_up() {
    local python="${PYTHON:-python3}" stamp
    if [ ! -x "$VENV/bin/pip" ]; then
        "$python" -c "import ensurepip" 2>/dev/null || apt_install python3-venv >&2
        "$python" -m venv "$VENV"
    fi
    source "$VENV/bin/activate"
    stamp="$(cat "$ROOT"/{setup.cfg,constraints.txt,scripts/setup.sh} | cksum | cut -d' ' -f1)"
    stamp="$VENV/installed-$1-$stamp"
    [ -e "$stamp" ] && return
    echo "Installing batchenv[$1] in $VENV" >&2
    case $1 in
    all) pip_install --editable "$ROOT[$1]" ;;
    test-quick)
        install_pinned --editable "$ROOT[$1]"
        install_gym3
        ;;
    *) install_everything "$1" ;;
    esac >&2
    touch "$stamp"
}
