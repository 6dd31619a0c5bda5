#!/usr/bin/env bash
# Runs ferromamba's tests and benchmarks on a GPU machine that has no Rust.
set -euo pipefail

dist=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
tar -xJf "$dist/ferromamba.tar.xz" -C "$work"
export FERROMAMBA_GOLDEN=$work/golden

# peers FAMILY OUTPUT ARGUMENTS...
peers() {
    local archive=$dist/peers-$1.tar.xz
    [ -f "$archive" ] || { echo "no peers here: make dist/ with cargo xtask pack --peers" >&2; exit 1; }
    mkdir "$work/$1"
    tar -xJf "$archive" -C "$work/$1"
    (cd "$work/$1" && python3 "$1_peers.py" --out "$2" "${@:3}")
}

command=${1:-}
shift || true
case $command in
test)
    # Ignored tests run too, so one that lacks what it needs fails here instead of being skipped.
    "$work/suite" --include-ignored "$@"
    ;;
sanitize)
    compute-sanitizer --tool "${1:-memcheck}" --error-exitcode 1 --report-api-errors no \
        "$work/suite" --include-ignored "${@:2}"
    ;;
bench)
    mkdir -p "${1:?name a folder for the results}"
    results=$(cd "$1" && pwd)
    "$work/ferromamba" bench --json >"$results/ours.json"
    peers ssm "$results/peers-ssm.json" --ops ssd_prefill
    peers fp8 "$results/peers-fp8.json" \
        --ops gemm quant_{tensor,token,group,group_colmajor} {rmsnorm,silu_mul}_quant_group \
        --peers deepgemm deepgemm_no_pdl cublas vllm_{cutlass,triton,cuda} torch_compile
    ;;
ferromamba)
    "$work/ferromamba" "$@"
    ;;
*)
    cat >&2 <<'USAGE'
usage: run test [FILTER]              the whole suite, golden files included
       run sanitize [TOOL [FILTER]]   the same under compute-sanitizer (memcheck by default)
       run bench FOLDER               times ours and the peers, for cargo xtask bench --from FOLDER
       run ferromamba [ARGUMENTS]     the program itself
USAGE
    exit 2
    ;;
esac
