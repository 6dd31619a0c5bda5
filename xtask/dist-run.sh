#!/usr/bin/env bash
# Runs ferromamba's tests and benchmarks on a GPU machine that has no Rust.
set -euo pipefail

dist=$(cd "$(dirname "$0")" && pwd)

# Prints the folder that an archive is unpacked in. It stays, since the peers' caches name it.
unpacked() {
    local archive=$dist/$1.tar.xz folder
    [ -f "$archive" ] || { echo "no $1 here: make dist/ with cargo xtask pack --peers or --vllm" >&2; exit 1; }
    folder=${XDG_CACHE_HOME:-$HOME/.cache}/ferromamba/$1-$(cksum <"$archive" | cut -d' ' -f1)
    mkdir -p "$folder"
    flock "$folder" sh -c '[ -e "$2/done" ] || { tar -xJf "$1" -C "$2" && touch "$2/done"; }' \
        - "$archive" "$folder"
    echo "$folder"
}

# peers FAMILY ARGUMENTS...
peers() {
    local folder
    [ -f "$dist/peers-$1.tar.xz" ] || { echo "the $1 peers were not packed" >&2; return; }
    folder=$(unpacked "peers-$1")
    (cd "$folder" && python3 "$1_peers.py" "${@:2}")
}

fp8_peers() {
    local products
    mapfile -t products < <("$ours/ferromamba" bench gemm_sweep,gemm_bf16 --list)
    peers fp8 --ops gemm linear quant_{tensor,token,group,group_colmajor} \
        {rmsnorm,silu_mul}_quant_group --peers deepgemm{,_no_pdl} cublas vllm_{cutlass,triton,cuda} \
        torch_compile flashinfer{,_specialized} --cases "${products[@]}" "$@"
}

# time_ours FILE PATTERN OPTIONS...: times the usual cases whose names start with PATTERN, and lack $EXCEPT.
time_ours() {
    local cases
    cases=$("$ours/ferromamba" bench --list | grep -E "^($2)" | grep -Ev "${EXCEPT:-^$}" | paste -sd,)
    "$ours/ferromamba" bench "$cases" --json "${@:3}" >"$results/ours-$1.json"
}

# time_part PART: its ops as Hopper runs them, then forced, and then its peers.
time_part() {
    case $1 in
    ssm)
        local some='ssd_prefill/(h128p64|h64|h80)|.*decode/h128p64|replay_v|conv_|gated_norm'
        time_ours ssm 'ssd_|decode|replay_|state_|recover_|conv_|gated_norm'
        time_ours ssm-sm80 "$some" --sm 80
        # No replay takes f16 tokens with a bf16 state.
        EXCEPT=replay.*bf16 time_ours ssm-f16 "$some" --f16
        peers ssm --out "$results/peers-ssm.json"
        ;;
    fp8)
        time_ours fp8 'gemm|linear|.*quant_'
        time_ours fp8-sm80 'gemm/(1|16|64)x|gemm_bf16|.*quant_.*/(64|4096)x' --sm 80
        time_ours fp8-sm89 'gemm/(1|16|64)x' --sm 89
        time_ours fp8-f16 'gemm_bf16' --f16
        fp8_peers --out "$results/peers-fp8.json"
        ;;
    delta)
        time_ours delta 'gdn_|kda_'
        local some='(gdn_prefill/k16v32|kda_prefill/h32|..._(replay_)?decode/.*/b(1|64)/)'
        time_ours delta-sm80 "$some" --sm 80
        EXCEPT=replay.*bf16 time_ours delta-f16 "$some" --f16
        peers delta --out "$results/peers-delta.json"
        ;;
    layer)
        time_ours layer layer
        "$ours/ferromamba" profile >"$results/profile.json"
        "$ours/ferromamba" drift >"$results/drift.json"
        ;;
    *)
        echo "there is no part called $1: name ssm, fp8, delta or layer" >&2
        exit 2
        ;;
    esac
}

ours=$(unpacked ferromamba)
export FERROMAMBA_GOLDEN=$ours/golden FERROMAMBA_SUITE=$ours/tests/suite
# Ignored tests run too, so one that lacks what it needs fails here instead of being skipped.
suite=("$ours/suite" --include-ignored)
[ -d "$FERROMAMBA_GOLDEN" ] || suite+=(--skip the_further_golden_files)

command=${1:-}
shift || true
case $command in
test)
    "${suite[@]}" --skip ::alone:: "$@"
    [ $# -gt 0 ] || "${suite[@]}" ::alone:: --test-threads=1
    "$ours/cudarc"
    "$ours/cust"
    ;;
sanitize)
    compute-sanitizer --tool "${1:-memcheck}" --error-exitcode 1 --report-api-errors no \
        "${suite[@]}" --skip ::alone:: "${@:2}"
    ;;
transformers)
    models=$(mktemp -d)
    trap 'rm -rf "$models"' EXIT
    python3 "$ours/transformers_reference.py" "$models" mamba2-130m
    "$ours/ferromamba" check "$models/mamba2-130m.safetensors"
    ;;
compile)
    peers ssm --compile-only &
    fp8_peers --compile-only
    peers delta --compile-only
    wait $!
    ;;
bench)
    mkdir -p "${1:?name a folder for the results}"
    results=$(cd "$1" && pwd)
    shift
    [ $# -gt 0 ] || set -- ssm fp8 delta layer
    for part; do time_part "$part"; done
    ;;
python)
    PYTHONPATH=$ours/site python3 -m pytest "$ours/python/tests/ops" "$@"
    ;;
vllm)
    engine=$(unpacked peers-vllm)
    # Or else each engine would compile the same sources.
    python3 -m compileall -qq -j0 "$engine" || true
    PYTHONPATH=$ours/site:$engine python3 "$engine/vllm_${1:?name accuracy, timing or linear}.py" "${@:2}"
    ;;
ferromamba)
    "$ours/ferromamba" "$@"
    ;;
*)
    cat >&2 <<'USAGE'
usage: run test [FILTER]              the whole suite, golden files included, and the examples
       run sanitize [TOOL [FILTER]]   the suite under compute-sanitizer (memcheck by default)
       run transformers               compares a model of the 130m size with transformers
       run compile                    compiles the peers ahead of bench, which can overlap the above
       run bench FOLDER [PART...]     times ours and the peers, for cargo xtask bench --from FOLDER
       run python [ARGUMENTS]         the Python functions' tests
       run vllm SCRIPT FOLDER         the real engine: its accuracy, its timing, or its linear layers
       run ferromamba [ARGUMENTS]     the program itself
The parts are ssm, fp8, delta and layer. With FERROMAMBA_SM=80, say, the suite runs that card's kernels.
USAGE
    exit 2
    ;;
esac
