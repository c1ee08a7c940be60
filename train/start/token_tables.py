"""Give a mapped head its token tables: the embedding, the output layer and any of its kind's own.

A token that both vocabularies have keeps its rows. The head reads any other token as the last of
the old tokens that spell it, and predicts it much as it did the first of them.

Shapes: V the new vocabulary size, W the old one, R the size of a table's rows.
"""

import torch
from torch import Tensor

from specdec.heads.tapped import OUTPUT, TappedHead
from specdec.target.model import Target
from specdec.train.data.draft_vocab import choose_vocabulary
from specdec.train.start.ridge import Ridge
from specdec.train.start.token_bridge import MISSING, TokenBridge

TABLE_PENALTY = 0.01
ROWS_AT_ONCE = 8192
KNOWN_TOKEN_COUNT = 0.5
"""The count that is added to a token that the old head drafted. It so ranks below any token of the
completions, and above all others."""


@torch.no_grad()
def copy_token_tables(
    head: TappedHead,
    target: Target,
    old_head: TappedHead,
    old_target: Target,
    bridge: TokenBridge,
    counts: Tensor,
) -> None:
    """Choose the draft vocabulary of `head`, and fill its token tables from those of `old_head`.

    Both heads are on the CPU. `counts` [V] says how often each token occurs in the new samples.
    """
    first_pieces = bridge.pieces(0)
    last_pieces = bridge.pieces(-1)
    is_shared = bridge.is_shared()
    if head.config.mask_token_id is not None and old_head.config.mask_token_id is not None:
        last_pieces[head.config.mask_token_id] = old_head.config.mask_token_id
    state_dict = head.state_dict()
    old_state_dict = old_head.state_dict()
    head.set_embedding(_input_rows(old_head.embedding, last_pieces))
    for name in head.input_tables:
        state_dict[name].copy_(_input_rows(old_state_dict[name], last_pieces))

    was_drafted = old_head.t2d[first_pieces] & is_shared
    scores = counts + KNOWN_TOKEN_COUNT * was_drafted
    ids = choose_vocabulary(scores, head.config.draft_vocab_size, target.stop_tokens)
    head.begin_vocabulary(ids)
    old_output = old_target.output.linear.weight.detach()
    for name in head.output_tables:
        if name == OUTPUT and not old_head.config.specdec.own_output:
            old_rows = old_output.cpu().float()
        else:
            old_rows = _completed(old_state_dict[name], old_head.target_ids(), old_output)
        rows = _output_rows(old_rows, ids, is_shared, first_pieces, target)
        state_dict[name].copy_(rows)


@torch.no_grad()
def change_draft_vocabulary(head: TappedHead, target: Target, ids: Tensor) -> None:
    """Make the ascending tokens `ids` a head's draft vocabulary, which keeps its size.

    A token that it already drafts keeps its rows. The others get rows from the target's.
    """
    old_ids = head.target_ids()
    is_kept = head.t2d[ids]
    if is_kept.all():
        return
    output = target.output.linear.weight.detach()
    state_dict = head.state_dict()
    old_tables = {name: state_dict[name].clone() for name in head.output_tables}
    head.begin_vocabulary(ids)
    for name, old_table in old_tables.items():
        table = state_dict[name]
        table[is_kept] = old_table[torch.searchsorted(old_ids, ids[is_kept])]
        if name != OUTPUT or head.config.specdec.own_output:
            table[~is_kept] = _predict_rows(output, old_ids, old_table, ids[~is_kept])


def _input_rows(old_table: Tensor, last_pieces: Tensor) -> Tensor:
    """Return [V, R]: the row of each token's last piece, or the mean row if it has no pieces."""
    pieces = last_pieces.to(old_table.device)
    return torch.where((pieces == MISSING)[:, None], old_table.mean(0), old_table[pieces])


def _output_rows(
    old_rows: Tensor, ids: Tensor, is_shared: Tensor, first_pieces: Tensor, target: Target
) -> Tensor:
    """Return the rows of an output table for the new tokens `ids`, from `old_rows` [W, R].

    A token that the old vocabulary lacks gets the mean of its first piece's row and of the row that
    a linear map predicts from the target's own output layer. The map is fitted on shared tokens.
    """
    rows = old_rows[first_pieces[ids]]
    is_lacking = ~is_shared[ids]
    if is_lacking.any():
        shared = is_shared.nonzero()[:, 0]
        lacking = ids[is_lacking]
        output = target.output.linear.weight.detach()
        predicted = _predict_rows(output, shared, old_rows[first_pieces[shared]], lacking)
        has_pieces = (first_pieces[lacking] != MISSING)[:, None]
        mean_rows = (rows[is_lacking] + predicted) / 2
        rows[is_lacking] = torch.where(has_pieces, mean_rows, predicted)
    return rows


def _completed(draft_rows: Tensor, draft_ids: Tensor, old_output: Tensor) -> Tensor:
    """Extend a trained output table over the draft vocabulary to all old tokens, as [W, R].

    The other tokens' rows are predicted from the old target's output layer, `old_output`.
    """
    if len(draft_ids) == len(old_output):
        return draft_rows
    rows = _predict_rows(old_output, draft_ids, draft_rows, torch.arange(len(old_output)))
    rows[draft_ids] = draft_rows
    return rows


def _predict_rows(table: Tensor, known_ids: Tensor, known_rows: Tensor, ids: Tensor) -> Tensor:
    """Fit a linear map from `table[known_ids]` to `known_rows`, and apply it to `table[ids]`."""
    ridge = Ridge(table.shape[1], known_rows.shape[1], table.device)
    for chunk, rows in zip(
        known_ids.split(ROWS_AT_ONCE), known_rows.split(ROWS_AT_ONCE), strict=True
    ):
        ridge.add(table[chunk.to(table.device)], rows)
    weight = ridge.solve(TABLE_PENALTY)
    chunks = ids.to(table.device).split(ROWS_AT_ONCE)
    return torch.cat([(table[chunk].float() @ weight.T).cpu() for chunk in chunks])
