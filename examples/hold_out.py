"""Split a text into train.jsonl, which is one document, and held_out.txt, which is its end."""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from megatron.corpus import read_text_file
from megatron.errors import UsageError, short_errors

FEWEST_CHARACTERS = 1_000
MOST_HELD_OUT = 10_000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text_file")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoding", help="of a file with no byte-order mark (default: utf-8)")
    args = parser.parse_args()
    with short_errors():
        text = read_text_file(args.text_file, args.encoding)
        if len(text) < FEWEST_CHARACTERS:
            raise UsageError(
                f"{args.text_file} has {len(text)} characters.\n"
                f"Give a text of at least {FEWEST_CHARACTERS:,}."
            )
    cut = len(text) - min(len(text) // 10, MOST_HELD_OUT)
    args.folder.mkdir(parents=True, exist_ok=True)
    (args.folder / "train.jsonl").write_text(json.dumps({"text": text[:cut]}) + "\n")
    (args.folder / "held_out.txt").write_text(text[cut:], encoding="utf-8")
    print(f"{cut:,} characters to train on, and {len(text) - cut:,} to evaluate on")


if __name__ == "__main__":
    main()
