# shellcheck shell=bash
# Private servers on loopback, in a temporary folder, that end with the script.
# Sourcing it makes the folder, $SCRATCH, and takes the EXIT, HUP, INT, PIPE and TERM traps.
# Ports come from the 2,000 that start at FIRST_PORT.

# shellcheck source=scripts/lib/programs.sh
. "$(dirname "${BASH_SOURCE[0]}")/programs.sh"

# The caller's own settings must not lead a client or a sidecar to a real server.
for variable in ${!PG@} ${!SNOWSHED_@} ${!REDISCLI_@}; do
    case $variable in PG_BIN | PGBOUNCER | SNOWSHED_BIN) ;; *) unset "$variable" ;; esac
done

# Under root, Postgres runs as another user, who may be unable to enter root's TMPDIR.
if [ "$(id -u)" = 0 ]; then TMPDIR=/tmp; fi
SCRATCH=$(mktemp -d "${TMPDIR:-/tmp}/snowshed.XXXXXX")
chmod 711 "$SCRATCH"
mkdir "$SCRATCH/ports"

# spawn NAME COMMAND...: runs it in the background, with $SCRATCH/NAME.log and NAME.pid.
spawn() {
    local name=$1
    shift
    "$@" </dev/null >>"$SCRATCH/$name.log" 2>&1 &
    echo $! >"$SCRATCH/$name.pid"
    disown $!
}

pid_of() { cat "$SCRATCH/$1.pid" 2>/dev/null; }
is_running() { kill -0 "$(pid_of "$1")" 2>/dev/null; }

# stop NAME [SIGNAL]: signals it, waits, and kills it if it is still there after five seconds.
stop() {
    local tries=100
    kill "-${2:-TERM}" "$(pid_of "$1")" 2>/dev/null || true
    while is_running "$1" && [ $((tries -= 1)) -gt 0 ]; do sleep 0.05; done
    if is_running "$1"; then kill -KILL "$(pid_of "$1")" 2>/dev/null || true; fi
    rm -f "$SCRATCH/$1.pid"
}

# await NAME COMMAND...: retries the command until it succeeds, or dies with NAME's log.
await() {
    local name=$1 deadline=$((SECONDS + 60))
    shift
    until "$@" >/dev/null 2>&1; do
        if ! is_running "$name" || [ $SECONDS -ge $deadline ]; then
            tail -n 20 "$SCRATCH/$name.log" >&2
            die "$name did not become ready"
        fi
        sleep 0.05
    done
}

clean_up() {
    local file
    trap '' HUP INT PIPE TERM
    for file in "$SCRATCH"/*.pid; do
        file=${file##*/}
        case $file in postgres.pid | watchdog.pid) ;; *) stop "${file%.pid}" ;; esac
    done
    # Last, as sidecars talk to it while they stop. QUIT skips the checkpoint.
    stop postgres QUIT
    file=$(pid_of watchdog) || true
    rm -rf "$SCRATCH"
    kill -KILL "$file" 2>/dev/null || true
}

# No trap runs on SIGKILL.
watchdog() {
    trap '' HUP INT TERM
    while kill -0 $$; do sleep 1; done
    clean_up
}

trap clean_up EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 141' PIPE
trap 'exit 143' TERM
spawn watchdog watchdog

is_port_taken() {
    if [ -r /proc/net/tcp ]; then
        grep -qs ":$(printf %04X "$1") " /proc/net/tcp /proc/net/tcp6
    else
        netstat -an | grep "[.:]$1 " >/dev/null
    fi
}

# Prints a port that is not in use and that this script has not been given before.
free_port() {
    local port tries=500
    while [ $((tries -= 1)) -gt 0 ]; do
        port=$((${FIRST_PORT:-21000} + RANDOM % 2000))
        if ! is_port_taken $port && mkdir "$SCRATCH/ports/$port" 2>/dev/null; then
            echo $port
            return
        fi
    done
    die "no free port from ${FIRST_PORT:-21000} up; set FIRST_PORT"
}

# redis_at PORT ARGUMENT...
redis_at() { "$REDIS_CLI" -h 127.0.0.1 -p "$@"; }
answers_ping() { [ "$(redis_at "$1" ping)" = PONG ]; }

