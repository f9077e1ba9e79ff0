"""`jaxhmm polya`."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import click

if TYPE_CHECKING:
    from jaxhmm.polya import Examples

INPUT = click.Path(exists=True, dir_okay=False, allow_dash=True)
MODEL_HELP = "arabidopsis, arabidopsis-neural, maize, or a file from `fit`."
model_option = click.option("-m", "--model", default="arabidopsis", show_default=True, help=MODEL_HELP)
output_option = click.option("-o", "--output", default="-", metavar="BED", help="[default: standard output]")
threshold_option = click.option("--threshold", type=float, help="The least log-odds of a site.  [default: the model's]")


def labelled(command: Callable[..., None]) -> Callable[..., None]:
    """The arguments that name labelled sites."""
    for decorate in (
        click.option("--controls", metavar="REGEX", help="Records whose name matches are controls, not sites."),
        click.option("--at", type=int, help="The 0-based site of each record with no at=POSITION in its header."),
        click.option("--sites", type=INPUT, help="A BED6 of sites or clusters; FASTA is then their genome."),
        click.argument("fasta", nargs=-1, required=True, type=INPUT),
    ):
        command = decorate(command)
    return command


@click.group()
@click.pass_context
def polya(context: click.Context) -> None:
    """Find where genes end, score peaks, scan DNA for poly(A) sites, and fit models for new species."""
    context.with_resource(warnings.catch_warnings(action="default", category=UserWarning))
    warnings.showwarning = lambda message, *_, **__: click.echo(f"Note: {message}", err=True)


@polya.command()
@click.argument("genome", type=INPUT)
@click.argument("genes", type=INPUT)
@model_option
@output_option
@click.option("--gff3", metavar="FILE", help="Also write GENES again, with extended 3' UTRs and the sites.")
@click.option("--min-probability", "least", default=0.1, show_default=True, help="Of any site but a gene's best.")
@click.option("--ignore-ends", is_flag=True, help="Take no evidence from where GENES says that transcripts end.")
def annotate(
    genome: str, genes: str, model: str, output: str, gff3: str | None, least: float, ignore_ends: bool
) -> None:
    """Give each protein-coding gene of a GFF3 or GTF file its poly(A) sites, as BED.

    Column 4 is the gene, and column 7 the probability that its main site lies within 10 bases. Column 8 ranks a gene's
    sites, and column 9 is the most probable single base.

    \b
    Examples:
      jaxhmm polya annotate genome.fa.gz genes.gff3 -o ends.bed
      jaxhmm polya annotate genome.fa genes.gtf --model arabidopsis-neural -o ends.bed.gz --gff3 extended.gff3
    """
    from jaxhmm import polya
    from jaxhmm.polya.formats import extended, gff, opening, writers

    _keep_apart([genome, genes, model], [output, gff3])
    site_model, comments = polya.load(model), list[str]()
    with contextlib.ExitStack() as stack:
        write, *rewrite = (stack.enter_context(opening.writing(path)) for path in (output, gff3) if path)
        features = list(gff.read_features(genes, comments)) if gff3 else []
        found = gff.genes_of(features, genes) if gff3 else polya.read_genes(genes)
        records = stack.enter_context(contextlib.closing(polya.read_genome(genome)))
        sites = polya.annotate(site_model, records, found, least=least, use_ends=not ignore_ends)
        write(writers.gene_lines(sites))
        for write in rewrite:
            write(extended.extended_lines(features, comments, found, sites))


@polya.command()
@click.argument("genome", type=INPUT)
@click.argument("peaks", type=INPUT)
@model_option
@output_option
@click.option("--slack", default=5, show_default=True, help="Bases on each side that count as part of a peak.")
@click.option("--threshold", type=float, help="Keep only peaks with at least these log-odds.  [default: keep all]")
def score(genome: str, peaks: str, model: str, output: str, slack: int, threshold: float | None) -> None:
    """Add to each row of a BED file the log-odds, position and strand of its best poly(A) site.

    A peak of 3'-end sequencing that scores low is likely to come from internal priming.

    \b
    Examples:
      jaxhmm polya score genome.fa peaks.bed --model arabidopsis-neural -o scored.bed
    """
    from jaxhmm import polya
    from jaxhmm.polya.formats import bed, opening, writers

    _keep_apart([genome, peaks, model], [output])
    site_model, (header, rows) = polya.load(model), bed.read_rows(peaks)
    site_model.checked_threshold(threshold)
    with opening.writing(output) as write, contextlib.closing(polya.read_genome(genome)) as records:
        best = polya.score_peaks(site_model, records, bed.by_record(rows), slack=slack)
        write(writers.peak_lines(header, rows, best, threshold))


@polya.command()
@click.argument("sequences", type=INPUT)
@model_option
@output_option
@click.option("--strand", type=click.Choice(["both", "plus", "minus"]), default="both", show_default=True)
@click.option("--regions", type=INPUT, metavar="BED", help="Scan only these, each on its strand if it has one.")
@threshold_option
@click.option("--elements", metavar="TSV", help="Also write each site's most probable FUE, NUE and cleavage elements.")
@click.option("--bedgraph", metavar="PREFIX", help="Also write every score to PREFIX.plus.bedgraph and .minus.")
@click.option("--bigwig", metavar="PREFIX", help="Also write every score to PREFIX.plus.bw and .minus.")
@click.option("--progress/--no-progress", default=None, help="A bar on standard error.  [default: in a terminal]")
def scan(
    sequences: str,
    model: str,
    output: str,
    elements: str | None,
    bedgraph: str | None,
    bigwig: str | None,
    regions: str | None,
    progress: bool | None,
    **settings: Any,
) -> None:
    """Call sites in FASTA or FASTQ, compressed or not, and write BED6. SEQUENCES may be - for standard input.

    \b
    Examples:
      jaxhmm polya scan genome.fa.gz -o sites.bed
      jaxhmm polya scan transcripts.fa --strand plus --model maize --elements elements.tsv
      jaxhmm polya scan genome.fa --regions utrs.bed --bigwig scores
    """
    from jaxhmm import polya
    from jaxhmm._utils.progress import track
    from jaxhmm.polya import scanning
    from jaxhmm.polya.formats import tracks, writers

    per_base = [
        (write, f"{prefix}.{word}.{suffix}", scanning.STRANDS[word])
        for prefix, suffix, write in ((bedgraph, "bedgraph", tracks.bedgraph), (bigwig, "bw", tracks.bigwig))
        for word in ("plus", "minus")
        if prefix and settings["strand"] in (word, "both")
    ]
    _keep_apart([sequences, regions, model], [output, elements, *(path for _, path, _ in per_base)])
    site_model, intervals = polya.load(model), polya.read_bed(regions) if regions else None
    with contextlib.ExitStack() as stack:
        outputs = [stack.enter_context(writers.bed(output, site_model.threshold))]
        if elements:
            outputs.append(stack.enter_context(writers.element_table(elements, site_model.names)))
        outputs += [stack.enter_context(write(path, strand)) for write, path, strand in per_base]
        records = stack.enter_context(contextlib.closing(polya.read_genome(sequences)))
        blocks = polya.scan(site_model, records, regions=intervals, elements=bool(elements), **settings)
        for block in track(blocks, None, "blocks of 0.5 Mb", progress):
            for output_block in outputs:
                output_block(block)


@polya.command()
@labelled
@click.option("-o", "--output", required=True, metavar="MODEL", help="The file to write.")
@click.option("--signals", help="NAME=LENGTH or NAME=MOTIF for each signal, 5' to 3'.  [default: those of PASS]")
@click.option("--gaps", help="LONGEST or SHORTEST-LONGEST for each gap.  [default: 120,30,10,60]")
@click.option("--anchor", help="The signal that ends on the site.  [default: YA]")
@click.option("--order", type=int, help="Markov order, 0 to 5.  [default: 3]")
@click.option("--neural", is_flag=True, help="Train a network with the chain, and another for `annotate`.")
@click.option("--iterations", default=5, show_default=True, help="Of EM.")
@click.option("--epochs", type=float, help="Of gradient training.  [default: 4, or 20 with --neural]")
@click.option("--stress", metavar="KIND", help="A kind of control that counts three times as much as each other.")
@click.option("--holdout", default=0.1, show_default=True, help="The share of genes and regions kept for grading.")
@click.option("--seed", default=0, type=click.IntRange(0), show_default=True)
@click.option("--credit", default="", help="Whose data these are; kept in the model.")
def fit(
    fasta: tuple[str, ...], sites: str | None, at: int | None, controls: str | None, output: str, **settings: Any
) -> None:
    """Fit a model to known sites, and print its held-out accuracy. A site is the A of its YA dinucleotide.

    \b
    Examples:
      jaxhmm polya fit genome.fa.gz --sites sites.bed -o rice.jaxhmm
      jaxhmm polya fit windows.fa cds.fa --at 150 --controls CDS -o rice.jaxhmm
      jaxhmm polya fit genome.fa --sites sites.bed -o mouse.jaxhmm \\
          --signals PAS=AATAAA,YA=2,DSE=TGTGTT --gaps 5-35,40 --order 2
    """
    from jaxhmm import polya
    from jaxhmm._utils import files

    _keep_apart([*fasta, sites], [output])
    shape = {name: settings.pop(name) for name in ("signals", "gaps", "anchor", "order")}
    topology = polya.Topology(**{name: value for name, value in shape.items() if value is not None})
    with files.atomic(output) as draft:
        draft.touch()  # so that a place that cannot be written is refused before the work
        model = polya.fit(_examples(fasta, sites, at, controls), topology, **settings)
        polya.save(model, draft)
    click.echo(f"Held out, at a threshold of {model.threshold:g}:\n{polya.as_table(model.provenance['held_out'])}")


@polya.command()
@click.argument("genome", type=INPUT)
@click.argument("genes", type=INPUT)
@click.argument("sites", type=INPUT)
@model_option
@click.option("-o", "--output", required=True, metavar="MODEL", help="The file to write.")
def calibrate(genome: str, genes: str, sites: str, model: str, output: str) -> None:
    """Teach a model where genes end, for `annotate`, from a BED6 of measured sites or clusters.

    \b
    Examples:
      jaxhmm polya calibrate genome.fa genes.gff3 sites.bed --model rice.jaxhmm -o rice-genes.jaxhmm
    """
    from jaxhmm import polya
    from jaxhmm._utils import files

    _keep_apart([genome, genes, sites, model], [output])
    with files.atomic(output) as draft:
        draft.touch()  # so that a place that cannot be written is refused before the work
        calibrated = polya.calibrate(polya.load(model), genome, genes, sites)
        polya.save(calibrated, draft)
    click.echo(polya.as_table(calibrated.provenance["genes"]))


@polya.command()
@labelled
@model_option
@threshold_option
def evaluate(
    fasta: tuple[str, ...], sites: str | None, at: int | None, controls: str | None, model: str, threshold: float | None
) -> None:
    """Grade a model on known sites, given as for `fit`.

    \b
    Examples:
      jaxhmm polya evaluate genome.fa.gz --sites sites.bed --model maize
      jaxhmm polya evaluate windows.fa --at 150 --model rice.jaxhmm
    """
    from jaxhmm import polya

    click.echo(polya.as_table(polya.evaluate(polya.load(model), _examples(fasta, sites, at, controls), threshold)))


@polya.command()
@click.argument("sequences", type=INPUT, required=False)
@model_option
@click.option("-o", "--output", required=True, metavar="IMAGE", help="A .png, .pdf or .svg file.")
@click.option("--record", metavar="NAME", help="[default: the first]")
@click.option("--start", default=0, show_default=True, help="0-based, as in BED.")
@click.option("--end", "stop", type=int, help="[default: the record's]")
@click.option("--strand", type=click.Choice(["plus", "minus"]), default="plus", show_default=True)
@threshold_option
def plot(sequences: str | None, model: str, output: str, record: str | None, strand: str, **settings: Any) -> None:
    """Draw the scores and elements along a record; or, with no SEQUENCES, a model's logos and gap lengths.

    \b
    Examples:
      jaxhmm polya plot --model maize -o maize.png
      jaxhmm polya plot genome.fa --record Chr1 --start 47300 --end 47800 --strand minus -o site.pdf
    """
    from jaxhmm import polya
    from jaxhmm._utils import files
    from jaxhmm.polya.scanning import STRANDS

    _keep_apart([sequences, model], [output])
    if not os.path.splitext(output)[1]:
        raise ValueError(f"cannot write {output}: it needs a suffix, such as .png, to choose the format")
    site_model = polya.load(model)
    if sequences is None:
        figure = polya.plot.learned(site_model)
    else:
        with contextlib.closing(polya.read_genome(sequences)) as records:
            found = next((x for x in records if record in (None, x.name)), None)
        if found is None:
            raise ValueError(f"{sequences} has no record" + (f" named {record!r}" if record else "s"))
        figure = polya.plot.track(site_model, found.sequence, strand=STRANDS[strand], **settings)
    with files.atomic(output) as draft:
        figure.savefig(draft, dpi=150)


def _examples(fasta: tuple[str, ...], sites: str | None, at: int | None, controls: str | None) -> list[Examples]:
    from jaxhmm import polya

    if sites is None:
        return [examples for path in fasta for examples in polya.from_fasta(path, at, controls)]
    if len(fasta) > 1 or at is not None or controls is not None:
        raise click.UsageError("--sites goes with one genome, and without --at or --controls")
    return polya.from_genome(fasta[0], sites)


def _keep_apart(inputs: Iterable[str | None], outputs: Iterable[str | None]) -> None:
    """Refuse an output that would replace an input or another output."""
    inputs = list(inputs)
    if inputs.count("-") > 1:
        raise ValueError("only one input can be standard input")
    taken = {os.path.realpath(path) for path in inputs if path and os.path.isfile(path)}
    for path in filter(None, outputs):
        place = path if path == "-" else os.path.realpath(path)
        if place in taken and place != os.devnull:
            raise ValueError(f"cannot write {path}: it is also an input or another output")
        taken.add(place)
