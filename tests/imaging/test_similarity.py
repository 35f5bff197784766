import numpy as np
import pytest

from synth.imaging import similarity
from synth.imaging.similarity import (
    compute_block_hash,
    find_lower_rank_neighbours,
    preprocess_for_hash,
)
from tests.imaging.sample_images import place


def test_block_hash_matches_block_norms_in_ten_principal_components():
    grey = preprocess_for_hash(place(0))
    corners = [(top, left) for top in range(0, 304, 76) for left in range(0, 608, 76)]
    blocks = np.array([grey[y : y + 76, x : x + 76].ravel() for y, x in corners], float)
    blocks -= blocks.mean(axis=0)
    lengths = np.linalg.norm(blocks @ np.linalg.svd(blocks, full_matrices=False)[2][:10].T, axis=1)
    assert compute_block_hash(grey) @ compute_block_hash(grey) == pytest.approx(1, abs=1e-5)
    assert np.corrcoef(compute_block_hash(grey), lengths)[0, 1] == pytest.approx(1, abs=1e-5)


def test_neighbour_search_within_one_leaf_is_exact():
    rng = np.random.default_rng(0)
    vectors, ranks = rng.normal(size=(60, 8)), rng.integers(0, 3, 60)
    for index, neighbours in enumerate(find_lower_rank_neighbours(vectors, ranks, 2)):
        by_distance = np.argsort(np.linalg.norm(vectors - vectors[index], axis=1))
        assert neighbours == [other for other in by_distance if ranks[other] < ranks[index]][:2]


def test_neighbour_search_in_large_set_finds_near_duplicates():
    rng = np.random.default_rng(0)
    originals = rng.normal(size=(4000, 64))
    vectors = np.vstack([originals, originals[:300] + rng.normal(0, 0.15, (300, 64))])
    neighbours = find_lower_rank_neighbours(vectors, np.repeat([0, 1], [4000, 300]), 1)[4000:]
    assert neighbours == [[index] for index in range(300)]


@pytest.mark.parametrize("spread", [0, 1])
def test_leaves_of_identical_vectors_respect_leaf_size(spread):
    rng = np.random.default_rng(0)
    leaves = list(similarity._iter_leaves(rng.normal(0, spread, (9000, 4)), np.arange(9000), rng))
    assert max(map(len, leaves)) <= similarity._LEAF_SIZE
    assert sorted(np.concatenate(leaves)) == list(range(9000))
