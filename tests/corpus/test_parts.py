import io
import multiprocessing
import os
import sys
import time
from contextlib import closing
from itertools import count
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron.corpus.progress import Progress
from megatron.corpus.tokenizing import ordered_map, split_sentences
from megatron.errors import UsageError
from megatron.runtime.outputs import staged_prefix
from megatron.tools.train_tokenizer import sample_passages


def test_sentences():
    text = "One. Two!\n\n  Pi is 3.14?\tFour\nfive"
    assert split_sentences(text) == ["One.", "Two!", "Pi is 3.14?", "Four\nfive"]
    assert split_sentences(text, True) == ["One.", "Two!\n\n", "Pi is 3.14?", "Four\nfive"]


@pytest.mark.parametrize(
    ("gap", "sentences"),
    [
        (" ", ["Dr. Paz met J. K. Lee, e.g. at noon.", "So did I.", "It was at IBM.", "Bye"]),
        (" ", ['"Stop!" she said.', '"Why?"', "(Nobody knew.)", "यह घर है।", "Fine."]),
        ("\n\n", ["Ask the Dr.", "Mr.\nPaz did."]),
        ("", ["你好。", "他说：“真的吗？！”", "「はい。」と言った。", "「いいえ。」", "好。 🙂"]),
    ],
)
def test_sentences_with_abbreviations_quotes_and_other_scripts(gap, sentences):
    assert split_sentences(gap.join(sentences)) == sentences


def test_workers_keep_order_read_little_ahead_and_end_when_closed():
    tasks, others = count(), set(multiprocessing.active_children())
    with closing(ordered_map(str, tasks, workers=2)) as results:
        assert [next(results) for _ in range(20)] == [str(number) for number in range(20)]
    assert next(tasks) <= 23
    assert set(multiprocessing.active_children()) <= others


def test_a_dead_worker_is_an_error():
    with pytest.raises(UsageError, match=r"died \(exit status 3\)"):
        list(ordered_map(os._exit, [3] * 5, workers=2))


@pytest.mark.parametrize("failing_move", range(4))
def test_a_failure_while_publishing_restores_earlier_output(tmp_path, monkeypatch, failing_move):
    for suffix in ".bin", ".idx":
        (tmp_path / f"out{suffix}").write_text("old")
    moves, replace = count(), os.replace

    def unreliable_replace(source, destination):
        if next(moves) == failing_move:
            raise OSError(28, "No space left on device")
        replace(source, destination)

    monkeypatch.setattr(os, "replace", unreliable_replace)
    with pytest.raises(UsageError, match="No space"), staged_prefix(f"{tmp_path}/out") as stand_in:
        for suffix in ".bin", ".idx":
            Path(f"{stand_in}{suffix}").write_text("new")
    files = {file.name: file.read_text() for file in tmp_path.iterdir()}
    assert files == {"out.bin": "old", "out.idx": "old"}


def test_progress_lines_follow_the_interval_and_then_thin_out(monkeypatch, capsys):
    monkeypatch.setattr(time, "perf_counter", count().__next__)
    progress = Progress(total_bytes=25, log_interval=3)
    for batch in range(25):
        progress.advance(100, batch)
    documents = [int(line.split()[1]) for line in capsys.readouterr().err.splitlines()]
    assert documents == [99, 198, 300, 399, 498, 600, 699, 798, 900, 999, 1998]


def test_a_terminal_gets_a_bar(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    with closing(Progress(total_bytes=10, log_interval=1)) as progress:
        progress.advance(5, 10)
    assert "100%" in sys.stderr.getvalue()
    assert "Processed" not in sys.stderr.getvalue()


@given(st.lists(st.text("ab ", max_size=6).map(lambda text: text * 900), max_size=4))
def test_a_corpus_that_fits_is_sampled_whole(texts):
    passages = sample_passages(texts, 10**6).passages
    assert "".join(passages) == "".join(texts)
    assert all(0 < len(passage) <= 2048 for passage in passages)


def test_a_sample_is_bounded_and_even():
    sample = sample_passages((f"{number:05}" for number in range(20_000)), 5000)
    assert (sample.characters, sample.corpus_characters) == (5000, 100_000)
    assert 430 < sum(int(passage) < 10_000 for passage in sample.passages) < 570
