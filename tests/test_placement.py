import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from megatron.placement import Box, Placement

CORNERS = st.tuples(st.integers(0, 5), st.integers(0, 5))
BOXES = st.builds(Box, CORNERS, CORNERS, CORNERS)
WHOLE = np.arange(1, 101).reshape(10, 10)


def contents(box):
    return WHOLE[tuple(slice(a, a + n) for a, n in zip(box.offset, box.shape, strict=True))]


@given(BOXES, BOXES)
def test_an_overlap_selects_the_common_elements_from_the_holder(box, other):
    holder = np.zeros_like(WHOLE)
    holder[box.local_slices] = contents(box)
    common, overlap = np.intersect1d(contents(box), contents(other)), box.overlap(other)
    assert (overlap is None) == (len(common) == 0)
    if overlap is not None:
        assert overlap.numel == len(common)
        assert np.array_equal(holder[overlap.local_slices], contents(overlap))
        assert np.array_equal(contents(overlap).flatten(), common)


def test_cropping_trims_boxes_and_drops_those_outside():
    boxes = tuple(Box((4 * n,), (2,), (2 * n,)) for n in range(3))
    cropped = Placement("w", (12,), boxes, is_copy=True).cropped((5,))
    assert (cropped.name, cropped.shape, cropped.is_copy) == ("w", (5,), True)
    assert [view.tolist() for _, view in cropped.views(np.arange(6))] == [[0, 1], [2]]
