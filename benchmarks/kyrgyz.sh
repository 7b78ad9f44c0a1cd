#!/usr/bin/env bash
# Alekseev et al.'s experiment: Kyrgyz-TueCL from raw sentences and their Turkish translations.
#
#     benchmarks/kyrgyz.sh DATA OUT
#
# DATA/kyrgyz-transfer holds the two text files of github.com/alexeyev/tratreetra, and the gold trees
# of UD_Kyrgyz-TueCL at commit 14c85097. DATA/raw/ky.txt is from NTREX, FLORES and Common Voice.
set -euo pipefail
ud=$1/ud transfer=$1/kyrgyz-transfer out=$2
texts=("$transfer/original_test_sentences_kyrgyz.txt" "$transfer/chatgpt4o_test_sentences_turkish.txt")
encoder=FacebookAI/xlm-roberta-base

# Turkish has few of Kyrgyz's auxiliary verbs, so the parser also trains on other, mostly head-final languages.
udgraft train --recipe laptop-mbert --out "$out" \
    --train "$ud"/UD_{Turkish-IMST,Uyghur-UDT,Tamil-TTB,Marathi-UFAL,Hungarian-Szeged}/*-train.conllu \
    "$ud"/UD_{Turkish-BOUN,Basque-BDT,Japanese-GSD}/*-dev.conllu \
    --dev "$ud"/UD_Turkish-IMST/*-dev.conllu \
    --set model.encoder=$encoder --set model.layers=10 --set training.epochs=2 \
    --set training.frozen_epochs=0.05 --set training.warmup_epochs=0.05

udgraft parse "$out/model" "${texts[0]}" -o "$out/direct.conllu"
udgraft project trees "${texts[@]}" --model "$out/model" -o "$out/copy.conllu" \
    --method copy --aligner itermax --encoder $encoder
udgraft project trees "${texts[@]}" --model "$out/model" -o "$out/graft.conllu" --html "$out/graft.html"

# Self-training on DATA/raw/ky.txt, together with the 31 Kazakh training sentences.
udgraft augment --langs ky --data "$1" --teacher "$out/model" --method self --student \
    --out "$out/self" --set 'data.withhold=["ky"]' \
    --set 'data.treebanks=["Turkish-IMST", "Uyghur-UDT", "Tamil-TTB", "Marathi-UFAL", "Hungarian-Szeged", "Kazakh-KTB"]'
udgraft parse "$out/self/student/model" "${texts[0]}" -o "$out/student.conllu"

# The gold file has a homoglyph, fita, where the text has the Kyrgyz barred o.
sed 's/ѳ/ө/g; s/Ѳ/Ө/g' "$transfer/ky_tuecl-ud-test.conllu" >"$out/gold.conllu"
for system in copy graft direct student; do
    echo "$system"
    udgraft eval "$out/gold.conllu" "$out/$system.conllu" | grep -E '^(Metric|Words|UPOS|UAS|LAS) '
done
