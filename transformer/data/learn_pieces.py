"""A script: text on standard input, and a SentencePiece model on standard output.

SentencePiece cannot be interrupted, so it learns in a process that can be ended. The one argument
is its options, as JSON.
"""

import json
import sys

import sentencepiece

if __name__ == "__main__":
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(line[:-1] for line in sys.stdin.buffer),
            model_writer=sys.stdout.buffer,
            **json.loads(sys.argv[1]),
        )
    except (RuntimeError, ValueError, MemoryError) as error:
        sys.exit(repr(error))
