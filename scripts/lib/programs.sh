# shellcheck shell=bash
# Finds the programs that the scripts need, and installs those that are missing.
# Source it. It keeps to bash 3.2, which macOS ships.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
# Debian keeps pgbouncer and haproxy off an ordinary user's PATH.
PATH=$PATH:/usr/local/sbin:/usr/sbin:/sbin

say() { printf '%s\n' "$*" >&2; }
die() { say "${0##*/}: $*"; exit 1; }
has() { command -v "$1" >/dev/null 2>&1; }

# install_packages APT_NAME [BREW_NAME]
install_packages() {
    local apt=$1 brew=${2:-$1} sudo=
    if has apt-get; then
        if [ "$(id -u)" != 0 ]; then
            has sudo || die "$apt is missing; as root, run: apt-get install $apt"
            sudo=sudo
        fi
        say "Installing $apt with ${sudo:+sudo }apt-get"
        # Debian starts a server on installing it, unless policy-rc.d refuses.
        # shellcheck disable=SC2016
        $sudo sh -c '
            policy=/usr/sbin/policy-rc.d
            if [ ! -e $policy ] && [ ! -L $policy ]; then
                trap "rm -f $policy" EXIT
                trap "exit 1" HUP INT TERM
                printf "#!/bin/sh\nexit 101\n" >$policy && chmod +x $policy
            fi
            export DEBIAN_FRONTEND=noninteractive
            apt-get update -qq
            apt-get install -qq --no-install-recommends "$1" >/dev/null
        ' sh "$apt" >&2 || die "apt-get could not install $apt"
    elif has brew; then
        say "Installing $brew with Homebrew"
        brew install "$brew" >&2 || die "Homebrew could not install $brew"
    else
        die "$apt is missing, and there is no apt-get or brew to install it with"
    fi
    hash -r
}

# ensure_program COMMAND APT_NAME [BREW_NAME]
ensure_program() {
    has "$1" || install_packages "$2" "${3:-$2}"
    has "$1" || die "$1 is still not on PATH"
}

first_program() {
    local name
    for name in "$@"; do command -v "$name" && return; done
    return 1
}

# Exports REDIS_SERVER, REDIS_CLI and REDIS_BENCHMARK. Valkey's programs will do.
ensure_redis() {
    if [ -z "${REDIS_SERVER:-}" ]; then
        has valkey-server || ensure_program redis-server redis-server redis
        REDIS_SERVER=$(first_program redis-server valkey-server)
    fi
    has "$REDIS_SERVER" || die "REDIS_SERVER is $REDIS_SERVER, which is not a program"
    REDIS_SERVER=$(command -v "$REDIS_SERVER")
    local beside=${REDIS_SERVER%server}
    has "${beside}cli" || ensure_program redis-cli redis-tools redis
    has "${beside}benchmark" || ensure_program redis-benchmark redis-tools redis
    REDIS_CLI=$(first_program "${beside}cli" redis-cli)
    REDIS_BENCHMARK=$(first_program "${beside}benchmark" redis-benchmark)
    export REDIS_SERVER REDIS_CLI REDIS_BENCHMARK
}

is_pg_bin() { [ -x "$1/postgres" ] && [ -x "$1/initdb" ] && [ -x "$1/psql" ]; }

# Prints the folder of the Postgres on PATH, or else of the newest one packaged.
find_pg_bin() {
    local folder newest=
    for folder in /usr/lib/postgresql/[1-9][0-9]/bin /usr/pgsql-[1-9][0-9]/bin \
        /{usr/local,opt/homebrew,home/linuxbrew/.linuxbrew}/opt/postgresql@[1-9][0-9]/bin \
        "$(dirname "$(command -v postgres || echo /)")"; do
        if is_pg_bin "$folder"; then newest=$folder; fi
    done
    [ -n "$newest" ] && echo "$newest"
}

# Exports PG_BIN.
ensure_postgres() {
    if [ -z "${PG_BIN:-}" ]; then
        find_pg_bin >/dev/null || install_packages postgresql postgresql@17
        PG_BIN=$(find_pg_bin) || die "cannot find Postgres; set PG_BIN to the folder that holds initdb"
    fi
    is_pg_bin "$PG_BIN" || die "PG_BIN is $PG_BIN, which lacks postgres, initdb or psql"
    PG_BIN=$(cd "$PG_BIN" && pwd)
    export PG_BIN
}

# Everything that a build needs.
ensure_cargo() {
    has cargo || die "cargo is missing; install Rust from https://rustup.rs"
    ensure_program cc build-essential gcc
    ensure_program pkg-config pkg-config pkgconf
    pkg-config --exists openssl || install_packages libssl-dev openssl@3
}

# ensure_snowshed PROFILE: sets SNOWSHED_BIN, building it in `dev` or `release` unless it is set already.
ensure_snowshed() {
    if [ -z "${SNOWSHED_BIN:-}" ]; then
        ensure_cargo
        (cd "$ROOT" && cargo build --profile "$1" --locked) || die "the build failed"
        SNOWSHED_BIN=$(cd "$ROOT" && cd "${CARGO_TARGET_DIR:-target}" && pwd)/${1/dev/debug}/snowshed
    fi
    has "$SNOWSHED_BIN" || die "SNOWSHED_BIN is $SNOWSHED_BIN, which is not a program"
    SNOWSHED_BIN=$(command -v "$SNOWSHED_BIN")
    SNOWSHED_BIN=$(cd "$(dirname "$SNOWSHED_BIN")" && pwd)/${SNOWSHED_BIN##*/}
}
