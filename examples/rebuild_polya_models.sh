#!/bin/sh
# Fit the built-in poly(A) models again. docs/polya.md describes the data files.
# usage: examples/rebuild_polya_models.sh DATA_FOLDER [arabidopsis] [arabidopsis-neural] [maize]
set -eu
data=$1
shift
[ $# -gt 0 ] || set -- arabidopsis arabidopsis-neural maize
models=$(dirname "$0")/../jaxhmm/polya/models
compiled="compiled by Gorjifard et al. (doi 10.1101/2023.06.16.545379)"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# usage: arabidopsis NAME [OPTIONS OF FIT]
arabidopsis() {
    model=$models/$1.jaxhmm
    credit="Sites measured by Thomas et al. 2012 and $compiled. Chromosome 1 is NCBI RefSeq NC_003070.9."
    shift
    jaxhmm polya fit "$data/arabidopsis_train_600nt.fa.gz" "$data/arabidopsis_chr2to5_170nt.fa.gz" \
        --at 150 --controls 'cds|intron|utr5' --credit "$credit" -o "$work/chain.jaxhmm" "$@"
    jaxhmm polya calibrate "$data/arabidopsis_chr1.fna.gz" "$data/arabidopsis_chr1.gff3.gz" \
        "$data/arabidopsis_train_sites.bed" --model "$work/chain.jaxhmm" -o "$model"
}

for name; do
    case $name in
    arabidopsis) arabidopsis "$name" ;;
    arabidopsis-neural) arabidopsis "$name" --neural --stress cds ;;
    maize)
        jaxhmm polya fit "$data/maize_170nt.fa.gz" "$data/maize_cds_170nt.fa.gz" \
            --at 150 --controls CDS --gaps 120,30,10,10 \
            --credit "Sites measured by Jafar et al. 2019 and $compiled." -o "$models/$name.jaxhmm"
        ;;
    *) echo "there is no built-in model '$name'" >&2 && exit 2 ;;
    esac
done
