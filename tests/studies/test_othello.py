import itertools

import numpy as np
import torch

from headscope.studies import run_othello
from headscope.studies.othello import legal_rates
from headscope.studies.othello_games import BLACK, NO_MOVE, SQUARES, WHITE, as_tokens, legal_moves, play, random_games


def test_known_counts_of_move_sequences():
    player, opponent, counts = np.array([BLACK], np.uint64), np.array([WHITE], np.uint64), []
    for _ in range(6):
        games, tokens = as_tokens(legal_moves(player, opponent)).nonzero()
        player, opponent = play(player[games], opponent[games], np.uint64(1) << SQUARES[tokens].astype(np.uint64))
        counts.append(len(player))
    assert counts == [4, 12, 56, 244, 1396, 8200]


def options(board, side):
    """{square: the discs that it flips}, by walking a board of {(row, column): side}."""
    found = {}
    for row, column in set(itertools.product(range(8), repeat=2)) - board.keys():
        for down, right in itertools.product((-1, 0, 1), repeat=2):
            line, at = [], (row + down, column + right)
            while board.get(at) == -side:
                line.append(at)
                at = (at[0] + down, at[1] + right)
            if line and board.get(at) == side:
                found.setdefault((row, column), []).extend(line)
    return found


def test_whole_games_replay_by_the_rules_with_passes_and_early_ends():
    games, passes = random_games(2500, seed=0), 0
    early = np.flatnonzero(games.moves[:, -1] == NO_MOVE)[:3]
    for number in [*range(10), *early, 2499]:
        board, side = {(3, 3): -1, (4, 4): -1, (3, 4): 1, (4, 3): 1}, 1
        for token, legal in zip(games.moves[number], as_tokens(games.legal[number]), strict=True):
            if not options(board, side):
                side, passes = -side, passes + (token != NO_MOVE)
            allowed = options(board, side)
            assert {divmod(square, 8) for square in SQUARES[legal]} == allowed.keys()
            assert (token == NO_MOVE) == (not allowed)
            if allowed:
                move = divmod(int(SQUARES[token]), 8)
                board, side = board | dict.fromkeys([move, *allowed[move]], side), -side
    assert passes
    assert len(early) == 3


def test_moves_are_uniform_and_seeded():
    moves = random_games(12_000, seed=1, moves=2).moves
    counts = np.unique(moves, axis=0, return_counts=True)[1]
    assert len(counts) == 12
    assert abs(counts - 1000).max() < 120
    assert np.array_equal(moves, random_games(12_000, seed=1, moves=2).moves)


def test_legal_rates_leave_out_ended_games():
    games = random_games(500, seed=0)
    assert (games.moves == NO_MOVE).any()
    guesses = torch.eye(60)[torch.from_numpy(games.moves).long()]
    assert (legal_rates(guesses[:, 1:], games) == 1).all()
    assert (legal_rates(guesses[:, :-1], games) == 0).all()


def test_the_model_learns_the_openings_and_does_worse_later(tmp_path):
    summary = run_othello(tmp_path, preset="tiny")["summary"]
    for weights in ("plain", "ema", "bema"):
        assert summary["later_chance"] < summary[f"later_{weights}"] < 0.8 < summary[f"opening_{weights}"]
    assert summary["later_bema"] != summary["later_plain"]