# start_redis [OPTION...]: sets REDIS_PORT. After `stop redis`, it comes back on the same port.
# shellcheck disable=SC2120
start_redis() {
    ensure_redis
    REDIS_PORT=${REDIS_PORT:-$(free_port)}
    spawn redis "$REDIS_SERVER" --bind 127.0.0.1 --port "$REDIS_PORT" --dir "$SCRATCH" --save '' "$@"
    await redis answers_ping "$REDIS_PORT"
}
unset REDIS_PORT

# Becomes the command, as the owner of Postgres's files: Postgres refuses to run as root.
exec_as_postgres() {
    cd "$SCRATCH/postgres" || exit
    # On macOS, Postgres will not start without a valid locale.
    export LC_ALL=C
    if [ "$(id -u)" != 0 ]; then
        exec "$@"
    elif has setpriv; then
        exec setpriv --reuid "$PG_OWNER" --regid "$(id -g "$PG_OWNER")" --clear-groups "$@"
    fi
    exec sudo -u "$PG_OWNER" "$@"
}

# sql_as ROLE DATABASE PSQL_ARGUMENT...: prints bare rows.
sql_as() { "$PG_BIN/psql" -XAtq -v ON_ERROR_STOP=1 -h 127.0.0.1 -p "$PG_PORT" -U "$1" -d "$2" "${@:3}"; }
sql() { sql_as app shop -c "$1"; }
admin_sql() { sql_as postgres shop -c "$1"; }

# start_postgres [-c SETTING=VALUE...]: sets PG_PORT and PG_URL, which leads to an empty database,
# shop, as its owner, app, who may replicate but is no superuser.
# shellcheck disable=SC2120
start_postgres() {
    ensure_postgres
    PG_PORT=$(free_port)
    # shellcheck disable=SC2034
    PG_URL=postgres://app@127.0.0.1:$PG_PORT/shop
    mkdir "$SCRATCH/postgres"
    if [ "$(id -u)" = 0 ]; then
        if id postgres >/dev/null 2>&1; then PG_OWNER=postgres; else PG_OWNER=nobody; fi
        chown "$PG_OWNER" "$SCRATCH/postgres"
    fi
    (exec_as_postgres "$PG_BIN/initdb" -D data -U postgres -A trust -E UTF8 --no-sync) >/dev/null ||
        die "initdb failed"
    spawn postgres exec_as_postgres "$PG_BIN/postgres" -D data -h 127.0.0.1 -p "$PG_PORT" -k '' \
        -c wal_level=logical -c max_slot_wal_keep_size=1GB \
        -c shared_preload_libraries=pg_stat_statements "$@"
    await postgres sql_as postgres postgres -c select
    sql_as postgres postgres -c 'create role app login replication' -c 'create database shop owner app'
    admin_sql 'create extension pg_stat_statements'
}

# admin_get PORT PATH: prints the body of a sidecar's answer, and fails unless the status is 200.
admin_get() (
    exec 3<>"/dev/tcp/127.0.0.1/$1" || exit
    printf 'GET %s HTTP/1.0\r\n\r\n' "$2" >&3
    awk 'NR == 1 { ok = $2 == 200 } body { print } /^\r$/ { body = 1 } END { exit !ok }' <&3
)

# start_snowshed NAME [ARGUMENT...]: sets SIDECAR_PORT and ADMIN_PORT. It is given the private
# Redis, as REDIS_USER if that is set, and the private Postgres if that has been started.
start_snowshed() {
    local name=$1
    shift
    SIDECAR_PORT=$(free_port)
    ADMIN_PORT=$(free_port)
    spawn "$name" "$SNOWSHED_BIN" run --redis "redis://${REDIS_USER:+$REDIS_USER@}127.0.0.1:$REDIS_PORT" \
        ${PG_URL:+--postgres "$PG_URL"} \
        --listen "127.0.0.1:$SIDECAR_PORT" --admin "127.0.0.1:$ADMIN_PORT" "$@"
    await "$name" admin_get "$ADMIN_PORT" /readyz
}

# is_following ADMIN_PORT: whether the feed is live and every filter is built.
is_following() {
    local status
    status=$(admin_get "$1" /status | tr -d ' \n') || return
    case $status in
        *'"filter":"building"'* | *'"filter":"suspect"'*) return 1 ;;
        *'"state":"live"'*) return 0 ;;
    esac
    return 1
}
