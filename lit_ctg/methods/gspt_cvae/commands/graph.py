"""Draw a text's graph or, for a file, degree against threshold."""

from itertools import islice
from pathlib import Path

lazy import numpy as np

from lit_ctg.cli.libraries import load_libraries
from lit_ctg.cli.options import Parser, typed
from lit_ctg.data.source import Reading
from lit_ctg.errors import UserError
from lit_ctg.methods.gspt_cvae.options import LatentNetwork
lazy from lit_ctg.data.reader import Reader
lazy from lit_ctg.evaluation.figures import check_picture, drawing
lazy from lit_ctg.generation.backbone import LocalBackbone
lazy from lit_ctg.methods.gspt_cvae.graph import build_graph, calibrate
lazy from lit_ctg.methods.gspt_cvae.networks import CALIBRATION_TEXTS
lazy from lit_ctg.methods.gspt_cvae.pictures import draw_degrees, draw_graph

GRAPH_OPTIONS = ("threshold", "mean_width", "widest")


def main(command: str, argv: list[str]) -> None:
    parser = Parser(command, f"{__doc__} With no --threshold, one is calibrated on the texts and printed.")
    parser.add_argument("--backbone", default="distilbert/distilgpt2", help="The model whose embeddings are compared.")
    given = parser.add_mutually_exclusive_group(required=True)
    given.add_argument("--text")
    given.add_argument("--input", metavar="FILE")
    parser.add_argument("--output", required=True, type=Path, metavar="OUT.png")
    parser.add_options("The graph", LatentNetwork, hide=LatentNetwork.model_fields.keys() - set(GRAPH_OPTIONS))
    parser.add_options("How to read --input", Reading)
    args = parser.parse(argv)
    network = LatentNetwork.checked(**typed(args, GRAPH_OPTIONS))

    load_libraries()

    check_picture(args.output)
    texts = [args.text]
    if args.input:
        reader = Reader(args.input, Reading.checked(**typed(args, Reading.model_fields)))
        role = reader.roles.need("text", "target")
        texts = [record.values.get(role) or "" for record in islice(reader, CALIBRATION_TEXTS)]
    backbone = LocalBackbone(args.backbone)
    ids = [tokens[: backbone.context] for tokens in backbone.plain_ids(texts) if tokens]
    if not ids:
        raise UserError("The text is empty. Give some words.")
    nodes = backbone.embeddings[[token for text in ids for token in text]], list(map(len, ids))
    threshold = (
        calibrate(*nodes, network.mean_width, network.widest) if network.threshold is None else network.threshold
    )
    graph = build_graph(*nodes, threshold, network.widest)
    with drawing(args.output, (8, 4) if args.input else (12, 4)) as figure:
        if args.input:
            nearby = np.linspace(threshold - 0.15, threshold + 0.15, 21).tolist()
            draw_degrees(figure, {value: build_graph(*nodes, value, network.widest) for value in nearby}, threshold)
        else:
            draw_graph(figure, graph, backbone.tokenizer.batch_decode([[token] for token in ids[0]]))
    width, degree = graph.widths.float().mean(), graph.degrees().float().mean()
    print(f"Threshold {threshold:.3f}: mean width {width:.1f}, mean degree {degree:.1f}")
