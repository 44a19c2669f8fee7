# shellcheck shell=bash
# Headings and bars for the demo. Colour only on a terminal, and never with NO_COLOR.

BOLD='' DIM='' RED='' GREEN='' PLAIN=''
if [ -t 1 ] && [ -z "${NO_COLOR:-}" ] && [ "${TERM:-dumb}" != dumb ]; then
    BOLD=$'\e[1m' DIM=$'\e[2m' RED=$'\e[31m' GREEN=$'\e[32m' PLAIN=$'\e[0m'
fi
case ${LC_ALL:-${LC_CTYPE:-${LANG:-}}} in
    *[Uu][Tt][Ff]*8) BLOCK=█ SLIVER=▏ ;;
    *) BLOCK='#' SLIVER='|' ;;
esac
BAR_WIDTH=36

heading() { printf '\n%s%-13s%s %s\n' "$BOLD" "$1" "$PLAIN" "$2"; }
note() { printf '  %s%s%s\n' "$DIM" "$1" "$PLAIN"; }

with_commas() {
    if [ "$1" -lt 1000 ]; then
        echo "$1"
    else
        printf '%s,%03d\n' "$(with_commas $(($1 / 1000)))" $(($1 % 1000))
    fi
}

# bar LABEL COUNT FULL_SCALE SINGULAR PLURAL FAILED_READS
bar() {
    local count=$2 scale=$3 unit=$5 colour=$RED cells cell drawn=
    if [ "$1" = snowshed ]; then colour=$GREEN; fi
    if [ "$count" = 1 ]; then unit=$4; fi
    if [ "$6" != 0 ]; then unit="$unit, $(with_commas "$6") failed reads"; fi
    cells=$((count * BAR_WIDTH / (scale > 0 ? scale : 1)))
    for ((cell = 0; cell < BAR_WIDTH; cell++)); do
        if ((cell < cells)); then
            drawn+=$BLOCK
        elif ((cell == 0 && count > 0)); then
            drawn+=$SLIVER
        else
            drawn+=' '
        fi
    done
    printf '  %-11s %s%s%s %6s%s %s\n' "$1" "$colour" "$drawn" "$BOLD" "$(with_commas "$count")" "$PLAIN" "$unit"
}
