#!/usr/bin/env bash
# Aquino and de Leon's experiment: a tagger and parser trained only on projected trees.
#
#     benchmarks/tagalog.sh DATA SOURCE_PARSER OUT
#
# SOURCE_PARSER parses the translations only. No line here overlaps a Tagalog test sentence.
set -euo pipefail
data=$1 parser=$2 out=$3
mkdir -p "$out"

for code in tl en id it pl; do
    cat "$data"/parallel/{ntrex,flores}."$code".txt >"$out/news.$code.txt"
done

for codes in en en+id+it+pl; do
    sources=()
    for code in ${codes//+/ }; do sources+=("$out/news.$code.txt"); done
    udgraft project trees "$out/news.tl.txt" "${sources[@]}" --model "$parser" \
        --method vote --aligner hmm --best 1500 -o "$out/$codes.conllu"
    udgraft train --recipe laptop-mbert --train "$out/$codes.conllu" --out "$out/$codes" \
        --set training.epochs=2
    udgraft test "$out/$codes/model" --data "$data" --langs tl
done
