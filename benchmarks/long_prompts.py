"""How much of its accept length each head keeps when a long system prompt comes before the same requests.

The system prompt is the start of Python's language reference, as the standard library holds it. No head trains on it.
"""

import argparse
from dataclasses import replace
from pydoc_data.topics import topics

import specdec
from benchmarks.acceptance import DRAFTS, by_prompt, figure, loops
from benchmarks.drafters import MIXED
from specdec.engine.options import make_params
from specdec.prompts.sources import read_prompts
from specdec.report.pairing import ByPrompt, paired_gain
from specdec.support.hardware import keep_freed_memory


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("heads", nargs="+")
    parser.add_argument("--lengths", type=int, nargs="+", default=[0, 3000, 7000], help="of the system prompt")
    parser.add_argument("--limit", type=int, default=30)
    parser.add_argument("--max-new-tokens", type=int, default=128)
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args(argv)
    keep_freed_memory()
    requests, reference = read_prompts(MIXED, arguments.limit).prompts, " ".join("\n".join(topics.values()).split())
    settings = make_params(arguments.max_new_tokens, draft_tokens=DRAFTS, batch_size=15)
    first: dict[int, ByPrompt] = {}
    for head in arguments.heads:
        model = specdec.load(drafter=head, dtype=arguments.dtype)
        for length in arguments.lengths:
            text = model.chat.decode(model.chat.tokenize(reference[: 10 * length])[:length])
            system = [{"role": "system", "content": text}] if length else []
            prompts = [model.chat.encode(replace(each, messages=system + each.messages)) for each in requests]
            answers = model.engine.generate(prompts, settings)
            plain = [answer for answer in answers if not loops(answer.token_ids)]
            print(f"{head} after {length}: {figure(answers)}; without loops {figure(plain)}", flush=True)
            if length in first and (gain := paired_gain(by_prompt(answers), first[length]).accept_length_gain_interval):
                print(f"  over the first head, prompt by prompt: {gain[0]:+.2f} to {gain[1]:+.2f}", flush=True)
            first.setdefault(length, by_prompt(answers))


if __name__ == "__main__":
    main()
