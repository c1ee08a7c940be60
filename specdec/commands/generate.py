"""Stream an answer, coloured by who proposed each token."""

import logging
from argparse import ArgumentParser, Namespace

from specdec.commands.options import add_decoding, add_model, decoding
from specdec.support import terminal

log = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="the user's message")
    parser.add_argument("--image", metavar="FILE", action="append", default=[], help="show it this image; repeatable")
    add_model(parser)
    add_decoding(parser, max_new_tokens=256, draft_tokens="auto")


def run(arguments: Namespace) -> None:
    from specdec.api import Setup, encode_conversation
    from specdec.drafters.ahead import hit_rate
    from specdec.engine.options import make_params

    make_params(**decoding(arguments))  # A mistake in them should not wait for the weights.
    setup = Setup.of(
        arguments.target,
        [arguments.drafter] if arguments.drafter else [],
        arguments.adapter,
        arguments.allow_pickle,
        arguments.draft_device,
        arguments.sparse_verify,
    )
    chat = setup.chat(dict(arguments.chat_option))
    parts = [*({"type": "image", "image": name} for name in arguments.image), {"text": arguments.prompt}]
    conversation = [{"role": "user", "content": parts}] if arguments.image else arguments.prompt
    ids = encode_conversation(chat, conversation, setup.info.context, arguments.tools)
    model = setup.model(chat, arguments.dtype, arguments.device, arguments.mode, as_served=arguments.as_served)
    for update, pieces in model.stream_ids(ids, model.settings(**decoding(arguments))):
        terminal.show_pieces(pieces, last=update.finish is not None)
    answer = update.answer
    timing, count = model.engine.timing, len(answer.token_ids)
    notes = [f"{count} tokens" + (", cut at the length limit" if answer.finish == "length" else "")]
    if answer.rounds and not timing.captured:
        notes.append(f"{(count - 1) / timing.decode_seconds:.1f} tokens/s")
    if setup.drafters:
        notes.append(f"accept length {model.completion(answer).accept_length:.2f}")
    if (hits := hit_rate(model.engine.parts)) is not None:
        notes.append(f"hit rate {hits:.0%}")
    if not model.exact:
        cause = "verification was sparse" if setup.sparse_verify else "acceptance was synthetic"
        notes.append(f"this is not the target's output, since {cause}")
    log.info("%s.", "; ".join(notes))
