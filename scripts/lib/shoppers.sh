# shellcheck shell=bash
# The demo's application, in two versions that are given the same work.
#   cache-aside  GETs from Redis; on a miss or an error, queries Postgres and SETs the answer.
#   snowshed     GETs from a sidecar, and does nothing else. While KEEPS_ITS_CODE is true, it is
#                cache-aside with only another address.
# Cache-aside has its own Redis database, out of the routes' reach, and its own Postgres role.
# A shopper is a subshell, with Redis on descriptor 3 and psql on 4 and 5. Needs servers.sh.

KEEPS_ITS_CODE=false

# connect VERSION NUMBER: shoppers take turns among SIDECAR_PORTS.
connect() {
    VERSION=$1
    trap '' PIPE
    if [ "$VERSION" = snowshed ]; then
        exec 3<>"/dev/tcp/127.0.0.1/${SIDECAR_PORTS[$2 % ${#SIDECAR_PORTS[@]}]}"
        if $KEEPS_ITS_CODE; then ask_redis SELECT 2 && connect_to_postgres aside "$2"; fi
    else
        exec 3<>"/dev/tcp/127.0.0.1/$REDIS_PORT"
        ask_redis SELECT 1
        connect_to_postgres aside "$2"
    fi
}

# connect_to_postgres ROLE NUMBER
connect_to_postgres() {
    local pipe=$SCRATCH/psql-$1-$2
    mkfifo "$pipe.in" "$pipe.out"
    sql_as "$1" shop <"$pipe.in" >"$pipe.out" 2>>"$SCRATCH/psql.log" &
    exec 4>"$pipe.in" 5<"$pipe.out"
    rm "$pipe.in" "$pipe.out"
    ask_postgres 'select 1'
}

# ask_postgres SQL: sets VALUE. The statement must give one line.
ask_postgres() {
    printf '%s;\n' "$1" >&4
    read -r VALUE <&5
}

# ask_redis WORD...: sets VALUE, which is empty for nil. Fails on an error or a lost connection.
ask_redis() {
    local word header request=
    VALUE=
    # Inline, as bash writes a line at a time and Nagle's algorithm would hold back the second.
    for word in "$@"; do request+="'$word' "; done
    { printf '%s\r\n' "$request" >&3 && read -r header <&3; } 2>/dev/null || return
    case $header in
        -*) return 1 ;;
        \$[0-9]*) read -r VALUE <&3 2>/dev/null && VALUE=${VALUE%$'\r'} ;;
    esac
}

# fetch KEY: sets VALUE.
fetch() {
    if [ "$VERSION" = snowshed ] && ! $KEEPS_ITS_CODE; then
        ask_redis GET "$1"
        return
    fi
    if ask_redis GET "$1" && [ -n "$VALUE" ]; then return; fi
    case $1 in
        product:*) ask_postgres "select (select row_to_json(p) from products p where id = ${1#*:})" ;;
        stock:*) ask_postgres "select (select stock from products where id = ${1#*:})" ;;
        bestsellers:*) ask_postgres "select bestsellers('${1#*:}')" ;;
    esac || return
    local row=$VALUE
    if [ -n "$row" ]; then ask_redis SET "$1" "$row" EX 600 || true; fi
    VALUE=$row
}

# crowd VERSION SHOPPERS READS PICK [FAULT]: the shoppers start together and make READS reads each.
# `PICK N` sets KEY for the crowd's Nth read. FAULT runs a tenth of the way in. Sets FAILED.
crowd() {
    local version=$1 shoppers=$2 number pids=()
    mkfifo "$SCRATCH/ready" "$SCRATCH/go"
    exec 6<>"$SCRATCH/ready" 7<>"$SCRATCH/go"
    exec 8<"$SCRATCH/go"
    rm "$SCRATCH/ready" "$SCRATCH/go"
    : >"$SCRATCH/failed"
    for ((number = 0; number < shoppers; number++)); do
        shopper "$version" $number "${@:3}" &
        pids+=($!)
    done
    for number in "${pids[@]}"; do read -r -t 60 <&6 || die "a shopper could not connect"; done
    # Closing the pipe's only writer wakes every shopper at once.
    exec 7>&-
    for number in "${pids[@]}"; do wait "$number"; done
    exec 6>&- 8<&-
    # shellcheck disable=SC2034
    FAILED=$(($(wc -l <"$SCRATCH/failed")))
}

# shopper VERSION NUMBER READS PICK [FAULT]
shopper() {
    local number=$2 reads=$3 pick=$4 fault=${5:-true} turn
    exec 7>&-
    connect "$1" "$number"
    echo >&6
    read -r <&8 || true
    for ((turn = 0; turn < reads; turn++)); do
        [ -d "$SCRATCH" ] || exit
        if ((number == 0 && turn == reads / 10)); then $fault; fi
        $pick $((number * reads + turn))
        fetch "$KEY" || { echo "$KEY" >>"$SCRATCH/failed"; } 2>/dev/null
    done
}
